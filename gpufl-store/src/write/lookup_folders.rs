//! Tells whether a replica still has the lookups that it was sent, also across its restarts.

use std::os::unix::fs::MetadataExt;
use std::time::UNIX_EPOCH;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::directory::Directory;
use crate::error::Context;
use crate::{Result, Table, Tier, Timestamp};

pub(super) struct LookupFolders {
    folders: Vec<Directory>,
    id: u64,
}

impl LookupFolders {
    pub fn open(root: &Directory, now: Timestamp) -> Result<Self> {
        let (mut folders, mut id) = (Vec::new(), 0);
        for table in Table::ALL.iter().filter(|it| it.tier() == Tier::Lookup) {
            let folder = root.child(table.name())?;
            let metadata = folder.path().metadata().doing("read", folder.path())?;
            // A new folder may get an old one's inode. With no time of birth, each start counts as new.
            let born = (metadata.created().ok()).and_then(|it| it.duration_since(UNIX_EPOCH).ok());
            let born = born.map_or(now.0 as u64, |since| since.as_nanos() as u64);
            id = mix(mix(id, metadata.ino()), born);
            folders.push(folder);
        }
        Ok(Self { folders, id })
    }

    pub fn id(&self) -> u64 {
        self.id
    }

    pub fn are_gone(&self) -> bool {
        self.folders.iter().any(Directory::is_gone)
    }

    /// Files were removed from the folders.
    pub fn note_removal(&mut self, now: Timestamp) {
        self.id = mix(self.id, now.0 as u64);
    }
}

fn mix(seed: u64, value: u64) -> u64 {
    xxh3_64_with_seed(&value.to_le_bytes(), seed)
}
