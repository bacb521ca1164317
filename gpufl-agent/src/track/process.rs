//! One program run by one process.

use std::path::Path;
use std::sync::Arc;

use foldhash::HashSet;
use gpufl_stacks::{AddressSpace, Mapping};

use super::attach::{ProcessProbes, ProcessView};
use super::followed::Followed;
use super::obstacle::Obstacle;
use crate::capture::SharedRing;
use crate::labels::Metadata;
use crate::procfs::{self, Stat, TICK};
use crate::shim::ControlAddress;
use crate::step::ProcessKey;
use crate::{descriptors, watchdog};

pub struct Process {
    pub key: ProcessKey,
    pub pid: u32,
    /// A live thread. `/proc` and uprobes reach a process's memory and root only through one.
    pub task: u32,
    pub name: String,
    /// When the process was forked.
    pub start: u64,
    /// When it began to run this program. Zero if it was found running.
    pub since: u64,
    /// Whether it runs the program that it was forked from.
    pub forked: bool,
    pub ended: Option<u64>,
    /// Whether `/proc` lacked it when last asked.
    pub missing: bool,
    pub threads: HashSet<u32>,
    pub space: AddressSpace,
    /// Whether `space` has every mapping, as it does when we saw the exec.
    pub complete: bool,
    /// When `/proc/PID/maps` was last read.
    pub maps_read: u64,
    /// Whether it descends from a process that was selected by pid, once that is known.
    pub is_descendant: Option<bool>,
    /// When it mapped libcuda, if it has.
    pub driver_since: Option<u64>,
    /// Whether it has mapped libcuda or fired a probe.
    pub uses_gpu: bool,
    /// Its own, or else its parent's. After an exec only what does not depend on the program is kept.
    pub metadata: Arc<Metadata>,
    pub followed: Option<Box<Followed>>,
    /// Whether it was looked at, and is to be left alone.
    pub ignored: bool,
    /// Whether another agent follows it into the same store.
    pub locked_elsewhere: bool,
    /// Why its mappings or files could not be read at the last try.
    pub obstacle: Option<Obstacle>,
    /// Whether eBPF knows its interpreter by where its stack starts.
    pub published_for_forks: bool,
    /// Its ring, if it has a channel and not eBPF.
    pub channel: Option<Arc<SharedRing>>,
    /// Whether `join` knows it.
    pub announced: bool,
}

impl Process {
    pub fn new(key: ProcessKey, pid: u32, name: String, start: u64, space: AddressSpace) -> Self {
        Self {
            key,
            pid,
            task: pid,
            name,
            start,
            since: start,
            forked: false,
            ended: None,
            missing: false,
            threads: HashSet::from_iter([pid]),
            space,
            complete: false,
            maps_read: 0,
            is_descendant: None,
            driver_since: None,
            uses_gpu: false,
            metadata: Default::default(),
            followed: None,
            ignored: false,
            locked_elsewhere: false,
            obstacle: None,
            published_for_forks: false,
            channel: None,
            announced: false,
        }
    }

    /// What `/proc` says, unless the pid has passed to another process.
    pub fn stat(&self) -> Option<Stat> {
        // The kernel notes the start time a little before it reports the fork.
        Stat::read(self.pid).filter(|stat| stat.start() <= self.start + TICK)
    }

    /// Adds the mappings that we were not told about. Returns whether any replaces other code.
    pub fn read_maps(&mut self, time: u64, now: u64) -> bool {
        self.maps_read = now;
        if self.ended.is_some() {
            return false;
        }
        let mut space = self.space.fork(self.task);
        let read = move || (space.read_proc_maps(time).unwrap_or(false), space);
        let Some((replaced, space)) = watchdog::run(self.pid, read) else {
            (self.complete, self.obstacle) = (false, Some(Obstacle::Stuck));
            return false;
        };
        (self.complete, self.space) = (true, space);
        let is_driver = |mapping: &Mapping| {
            mapping
                .module
                .as_ref()
                .is_some_and(|module| crate::driver::is_libcuda(module.path()))
        };
        if self.space.mappings(u64::MAX).any(is_driver) {
            self.found_driver(self.since);
        }
        replaced
    }

    pub fn found_driver(&mut self, time: u64) {
        self.driver_since.get_or_insert(time);
        self.uses_gpu = true;
    }

    pub fn read_threads(&mut self) {
        self.threads = procfs::live_threads(self.pid).into_iter().collect();
        self.choose_task();
    }

    /// Returns whether the task had to change.
    pub fn choose_task(&mut self) -> bool {
        if self.threads.contains(&self.task) {
            return false;
        }
        // The lowest id is mostly the oldest thread's, which is likely to last.
        let Some(&task) = self.threads.iter().min() else {
            return false;
        };
        (self.task, self.space) = (task, self.space.fork(task));
        true
    }

    /// Opens the mapped files that are `wanted`, so that nothing has to wait for that later.
    pub fn open_files(&self, wanted: impl Fn(&Path) -> bool) -> Result<(), Obstacle> {
        let space = Arc::new(self.space.fork(self.task));
        for mapping in self.space.mappings(u64::MAX) {
            let module = mapping.module.as_ref();
            if module.is_some_and(|module| module.file().is_none() && wanted(module.path())) {
                if !descriptors::has_room_for_files() {
                    return Err(Obstacle::FileLimit);
                }
                let (space, mapping) = (space.clone(), mapping.clone());
                watchdog::run(self.pid, move || space.open(&mapping)).ok_or(Obstacle::Stuck)?;
            }
        }
        if self.uses_gpu {
            // Events in the ring may also need a file that is no longer mapped.
            watchdog::run(self.pid, move || space.open_all());
        }
        Ok(())
    }

    /// Its probes, if it is followed, and what attaching them depends on.
    pub fn probes(&mut self) -> Option<(&mut ProcessProbes, ProcessView<'_>)> {
        let view = ProcessView {
            pid: self.pid,
            task: self.task,
            since: self.since,
            ended: self.ended,
            forked: self.forked,
            uses_gpu: self.uses_gpu,
            obstacle: self.obstacle,
            space: &self.space,
        };
        Some((&mut self.followed.as_mut()?.probes, view))
    }

    pub fn shims(&self) -> Vec<ControlAddress> {
        self.followed
            .iter()
            .flat_map(|followed| followed.probes.shims())
            .collect()
    }
}
