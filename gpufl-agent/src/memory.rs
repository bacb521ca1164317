//! The memory of other processes.
//!
//! Without root, Linux may let only a process's ancestors open its memory. So a shim that opens a
//! channel lends us its own descriptor.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, IoSliceMut};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};

use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;

use crate::mutex::lock;

static USES_FILES: AtomicBool = AtomicBool::new(false);

/// Has every later read go through a file. A recorder with no eBPF may be in a sandbox, whose seccomp
/// filter kills for `process_vm_readv`.
pub fn use_only_files() {
    USES_FILES.store(true, Relaxed);
}

fn lent() -> MutexGuard<'static, BTreeMap<u32, Arc<File>>> {
    static LENT: Mutex<BTreeMap<u32, Arc<File>>> = Mutex::new(BTreeMap::new());
    lock(&LENT)
}

/// A process's `/proc/self/mem`, which is used until this is dropped.
pub struct LentMemory(u32);

impl LentMemory {
    pub fn new(pid: u32, file: File) -> Self {
        lent().insert(pid, Arc::new(file));
        Self(pid)
    }
}

impl Drop for LentMemory {
    fn drop(&mut self) {
        lent().remove(&self.0);
    }
}

/// For reading and writing.
pub fn open(task: u32) -> io::Result<Arc<File>> {
    let lent = lent().get(&task).cloned();
    let open = || {
        File::options()
            .read(true)
            .write(true)
            .open(format!("/proc/{task}/mem"))
    };
    lent.map_or_else(|| open().map(Arc::new), Ok)
}

/// Copies from the process's memory, and returns how many bytes could be read.
pub fn read(task: u32, address: u64, to: &mut [u8]) -> Option<usize> {
    if USES_FILES.load(Relaxed) {
        return open(task).ok()?.read_at(to, address).ok();
    }
    let remote = [RemoteIoVec {
        base: address as usize,
        len: to.len(),
    }];
    process_vm_readv(
        Pid::from_raw(task as i32),
        &mut [IoSliceMut::new(to)],
        &remote,
    )
    .ok()
}
