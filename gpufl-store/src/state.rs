//! Small files that a sink keeps in the store, under `_state/`.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use crate::directory::Directory;
use crate::error::Context;
use crate::{Access, Result};

const FOLDER: &str = "_state";
const CURRENT: &str = "state";
const DRAFT: &str = "state.tmp";

/// A file that one process at a time holds, and that changes atomically and durably.
#[derive(Debug)]
pub struct StateFile {
    directory: Directory,
    lock: File,
}

impl StateFile {
    /// Takes the state called `name` in the store at `root`. `None` if another process has it.
    pub fn lock(root: &Path, name: &str, access: Access) -> Result<Option<Self>> {
        let directory = Directory::create_all(root, access)?
            .child(FOLDER)?
            .child(name)?;
        Ok(directory.try_lock()?.map(|lock| Self { directory, lock }))
    }

    /// Where it is.
    pub fn path(&self) -> PathBuf {
        self.directory.path().join(CURRENT)
    }

    /// Whether it was removed since it was taken, and must be taken again.
    pub fn is_gone(&self) -> bool {
        self.directory.is_gone()
    }

    /// What was last saved, if anything was.
    pub fn load(&self) -> Result<Option<Vec<u8>>> {
        let mut file = match self.directory.open_file(CURRENT, false) {
            Err(error) if error.is(ErrorKind::NotFound) => return Ok(None),
            opened => opened?,
        };
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes).doing("read", &self.path())?;
        Ok(Some(bytes))
    }

    /// Replaces the contents.
    pub fn save(&self, bytes: &[u8]) -> Result<()> {
        self.directory.replace(CURRENT, DRAFT, bytes)
    }
}

impl Drop for StateFile {
    /// Closing the file is not enough: a forked child shares the lock until it calls exec.
    fn drop(&mut self) {
        let _ = self.lock.unlock();
    }
}
