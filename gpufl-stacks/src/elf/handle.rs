//! An open file whose mount may die, as NFS and FUSE can. Then a read fails, and does not block.

use std::fs::{File, Metadata};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use nix::libc;
use nix::sys::statfs::{self, FsType};

use crate::Error;
use crate::watchdog::{self, Subject};

/// File systems that have no server. A disk may be slow, but it is worth waiting for.
const LOCAL: [FsType; 5] = [
    statfs::EXT4_SUPER_MAGIC,
    statfs::XFS_SUPER_MAGIC,
    statfs::BTRFS_SUPER_MAGIC,
    statfs::F2FS_SUPER_MAGIC,
    statfs::TMPFS_MAGIC,
];

/// Tells a file from others, and from itself after a rewrite.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Stamp {
    pub device: u64,
    pub inode: u64,
    pub size: u64,
    modified: (i64, i64),
}

impl From<&Metadata> for Stamp {
    fn from(metadata: &Metadata) -> Self {
        Self {
            device: metadata.dev(),
            inode: metadata.ino(),
            size: metadata.size(),
            modified: (metadata.mtime(), metadata.mtime_nsec()),
        }
    }
}

pub(crate) struct Handle {
    /// It is `None` only while it is dropped.
    file: Option<Arc<File>>,
    /// As it was when it was opened.
    pub stamp: Stamp,
    pub kind: FsType,
    /// Whether the last read was given up.
    is_stuck: AtomicBool,
}

impl Handle {
    /// It asks the mount, so it must run under the watchdog, as opening does.
    pub fn new(file: File) -> io::Result<Self> {
        Ok(Self {
            stamp: Stamp::from(&file.metadata()?),
            kind: statfs::fstatfs(&file)?.filesystem_type(),
            file: Some(Arc::new(file)),
            is_stuck: AtomicBool::new(false),
        })
    }

    pub fn file(&self) -> &Arc<File> {
        self.file.as_ref().expect("it has not been dropped")
    }

    pub fn read(&self, offset: u64, buffer: &mut [u8]) -> Result<(), Error> {
        if LOCAL.contains(&self.kind) {
            return Ok(self.file().read_exact_at(buffer, offset)?);
        }
        if !self.is_stuck.load(Relaxed) && self.read_cached(offset, buffer) {
            return Ok(());
        }
        let (file, mut bytes) = (self.file().clone(), vec![0; buffer.len()]);
        let read = move || file.read_exact_at(&mut bytes, offset).map(|()| bytes);
        let outcome = watchdog::run_for(Subject::Mount(self.stamp.device), read);
        self.is_stuck.store(outcome.is_none(), Relaxed);
        buffer.copy_from_slice(&outcome.ok_or(Error::Stuck)??);
        Ok(())
    }

    /// Reads only what Linux has in memory. That spares a container's files the trip to another thread.
    fn read_cached(&self, offset: u64, buffer: &mut [u8]) -> bool {
        let vector = libc::iovec {
            iov_base: buffer.as_mut_ptr().cast(),
            iov_len: buffer.len(),
        };
        let descriptor = self.file().as_raw_fd();
        // SAFETY: the vector describes `buffer`.
        let read =
            unsafe { libc::preadv2(descriptor, &vector, 1, offset as i64, libc::RWF_NOWAIT) };
        read == buffer.len() as isize
    }

    /// Whether its size and time are as they were. No server is asked.
    pub fn has_same_stamp(&self) -> bool {
        let flags = libc::AT_EMPTY_PATH | libc::AT_STATX_DONT_SYNC;
        let (descriptor, wanted) = (
            self.file().as_raw_fd(),
            libc::STATX_SIZE | libc::STATX_MTIME,
        );
        // SAFETY: all zeros is a valid `statx`, and the call writes only to that.
        let (result, now) = unsafe {
            let mut now: libc::statx = std::mem::zeroed();
            let result = libc::statx(descriptor, c"".as_ptr(), flags, wanted, &mut now);
            (result, now)
        };
        let modified = (now.stx_mtime.tv_sec, now.stx_mtime.tv_nsec.into());
        result == 0 && (now.stx_size, modified) == (self.stamp.size, self.stamp.modified)
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // Closing a file waits for a FUSE server too.
        if let Some(file) = self.file.take().filter(|_| !LOCAL.contains(&self.kind)) {
            let _ = (std::thread::Builder::new().stack_size(64 << 10)).spawn(move || drop(file));
        }
    }
}
