//! Keeps the C allocator from holding on to memory. After a burst, the host should get it back.

/// Left alone, glibc raises this threshold to the largest block ever freed, and large blocks then
/// fragment the heap. Rounds of capture stay below it, so they cost no system calls.
const OWN_MAPPING_BYTES: libc::c_int = 3 << 20;
/// Up to this much free memory is kept until [`release`]. Returning a page to the kernel and
/// faulting it in again costs as much as storing one kernel's row.
const KEPT_BYTES: libc::c_int = 32 << 20;

/// Sets the allocator's thresholds. Call it before any thread starts.
pub fn configure() {
    // SAFETY: it takes no pointers.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, OWN_MAPPING_BYTES);
        libc::mallopt(libc::M_TRIM_THRESHOLD, KEPT_BYTES);
    }
}

/// Makes all threads use glibc's main arena, so that they share their free memory. It is also the
/// only arena that can be trimmed completely.
pub(crate) fn share() {
    // SAFETY: it takes no pointers.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
}

/// Gives free pages back to the kernel.
pub(crate) fn release() {
    // SAFETY: it takes no pointers.
    unsafe { libc::malloc_trim(0) };
}
