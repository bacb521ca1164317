//! What is specific to arm64.

/// Where the kernel keeps a thread's thread pointer. It saves it there at each switch of threads.
pub const THREAD_POINTER_FIELD: &str = "task_struct.thread.uw.tp_value";
/// The kernel's fields that lead to its return trampoline.
pub const TRAMPOLINE_FIELDS: Option<[&str; 2]> =
    Some(["mm_struct.uprobes_state.xol_area", "xol_area.vaddr"]);
/// From this Linux on, a timer on a thread's CPU time signals it only on its way to user space.
pub const KERNEL_WITH_QUIET_TIMERS: (u32, u32, u32) = (5, 16, 0);
/// Where distributions keep libraries, besides the plain `lib` folders.
pub const LIBRARY_FOLDERS: [&str; 2] = ["/usr/lib/aarch64-linux-gnu", "/usr/lib64"];

/// How many argument positions a function gives to the place for an object that it returns. That has
/// a register of its own.
pub const RESULT_POSITIONS: u8 = 0;
/// The positions of `convolution`'s stride, padding and dilation, and of `transposed`. The dilation
/// does not fit in the last register, so that stays empty.
pub const CONVOLUTION_POSITIONS: ([u8; 3], u8) = ([3, 5, 8], 10);
/// Those of `convolution_backward`'s `transposed` and `output_mask`. Its `bias_sizes` go by address.
pub const CONVOLUTION_BACKWARD_POSITIONS: [u8; 2] = [10, 14];

/// Whether a return probe kills a process that has a seccomp filter. Here it makes no system call.
pub fn return_probes_trip_seccomp(_version: (u32, u32, u32)) -> bool {
    false
}

/// Where to probe a function that starts with `code`. Linux steps through all that a prologue holds,
/// so no place is cheaper than the first.
pub fn cheapest_entry(_code: &[u8]) -> usize {
    0
}
