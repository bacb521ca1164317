//! Which lookups a writer has stored on each date.

use foldhash::HashSet;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::{Date, Device, Table};

/// Past this many they are forgotten, and stored again.
const MAX_REMEMBERED: usize = 200_000;
const LOOKUPS: usize = 4;

type Key = (Date, Table, i64);

#[derive(Default)]
pub(super) struct Stored {
    all: HashSet<Key>,
    /// The latest of each table, which the next row most often has too.
    latest: [Option<Key>; LOOKUPS],
}

impl Stored {
    /// Whether it must be stored now.
    #[inline]
    pub fn is_new(&mut self, date: Date, table: Table, id: i64) -> bool {
        let key = (date, table, id);
        self.latest[table as usize % LOOKUPS].replace(key) != Some(key) && self.insert(key)
    }

    #[inline]
    pub fn is_new_device(&mut self, date: Date, device: &Device) -> bool {
        // NVML may name a device before a process tells its limits.
        let id = xxh3_64_with_seed(device.uuid.as_bytes(), device.sm_count.is_some().into());
        self.is_new(date, Table::Devices, id as i64)
    }

    fn insert(&mut self, key: Key) -> bool {
        if self.all.contains(&key) {
            return false;
        }
        if self.all.len() >= MAX_REMEMBERED {
            self.forget(|_, table| table == Table::Stacks);
            if self.all.len() >= MAX_REMEMBERED / 2 {
                self.all.clear();
            }
        }
        self.all.insert(key)
    }

    pub fn forget(&mut self, which: impl Fn(Date, Table) -> bool) {
        self.all.retain(|&(date, table, _)| !which(date, table));
        self.latest = Default::default();
    }
}
