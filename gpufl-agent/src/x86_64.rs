//! What is specific to x86-64.

/// Where the kernel keeps a thread's thread pointer.
pub const THREAD_POINTER_FIELD: &str = "task_struct.thread.fsbase";
/// The kernel's fields that lead to its return trampoline. Here the stack alone shows that.
pub const TRAMPOLINE_FIELDS: Option<[&str; 2]> = None;
/// From this Linux on, a timer on a thread's CPU time signals it only on its way to user space.
pub const KERNEL_WITH_QUIET_TIMERS: (u32, u32, u32) = (5, 10, 0);
/// Where distributions keep libraries, besides the plain `lib` folders.
pub const LIBRARY_FOLDERS: [&str; 2] = ["/usr/lib/x86_64-linux-gnu", "/usr/lib64"];

/// How many argument positions a function gives to the place for an object that it returns.
pub const RESULT_POSITIONS: u8 = 1;
/// The positions of `convolution`'s stride, padding and dilation, and of `transposed`.
pub const CONVOLUTION_POSITIONS: ([u8; 3], u8) = ([4, 6, 8], 10);
/// Those of `convolution_backward`'s `transposed` and `output_mask`.
pub const CONVOLUTION_BACKWARD_POSITIONS: [u8; 2] = [13, 17];

/// Whether a return probe kills a process that has a seccomp filter, as containers do.
///
/// Linux 6.11 made the return trampoline a system call, and seccomp lets it pass only from 6.12.14
/// and 6.13.3. A test would have to kill a process, so this goes by the version.
pub fn return_probes_trip_seccomp(version: (u32, u32, u32)) -> bool {
    ((6, 11, 0)..(6, 12, 14)).contains(&version) || ((6, 13, 0)..(6, 13, 3)).contains(&version)
}

/// Where to probe a function that starts with `code`. Linux emulates a `push`, but steps through
/// most other instructions, at several times the cost. So this passes over those before the first
/// `push`, if they leave the arguments and the stack alone.
pub fn cheapest_entry(code: &[u8]) -> usize {
    let mut rest = code;
    loop {
        rest = match rest {
            // `endbr64`, and `mov offset(%rip), %rax`.
            [0xf3, 0x0f, 0x1e, 0xfa, rest @ ..] | [0x48, 0x8b, 0x05, _, _, _, _, rest @ ..] => rest,
            [0x50..=0x57, ..] | [0x41, 0x50..=0x57, ..] => return code.len() - rest.len(),
            _ => return 0,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::cheapest_entry;

    #[test]
    fn a_probe_moves_to_the_first_push_only_past_harmless_instructions() {
        let (endbr64, load_rax) = ([0xf3, 0x0f, 0x1e, 0xfa], [0x48, 0x8b, 0x05, 1, 2, 3, 4]);
        let (push_r14, clear_edi) = ([0x41, 0x56], [0x31, 0xff]);
        let entry = |parts: &[&[u8]]| cheapest_entry(&parts.concat());
        assert_eq!(entry(&[&push_r14]), 0);
        assert_eq!(entry(&[&endbr64, &load_rax, &push_r14]), 11);
        assert_eq!(entry(&[&endbr64, &clear_edi, &push_r14]), 0);
    }
}
