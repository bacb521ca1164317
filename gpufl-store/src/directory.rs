//! Every change that the store makes to the file system. Root may be writing in a directory where a
//! user can rename files and make links. So each step is relative to an open directory, follows no
//! link, and changes the owner only of what it has just created.

use std::fs::{File, Permissions};
use std::io::{ErrorKind, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use nix::dir::{Dir, Entry};
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, AtFlags, OFlag, openat, renameat};
use nix::libc::{fsblkcnt_t, mode_t};
use nix::sys::stat::{Mode, SFlag, fstatat, mkdirat};
use nix::sys::statvfs::fstatvfs;
use nix::unistd::{UnlinkatFlags, geteuid, unlinkat};

use crate::error::Context;
use crate::layout::date_name;
use crate::{Date, Error, Result, Table, fault};

/// Who owns, and who may read, what is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access {
    /// The owner's uid, if it is not the writer's.
    pub owner: Option<u32>,
    /// The group's gid, if it is not the writer's.
    pub group: Option<u32>,
    /// The files' mode, whatever the umask. Whoever may read them may also enter the directories.
    pub file_mode: u32,
}

impl Default for Access {
    fn default() -> Self {
        Self {
            owner: None,
            group: None,
            file_mode: 0o640,
        }
    }
}

impl Access {
    fn directory_mode(self) -> u32 {
        self.file_mode | (self.file_mode & 0o444) >> 2
    }

    fn apply(self, file: &File, mode: u32, path: &Path) -> Result<()> {
        // Some file systems, as mounts of object stores, have no modes to set.
        if let Err(error) = file.set_permissions(Permissions::from_mode(mode)) {
            tracing::debug!("cannot set the mode of {}: {error}", path.display());
        }
        if self.owner.is_some() || self.group.is_some() {
            fchown(file, self.owner, self.group).doing("set the owner of", path)?;
        }
        Ok(())
    }
}

/// The bytes of a file system.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Space {
    pub total: u64,
    pub free: u64,
}

/// An open directory.
#[derive(Debug)]
pub(crate) struct Directory {
    file: File,
    path: PathBuf,
    access: Access,
}

const DIRECTORY: OFlag = OFlag::O_DIRECTORY.union(OFlag::O_CLOEXEC);
/// Opens a directory only to pass through it. On Linux that needs no permission to read it.
#[cfg(target_os = "linux")]
const SEARCH_ONLY: OFlag = OFlag::O_PATH;
#[cfg(not(target_os = "linux"))]
const SEARCH_ONLY: OFlag = OFlag::O_RDONLY;

impl Directory {
    /// Opens `path`, and makes what is missing of it.
    pub fn create_all(path: &Path, access: Access) -> Result<Self> {
        let start = if path.is_absolute() { "/" } else { "." };
        let start = openat(AT_FDCWD, start, DIRECTORY | SEARCH_ONLY, Mode::empty());
        let mut at = Self {
            file: start.doing("open", path)?.into(),
            path: PathBuf::new(),
            access,
        };
        for component in path.components() {
            let name = Path::new(&component);
            at = match at.traverse(name) {
                Err(error) if error.is(ErrorKind::NotFound) => at.child(name)?,
                opened => opened?,
            };
        }
        let file = openat(&at.file, ".", DIRECTORY, Mode::empty())
            .doing("open", path)?
            .into();
        Ok(Self {
            file,
            path: path.into(),
            access,
        })
    }

    /// Opens one component of a path. Root follows a symbolic link only if the link belongs to root
    /// or to the owner of its target.
    fn traverse(&self, name: &Path) -> Result<Self> {
        let path = self.path.join(name);
        let open = |flags| openat(&self.file, name, flags | SEARCH_ONLY, Mode::empty());
        let file = match open(DIRECTORY | OFlag::O_NOFOLLOW) {
            Err(Errno::ENOTDIR | Errno::ELOOP) => {
                let link = fstatat(&self.file, name, AtFlags::AT_SYMLINK_NOFOLLOW);
                let link = link.doing("open", &path)?;
                let target = File::from(open(DIRECTORY).doing("open", &path)?);
                let owner = target.metadata().doing("open", &path)?.uid();
                let is_link = link.st_mode & SFlag::S_IFMT.bits() == SFlag::S_IFLNK.bits();
                let trusted = !geteuid().is_root() || [0, owner].contains(&link.st_uid);
                if !(is_link && trusted) {
                    return Err(Error::UnsafeLink(path));
                }
                target
            }
            opened => opened.doing("open", &path)?.into(),
        };
        Ok(Self {
            file,
            path,
            access: self.access,
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether its path now leads nowhere, or to another directory.
    pub fn is_gone(&self) -> bool {
        match (self.path.metadata(), self.file.metadata()) {
            (Ok(there), Ok(ours)) => (there.dev(), there.ino()) != (ours.dev(), ours.ino()),
            (Err(error), _) => error.kind() == ErrorKind::NotFound,
            (_, Err(error)) => error.kind() == ErrorKind::StaleNetworkFileHandle,
        }
    }

    /// Opens whatever is at its path now, and makes it if need be.
    pub fn reopen(&mut self) -> Result<()> {
        *self = Self::create_all(&self.path, self.access)?;
        Ok(())
    }

    /// The size of its file system, if the file system reports one.
    pub fn space(&self) -> Option<Space> {
        let system = fstatvfs(&self.file).ok()?;
        let bytes = |blocks: fsblkcnt_t| system.fragment_size().saturating_mul(blocks as _);
        (system.blocks() > 0).then(|| Space {
            total: bytes(system.blocks()),
            free: bytes(system.blocks_available()),
        })
    }

    pub fn is_empty(&self) -> Result<bool> {
        let mut entries =
            Dir::openat(&self.file, ".", DIRECTORY, Mode::empty()).doing("list", &self.path)?;
        let is_dots = |entry: Entry| [c".", c".."].contains(&entry.file_name());
        Ok(entries.iter().all(|entry| entry.is_ok_and(is_dots)))
    }

    fn open_at(&self, name: &Path, flags: OFlag, mode: Mode) -> nix::Result<OwnedFd> {
        openat(
            self.file.as_fd(),
            name,
            flags | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC,
            mode,
        )
    }

    /// Opens the subdirectory `name`.
    pub fn existing(&self, name: impl AsRef<Path>) -> Result<Self> {
        let path = self.path.join(&name);
        let file = self
            .open_at(name.as_ref(), DIRECTORY, Mode::empty())
            .doing("open", &path)?;
        Ok(Self {
            file: file.into(),
            path,
            access: self.access,
        })
    }

    /// Makes the subdirectory `name`, which must not exist.
    pub fn create_child(&self, name: impl AsRef<Path>) -> Result<Self> {
        let path = self.path.join(&name);
        let mode = self.access.directory_mode();
        fault::step().doing("create", &path)?;
        mkdirat(
            &self.file,
            name.as_ref(),
            Mode::from_bits_truncate(mode as mode_t),
        )
        .doing("create", &path)?;
        let child = self.existing(name)?;
        // A user may have swapped in another directory since `mkdirat`. Change the mode and owner
        // only if it still looks like the new one.
        let owner = child.file.metadata().doing("open", &path)?.uid();
        if owner == geteuid().as_raw() && (self.access.owner.is_none() || child.is_empty()?) {
            self.access.apply(&child.file, mode, &path)?;
        }
        Ok(child)
    }

    /// Opens the subdirectory `name`, and makes it if need be.
    pub fn child(&self, name: impl AsRef<Path>) -> Result<Self> {
        match self.existing(&name) {
            Err(error) if error.is(ErrorKind::NotFound) => match self.create_child(&name) {
                Err(error) if error.is(ErrorKind::AlreadyExists) => self.existing(name),
                created => created,
            },
            opened => opened,
        }
    }

    /// Opens a partition of this store, and makes it if need be.
    pub fn partition(&self, table: Table, date: Date) -> Result<Self> {
        self.child(table.name())?.child(date_name(date))
    }

    /// Opens a partition of this store.
    pub fn existing_partition(&self, table: Table, date: Date) -> Result<Self> {
        self.existing(table.name())?.existing(date_name(date))
    }

    /// Makes the file `name`, which must not exist, for writing and reading.
    pub fn create_file(&self, name: &str) -> Result<File> {
        let path = self.path.join(name);
        let flags = OFlag::O_RDWR | OFlag::O_CREAT | OFlag::O_EXCL;
        fault::step().doing("create", &path)?;
        let mode = Mode::from_bits_truncate(self.access.file_mode as mode_t);
        let file = self
            .open_at(name.as_ref(), flags, mode)
            .doing("create", &path)?
            .into();
        if let Err(error) = self.access.apply(&file, self.access.file_mode, &path) {
            self.remove(name)?;
            return Err(error);
        }
        Ok(file)
    }

    /// Opens the plain file `name`. A lock on NFS needs it `writable`.
    pub fn open_file(&self, name: &str, writable: bool) -> Result<File> {
        let path = self.path.join(name);
        let flags = OFlag::O_NONBLOCK
            | if writable {
                OFlag::O_RDWR
            } else {
                OFlag::O_RDONLY
            };
        let file = self
            .open_at(name.as_ref(), flags, Mode::empty())
            .doing("open", &path)?;
        require_regular_file(file.into(), &path)
    }

    /// Removes the file `name`, if it exists.
    pub fn remove(&self, name: &str) -> Result<()> {
        let path = self.path.join(name);
        fault::step().doing("remove", &path)?;
        match unlinkat(&self.file, name, UnlinkatFlags::NoRemoveDir) {
            Err(Errno::ENOENT) => Ok(()),
            removed => removed.doing("remove", &path),
        }
    }

    /// Removes the subdirectory `name`, unless something is in it.
    pub fn remove_if_empty(&self, name: &str) {
        let _ = unlinkat(&self.file, name, UnlinkatFlags::RemoveDir);
    }

    /// Gives the finished `file` the name `to`, durably.
    pub fn publish(&self, file: &File, from: &str, to: &str) -> Result<()> {
        let path = self.path.join(to);
        fault::step()
            .and_then(|()| file.sync_all())
            .doing("write", &path)?;
        renameat(&self.file, from, &self.file, to).doing("create", &path)?;
        self.sync()
    }

    /// Gives the file `name` these contents, atomically, by way of the file `draft`.
    pub fn replace(&self, name: &str, draft: &str, contents: &[u8]) -> Result<()> {
        self.remove(draft)?;
        let mut file = self.create_file(draft)?;
        file.write_all(contents)
            .doing("write", &self.path.join(name))?;
        self.publish(&file, draft, name)
    }

    pub fn sync(&self) -> Result<()> {
        match self.file.sync_all() {
            // Not every file system can sync a directory.
            Err(error) if error.kind() == ErrorKind::InvalidInput => Ok(()),
            synced => synced.doing("write", &self.path),
        }
    }

    /// Locks out others who call this, until the result is dropped. `None` if one holds the lock.
    pub fn try_lock(&self) -> Result<Option<File>> {
        let file = self.existing(".")?.file;
        Ok((!matches!(file.try_lock(), Err(std::fs::TryLockError::WouldBlock))).then_some(file))
    }
}

/// Refuses a pipe or a device, on which a read could block for ever.
pub(crate) fn require_regular_file(file: File, path: &Path) -> Result<File> {
    match file.metadata().doing("open", path)?.is_file() {
        true => Ok(file),
        false => Err(Error::unreadable(path, "it is not a plain file")),
    }
}
