//! Which lookups a writer has stored on each date, and copies of those that it used lately.

use std::time::Duration;

use foldhash::{HashMap, HashSet};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::{Date, Device, Process, Stack, Table, Timestamp};

/// The most keys that are remembered. A lookup whose key is forgotten is only stored twice.
const MAX_REMEMBERED: usize = 200_000;
const LOOKUPS: usize = 4;
/// A copy is kept for one to two generations, which is longer than an aggregate that refers to it
/// stays in memory.
const GENERATION: Duration = Duration::from_secs(15);
/// A generation ends early when it holds this many frames and other lookups.
const MAX_GENERATION_SIZE: usize = 100_000;

type Key = (Date, Table, i64);

/// A copy of a lookup. The writer has the recording itself.
pub(super) enum Lookup {
    Recording,
    Process(Box<Process>),
    Stack(Stack),
    Device(Box<Device>),
}

#[derive(Default)]
pub(super) struct StoredLookups {
    all: HashSet<Key>,
    /// The latest of each table, which the next row most often has too.
    latest: [Option<Key>; LOOKUPS],
    /// Rows that are still in memory need these stored again if the store is emptied.
    recent: HashMap<Key, Lookup>,
    recent_size: usize,
    recent_since: Option<Timestamp>,
    older: HashMap<Key, Lookup>,
}

impl StoredLookups {
    /// Whether it must be stored now.
    #[inline]
    pub fn is_new(&mut self, key: Key, copy: impl FnOnce() -> Lookup) -> bool {
        self.latest[key.1 as usize % LOOKUPS].replace(key) != Some(key)
            && !self.recent.contains_key(&key)
            && self.insert(key, copy())
    }

    #[inline]
    pub fn is_new_device(&mut self, date: Date, device: &Device) -> bool {
        // NVML may name a device before a process tells its limits.
        let id = xxh3_64_with_seed(device.uuid.as_bytes(), device.sm_count.is_some().into());
        let copy = || Lookup::Device(device.clone().into());
        self.is_new((date, Table::Devices, id as i64), copy)
    }

    fn insert(&mut self, key: Key, copy: Lookup) -> bool {
        if self.recent_size >= MAX_GENERATION_SIZE {
            self.next_generation();
        }
        self.recent_size += match &copy {
            Lookup::Stack(stack) => 1 + stack.frames().len(),
            _ => 1,
        };
        if self.all.len() >= MAX_REMEMBERED && !self.all.contains(&key) {
            self.forget(|_, table| table == Table::Stacks);
            if self.all.len() >= MAX_REMEMBERED / 2 {
                self.all.clear();
            }
        }
        self.recent.insert(key, copy);
        self.all.insert(key)
    }

    /// Drops the copies that no row in memory can need by `now`.
    pub fn age(&mut self, now: Timestamp) {
        let since = *self.recent_since.get_or_insert(now);
        if !(since..since.after(GENERATION)).contains(&now) {
            self.next_generation();
            self.recent_since = Some(now);
        }
    }

    fn next_generation(&mut self) {
        self.older = std::mem::take(&mut self.recent);
        (self.recent_size, self.latest) = Default::default();
    }

    pub fn forget(&mut self, which: impl Fn(Date, Table) -> bool) {
        self.all.retain(|&(date, table, _)| !which(date, table));
        let forgotten = self.recent.extract_if(|key, _| which(key.0, key.1));
        self.older.extend(forgotten);
        self.latest = Default::default();
    }

    /// Forgets everything, and gives the copies.
    pub fn take_copies(&mut self) -> impl Iterator<Item = (Date, Lookup)> + use<> {
        let Self { older, recent, .. } = std::mem::take(self);
        let copies = older.into_iter().chain(recent);
        copies.map(|((date, ..), copy)| (date, copy))
    }
}
