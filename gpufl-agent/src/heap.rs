//! Keeps the C allocator from holding on to memory. After a burst, the host should get it back.

/// Call it before any thread starts.
pub fn configure() {
    // Left alone, glibc raises this threshold to the largest block ever freed, and large blocks
    // then fragment the heap. Rounds of capture stay below it, so they cost no system calls.
    const OWN_MAPPING_BYTES: libc::c_int = 3 << 20;
    // SAFETY: it takes no pointers.
    unsafe { libc::mallopt(libc::M_MMAP_THRESHOLD, OWN_MAPPING_BYTES) };
}

/// Gives free pages back to the kernel.
pub fn release() {
    // SAFETY: it takes no pointers.
    unsafe { libc::malloc_trim(0) };
}
