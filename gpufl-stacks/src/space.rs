//! What a process had mapped where, and when.

mod files;
mod module;
mod record;

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::sync::{Arc, Mutex, PoisonError};

pub use self::files::FileCache;
pub use self::module::Module;
pub use self::record::{MapRecord, parse_maps};
use crate::ObjectFile;
use crate::open::Root;

/// The most mappings that one process's history holds.
pub const MAX_MAPPINGS: usize = 4096;
const MAX_EXECS: usize = 16;

/// A range of executable memory.
#[derive(Clone, Debug)]
pub struct Mapping {
    /// The first address.
    pub start: u64,
    /// The address after the last.
    pub end: u64,
    /// The file offset that is mapped at `start`.
    pub offset: u64,
    /// The file, or `None` for anonymous memory.
    pub module: Option<Arc<Module>>,
    since: u64,
    /// The highest end of this and all mappings before it, which stops a backward search.
    reach: u64,
}

impl Mapping {
    /// The file offset that is mapped at `address`.
    pub fn offset_of(&self, address: u64) -> u64 {
        address.wrapping_sub(self.start).wrapping_add(self.offset)
    }

    fn covers(&self, other: &Self) -> bool {
        self.start <= other.start && other.end <= self.end
    }

    /// Whether both give the same frames where they overlap.
    fn agrees_with(&self, other: &Self) -> bool {
        match (&self.module, &other.module) {
            (Some(ours), Some(theirs)) => {
                Arc::ptr_eq(ours, theirs) && self.offset_of(0) == other.offset_of(0)
            }
            (ours, theirs) => ours.is_none() && theirs.is_none(),
        }
    }
}

/// The history of one process's executable mappings.
///
/// An address belongs to the latest mapping that holds it. Nothing is split or removed when a record
/// arrives, so records may arrive in any order. Times are on any one clock.
pub struct AddressSpace {
    pid: u32,
    cache: FileCache,
    /// Sorted by start, and shared with forks until either side changes.
    mappings: Arc<Vec<Mapping>>,
    /// Sorted.
    execs: Vec<u64>,
    /// The root as last seen.
    root: Mutex<Option<Arc<Root>>>,
}

impl AddressSpace {
    /// An empty history for the process that `/proc` knows as `pid`.
    pub fn new(pid: u32, cache: &FileCache) -> Self {
        Self {
            pid,
            cache: cache.clone(),
            mappings: Arc::default(),
            execs: Vec::new(),
            root: Mutex::default(),
        }
    }

    /// The history of a child that this process forked.
    pub fn fork(&self, child_pid: u32) -> Self {
        let root = self.root.lock().unwrap_or_else(PoisonError::into_inner);
        Self {
            pid: child_pid,
            cache: self.cache.clone(),
            mappings: self.mappings.clone(),
            execs: self.execs.clone(),
            root: Mutex::new(root.clone()),
        }
    }

    /// Ends, at `time`, every mapping that was made before it.
    pub fn exec(&mut self, time: u64) {
        let index = self.execs.partition_point(|&exec| exec < time);
        self.execs.insert(index, time);
        if self.execs.len() > MAX_EXECS {
            self.forget_before(self.execs[1]);
            self.execs.remove(0);
        }
    }

    /// Adds a mapping that was made at `time`, without opening its file.
    ///
    /// Returns whether it replaces other code. If so, addresses no longer mean what they did, and
    /// stacks that are known by their addresses must be forgotten.
    pub fn map(&mut self, time: u64, record: MapRecord) -> bool {
        // Keep even a duplicate of an earlier mapping, since a record that is dated between the two
        // may still arrive.
        self.add(time, record, true)
    }

    fn add(&mut self, time: u64, record: MapRecord, keep_repeat: bool) -> bool {
        if record.start >= record.end {
            return false;
        }
        let new = Mapping {
            start: record.start,
            end: record.end,
            offset: record.offset,
            module: Module::new(&record).map(|module| self.share(module)),
            since: time,
            reach: 0,
        };
        let image_start = self.image_start(time);
        let overlapping = || self.overlapping(new.start, new.end);
        // Whatever came before the last mapping of the whole range was already hidden by it.
        let last_cover = overlapping()
            .filter(|old| old.covers(&new) && (image_start..=time).contains(&old.since))
            .map(|old| old.since)
            .max();
        let visible_since = last_cover.unwrap_or(image_start);
        let replaces =
            overlapping().any(|old| old.since >= visible_since && !old.agrees_with(&new));
        if !replaces && last_cover.is_some_and(|since| since == time || !keep_repeat) {
            return false;
        }
        if self.mappings.len() >= MAX_MAPPINGS {
            self.make_room();
        }
        self.edit(|mappings| {
            let index = mappings.partition_point(|old| old.start <= new.start);
            mappings.insert(index, new);
        });
        replaces
    }

    /// Adds what `/proc/PID/maps` shows now, as if it was mapped at `time`. Returns whether any of
    /// it replaces other code.
    pub fn read_proc_maps(&mut self, time: u64) -> io::Result<bool> {
        let maps = BufReader::new(File::open(format!("/proc/{}/maps", self.pid))?);
        let mut replaces = false;
        for line in maps.split(b'\n') {
            for record in parse_maps(&line?) {
                replaces |= self.add(time, record, false);
            }
        }
        Ok(replaces)
    }

    /// Drops the mappings that had ended by `time`, which closes files that nothing else uses.
    pub fn forget_before(&mut self, time: u64) {
        if self.mappings.iter().any(|old| self.is_dead(old, time)) {
            let kept = self.mappings.iter().filter(|old| !self.is_dead(old, time));
            self.mappings = Arc::new(kept.cloned().collect());
            self.edit(|_| {});
        }
    }

    /// The mapping that held `address` at `time`.
    pub fn find(&self, time: u64, address: u64) -> Option<&Mapping> {
        let made = self.image_start(time)..=time;
        self.overlapping(address, address.saturating_add(1))
            .filter(|mapping| made.contains(&mapping.since))
            .max_by_key(|mapping| mapping.since)
    }

    /// The mappings that existed at `time`, in order of address.
    pub fn mappings(&self, time: u64) -> impl Iterator<Item = &Mapping> {
        self.mappings
            .iter()
            .filter(move |mapping| mapping.since <= time && !self.is_dead(mapping, time))
    }

    /// The file behind `mapping`, which is opened if need be and then held open.
    pub fn open(&self, mapping: &Mapping) -> Option<Arc<ObjectFile>> {
        let module = mapping.module.as_ref()?;
        module
            .open(self.pid, mapping.start..mapping.end, &self.cache, || {
                self.root()
            })
            .cloned()
    }

    /// Opens every mapped file now, while the process and its files still exist.
    pub fn open_all(&self) {
        for mapping in self.mappings.iter() {
            self.open(mapping);
        }
    }

    /// Reads the root anew each time, since a container's first process changes its root after it
    /// starts.
    fn root(&self) -> Option<Arc<Root>> {
        let current = self.cache.root_of(self.pid);
        let mut last = self.root.lock().unwrap_or_else(PoisonError::into_inner);
        if let Ok(root) = current {
            *last = Some(root);
        }
        last.clone()
    }

    fn share(&self, module: Module) -> Arc<Module> {
        let mut known = self.mappings.iter().filter_map(|old| old.module.as_ref());
        let same = known.find(|old| old.is_same(&module));
        same.cloned().unwrap_or_else(|| Arc::new(module))
    }

    /// When the program that ran at `time` was started.
    fn image_start(&self, time: u64) -> u64 {
        self.execs
            .iter()
            .copied()
            .rfind(|&exec| exec <= time)
            .unwrap_or(0)
    }

    fn overlapping(&self, start: u64, end: u64) -> impl Iterator<Item = &Mapping> {
        let candidates = &self.mappings[..self.mappings.partition_point(|old| old.start < end)];
        let reaching = candidates
            .iter()
            .rev()
            .take_while(move |old| old.reach > start);
        reaching.filter(move |old| old.end > start)
    }

    fn is_dead(&self, mapping: &Mapping, time: u64) -> bool {
        mapping.since < self.image_start(time)
            || self
                .overlapping(mapping.start, mapping.start + 1)
                .any(|new| mapping.since < new.since && new.since <= time && new.covers(mapping))
    }

    /// Frees a quarter of the history at once, so that a flood of records does not pay for each.
    /// What has ended goes first, then the oldest anonymous memory, then the newest files: the
    /// program and its libraries came first, and matter most.
    fn make_room(&mut self) {
        self.forget_before(u64::MAX);
        let excess = self.mappings.len().saturating_sub(MAX_MAPPINGS * 3 / 4);
        let mut evicted = self.mappings.to_vec();
        evicted.sort_by_key(|old| match old.module {
            None => (0, old.since),
            Some(_) => (1, u64::MAX - old.since),
        });
        evicted.truncate(excess);
        // Also remove the older mappings that an evicted one had replaced. Otherwise they would be
        // found again, and give wrong frames.
        self.edit(|mappings| {
            mappings.retain(|old| {
                !evicted.iter().any(|gone| {
                    old.since <= gone.since && old.start < gone.end && gone.start < old.end
                })
            });
        });
    }

    fn edit(&mut self, change: impl FnOnce(&mut Vec<Mapping>)) {
        let mappings = Arc::make_mut(&mut self.mappings);
        change(mappings);
        let mut reach = 0;
        for mapping in mappings {
            reach = mapping.end.max(reach);
            mapping.reach = reach;
        }
    }
}
