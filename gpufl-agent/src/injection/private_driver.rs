//! Copies of libcuda that only our descendants map, so that probing them traps nobody else.
//!
//! To see a first launch, the probes must be in place before any process loads libcuda. The kernel
//! can limit a probe to one process, but not to its future children. So the command gets a mount
//! namespace of its own, in which each copy stands at the path of its original.

use std::ffi::CString;
use std::fs;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::ptr::null;

use nix::sched::{CloneFlags, unshare};
use tempfile::TempDir;

/// One copy. Its mount outlives the file's name.
pub struct PrivateDriver {
    _folder: TempDir,
    pub path: PathBuf,
    pub mount: BindMount,
}

#[derive(Clone)]
pub struct BindMount {
    source: CString,
    /// The original's path, then each folder above it.
    ancestors: Vec<CString>,
}

impl PrivateDriver {
    /// Copies `original` to somewhere in `parent`, which must allow programs to run.
    pub fn copy(original: &Path, parent: &Path) -> io::Result<Self> {
        let metadata = fs::metadata(original)?;
        if !metadata.is_file() || !crate::driver::is_libcuda(original) {
            return Err(io::Error::other("it is not a libcuda"));
        }
        // The copy must be open only to those who can reach the original.
        let folder = tempfile::Builder::new()
            .permissions(PermissionsExt::from_mode(0o700))
            .tempdir_in(parent)?;
        let path = folder.path().join(original.file_name().unwrap_or_default());
        fs::copy(original, &path)?;
        chown(&path, Some(metadata.uid()), Some(metadata.gid()))?;
        let c_path = |path: &Path| CString::new(path.as_os_str().as_bytes());
        let mount = BindMount {
            source: c_path(&path)?,
            ancestors: original.ancestors().map(c_path).collect::<Result<_, _>>()?,
        };
        Ok(Self {
            _folder: folder,
            path,
            mount,
        })
    }
}

/// Call it between fork and exec: it allocates nothing. Where it is not allowed, the command loads
/// the originals, and each process is probed once it has.
pub fn mount_all(mounts: &[BindMount]) {
    if mounts.is_empty() || unshare(CloneFlags::CLONE_NEWNS).is_err() {
        return;
    }
    for BindMount { source, ancestors } in mounts {
        let mount = |target: &CString, flags| {
            // SAFETY: both paths are C strings, and these flags take no type and no data.
            unsafe { libc::mount(source.as_ptr(), target.as_ptr(), null(), flags, null()) == 0 }
        };
        // The mount that holds the file must not pass ours on to the host. All others stay shared.
        let is_mount_point = |path: &&CString| {
            mount(path, libc::MS_SLAVE) || nix::errno::Errno::last() != nix::errno::Errno::EINVAL
        };
        let holder = ancestors.iter().find(is_mount_point);
        if holder.is_some_and(|holder| mount(holder, libc::MS_SLAVE)) {
            mount(&ancestors[0], libc::MS_BIND);
        }
    }
}
