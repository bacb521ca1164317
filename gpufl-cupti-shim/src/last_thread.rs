//! Notices a program whose threads have all ended, after its main thread called `pthread_exit`.
//!
//! Alone, such a process ends with its last thread. The shim's thread and CUPTI's would keep it alive.

use std::ffi::OsString;
use std::fs;

/// glibc's own signal. Only a thread that is just starting or ending has it blocked.
const SIGCANCEL: i32 = 32;

/// The threads that are left, if the main one has ended and none of them can take `SIGTERM`. That is true
/// of the shim's and CUPTI's, but it can be true of a program's too.
pub fn helper_threads() -> Option<Vec<OsString>> {
    // The link goes with the main thread.
    fs::read_link("/proc/self/exe").err()?;
    let (mut threads, mut has_zombie) = (Vec::new(), false);
    for task in fs::read_dir("/proc/self/task").ok()? {
        let task = task.ok()?;
        let status = fs::read_to_string(task.path().join("status")).ok()?;
        let field = |name| status.lines().find_map(|line| line.strip_prefix(name));
        let blocked = u64::from_str_radix(field("SigBlk:\t")?, 16).ok()?;
        let blocks = |signal: i32| blocked & 1 << (signal - 1) != 0;
        match field("State:\t")?.starts_with('Z') {
            true => has_zombie = true,
            false if blocks(libc::SIGTERM) && !blocks(SIGCANCEL) => threads.push(task.file_name()),
            false => return None,
        }
    }
    has_zombie.then_some(threads)
}
