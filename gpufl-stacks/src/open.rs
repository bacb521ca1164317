//! Opens paths that an untrusted process chose.

use std::fs::{self, File};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use nix::fcntl::{self, OFlag, OpenHow, ResolveFlag};
use nix::sys::stat::Mode;

use crate::Error;

/// Opening a FIFO can block, and opening a device can act on it. `O_PATH` does neither.
const PATH_ONLY: OFlag = OFlag::O_PATH.union(OFlag::O_CLOEXEC);

/// Opens `path` for reading, if it is a regular file.
pub(crate) fn regular_file(path: &Path) -> Result<File, Error> {
    reopen(fcntl::open(path, PATH_ONLY, Mode::empty())?)
}

fn reopen(handle: OwnedFd) -> Result<File, Error> {
    let handle = File::from(handle);
    let metadata = handle.metadata()?;
    // The files of procfs claim to be regular and empty, and reading some of them has effects.
    if !metadata.is_file() || metadata.len() == 0 {
        return Err(Error::NotRegular);
    }
    // Without `O_NONBLOCK`, the file's owner could stall this call by holding a lease.
    let mut options = File::options();
    options.read(true).custom_flags(OFlag::O_NONBLOCK.bits());
    Ok(options.open(format!("/proc/self/fd/{}", handle.as_raw_fd()))?)
}

/// Tells one view of the file system from another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RootId {
    mount_namespace: u64,
    device: u64,
    inode: u64,
}

/// A process's root directory, which stays usable after the process exits.
#[derive(Debug)]
pub(crate) struct Root {
    id: RootId,
    directory: File,
}

impl Root {
    pub fn of_process(pid: u32) -> Result<Self, Error> {
        let path = format!("/proc/{pid}/root");
        let directory = File::from(fcntl::open(path.as_str(), PATH_ONLY, Mode::empty())?);
        let metadata = directory.metadata()?;
        let id = RootId {
            mount_namespace: fs::metadata(format!("/proc/{pid}/ns/mnt"))?.ino(),
            device: metadata.dev(),
            inode: metadata.ino(),
        };
        Ok(Self { id, directory })
    }

    pub fn id(&self) -> RootId {
        self.id
    }

    /// Opens `path` as the process would. No symbolic link leads out of the root.
    pub fn regular_file(&self, path: &Path) -> Result<File, Error> {
        let resolve = ResolveFlag::RESOLVE_IN_ROOT | ResolveFlag::RESOLVE_NO_MAGICLINKS;
        let how = OpenHow::new().flags(PATH_ONLY).resolve(resolve);
        reopen(fcntl::openat2(&self.directory, path, how)?)
    }
}
