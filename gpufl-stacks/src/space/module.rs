//! A file that a process has mapped, and how to find it again.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};

use nix::libc;
use nix::sys::statfs::{self, BTRFS_SUPER_MAGIC, OVERLAYFS_SUPER_MAGIC};

use super::MapRecord;
use super::files::{self, FileCache, VDSO_PATH};
use crate::open::{self, Root};
use crate::watchdog::{self, Subject};
use crate::{Error, ObjectFile};

/// Paths are kept to this length. The file can still be opened while the process maps it.
const MAX_PATH_BYTES: usize = 1024;

/// A file that a process has mapped. It has a name even if it cannot be opened.
#[derive(Debug)]
pub struct Module {
    path: PathBuf,
    name: String,
    device: (u32, u32),
    inode: u64,
    generation: u64,
    opened: OnceLock<(Arc<ObjectFile>, Option<Arc<Root>>)>,
    /// The process through which opening last failed. A process that shares this module through a
    /// fork may still try.
    failed_for: AtomicU32,
}

impl Module {
    /// `None` for anonymous memory, which has a deleted `/dev/zero` behind it if it is shared.
    pub(super) fn new(record: &MapRecord) -> Option<Self> {
        let path = without_deleted(&record.path);
        if (record.inode == 0 && path != Path::new(VDSO_PATH)) || path == Path::new("/dev/zero") {
            return None;
        }
        let name = path.file_name().unwrap_or_default();
        let bytes = path.as_os_str().as_bytes();
        Some(Self {
            name: name.to_string_lossy().chars().take(255).collect(),
            path: OsStr::from_bytes(&bytes[..bytes.len().min(MAX_PATH_BYTES)]).into(),
            device: record.device,
            inode: record.inode,
            generation: record.generation,
            opened: OnceLock::new(),
            failed_for: AtomicU32::new(u32::MAX),
        })
    }

    /// The path, as the process sees it.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The last component of the path.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The inode that the mapping names.
    pub fn inode(&self) -> u64 {
        self.inode
    }

    /// The file, once it is open.
    pub fn file(&self) -> Option<&Arc<ObjectFile>> {
        self.opened.get().map(|(file, _)| file)
    }

    pub(crate) fn root(&self) -> Option<&Arc<Root>> {
        self.opened.get()?.1.as_ref()
    }

    /// Whether `other`, which was just mapped, is the same file with the same contents.
    pub(super) fn is_same(&self, other: &Self) -> bool {
        self.inode == other.inode
            && self.device == other.device
            && generations_agree(self.generation, other.generation)
            && self.path == other.path
            && self.file().is_none_or(|file| file.source().is_unchanged())
    }

    /// Opens the file that process `pid` maps at `addresses`, unless that was tried before.
    pub(super) fn open(
        self: &Arc<Self>,
        pid: u32,
        addresses: Range<u64>,
        cache: &FileCache,
        root: impl FnOnce() -> Option<Arc<Root>>,
    ) -> Option<&Arc<ObjectFile>> {
        if self.opened.get().is_none() && self.failed_for.load(Ordering::Relaxed) != pid {
            let root = root();
            let open = |addresses| {
                let (this, cache, root) = (self.clone(), cache.clone(), root.clone());
                move || match this.inode {
                    0 => files::vdso().ok_or(Error::NotElf),
                    _ => cache.share(this.find(pid, addresses, root.as_deref())?),
                }
            };
            let file = match watchdog::run(pid, open(Some(addresses))) {
                Some(file) => file,
                None => Ok(watchdog::run_for(Subject::Paths(pid), open(None))?.ok()?),
            };
            match file {
                Ok(file) => drop(self.opened.set((file, root))),
                Err(error) => {
                    tracing::debug!(pid, path = ?self.path, %error, "cannot open a mapped file");
                    self.failed_for.store(pid, Ordering::Relaxed);
                }
            }
        }
        self.file()
    }

    /// To go by `addresses` takes the lock on the process's memory, which the driver holds for long as CUDA starts.
    fn find(
        &self,
        pid: u32,
        addresses: Option<Range<u64>>,
        root: Option<&Root>,
    ) -> Result<File, Error> {
        let link = addresses.map(|it| format!("/proc/{pid}/map_files/{:x}-{:x}", it.start, it.end));
        let verified = |file: Result<File, Error>, link: Option<&str>| {
            let file = file?;
            self.verify(&file, link)?
                .then_some(file)
                .ok_or(Error::Changed)
        };
        (root.ok_or(Error::Stuck))
            .and_then(|root| verified(root.regular_file(&self.path), None))
            .or_else(|error| {
                let link = link.ok_or(error)?;
                verified(open::regular_file(link.as_ref()), Some(&link))
            })
            .or_else(|_| verified(open::regular_file(&self.path), None))
            // Without privileges, this is the only way to a file that has been deleted.
            .or_else(|_| {
                verified(
                    open::regular_file(format!("/proc/{pid}/exe").as_ref()),
                    None,
                )
            })
    }

    /// Whether `file` is the one that was mapped. The process may have mapped another at the same
    /// address since, and the path may lead to another.
    fn verify(&self, file: &File, link: Option<&str>) -> Result<bool, Error> {
        let metadata = file.metadata()?;
        let device = (libc::major(metadata.dev()), libc::minor(metadata.dev()));
        if device == self.device && metadata.ino() == self.inode {
            return Ok(self.generation == 0 || generations_agree(self.generation, generation(file)));
        }
        // On these, `stat` reports a device of its own making, where the mapping names the real
        // one. Overlayfs may also put a layer's number in the inode's high bits, and keeps the
        // lower inode of a file that it has copied up.
        let kind = statfs::fstatfs(file)?.filesystem_type();
        let same_path =
            |link| fs::read_link(link).is_ok_and(|to| without_deleted(&to) == self.path);
        Ok(match kind {
            BTRFS_SUPER_MAGIC => metadata.ino() == self.inode,
            OVERLAYFS_SUPER_MAGIC => {
                metadata.ino() as u32 == self.inode as u32 || link.is_some_and(same_path)
            }
            _ => false,
        })
    }
}

fn without_deleted(path: &Path) -> &Path {
    let bytes = path.as_os_str().as_bytes();
    OsStr::from_bytes(bytes.strip_suffix(b" (deleted)").unwrap_or(bytes)).as_ref()
}

fn generations_agree(first: u64, second: u64) -> bool {
    first == 0 || second == 0 || first == second
}

/// The number that tells a file from earlier ones with its inode, or zero.
fn generation(file: &File) -> u64 {
    let mut generation: libc::c_long = 0;
    // SAFETY: this request writes at most a `long`, and the descriptor is a regular file's.
    let status = unsafe {
        libc::ioctl(
            file.as_raw_fd(),
            libc::FS_IOC_GETVERSION,
            &raw mut generation,
        )
    };
    if status == 0 {
        (generation as u32).into()
    } else {
        0
    }
}
