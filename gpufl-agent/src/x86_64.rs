//! What is specific to x86-64.

/// Where the kernel keeps a thread's thread pointer.
pub const THREAD_POINTER_FIELD: &str = "task_struct.thread.fsbase";
/// Where distributions keep libraries, besides the plain `lib` folders.
pub const LIBRARY_FOLDERS: [&str; 2] = ["/usr/lib/x86_64-linux-gnu", "/usr/lib64"];

/// Whether a return probe kills a process that has a seccomp filter, as containers do.
///
/// Linux 6.11 made the return trampoline a system call, and seccomp lets it pass only from 6.12.14
/// and 6.13.3. A test would have to kill a process, so this goes by the version.
pub fn return_probes_trip_seccomp(version: (u32, u32, u32)) -> bool {
    ((6, 11, 0)..(6, 12, 14)).contains(&version) || ((6, 13, 0)..(6, 13, 3)).contains(&version)
}
