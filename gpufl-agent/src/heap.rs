//! Keeps the C allocator from holding on to memory. After a burst, the host should get it back.

/// Left alone, glibc raises this threshold to the largest block ever freed, and large blocks then
/// fragment the heap. Rounds of capture stay below it, so they cost no system calls.
const OWN_MAPPING_BYTES: libc::c_int = 3 << 20;
/// Free memory up to this waits for [`release`]. Each page that is given back and taken again costs
/// as much as storing a kernel does.
const KEPT_BYTES: libc::c_int = 32 << 20;

/// Sets the allocator's thresholds. Call it before any thread starts.
pub fn configure() {
    // SAFETY: it takes no pointers.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, OWN_MAPPING_BYTES);
        libc::mallopt(libc::M_TRIM_THRESHOLD, KEPT_BYTES);
    }
}

/// Lets the stages share their free memory. Only this first arena can be released whole.
pub(crate) fn share() {
    // SAFETY: it takes no pointers.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
}

/// Gives free pages back to the kernel.
pub(crate) fn release() {
    // SAFETY: it takes no pointers.
    unsafe { libc::malloc_trim(0) };
}
