//! Which processes exist, from the kernel's records and from `/proc`.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use gpufl_stacks::{AddressSpace, FileCache};

use super::follow::Follower;
use super::process::Process;
use crate::capture::{Change, SharedRing, Sideband};
use crate::clock::SECOND;
use crate::driver::is_libcuda;
use crate::procfs::{self, Stat};
use crate::settings::Settings;
use crate::step::ProcessKey;
use crate::watchdog;

const SCAN_INTERVAL: u64 = 10 * SECOND;

/// The known processes. One that was running before we began is added when it maps libcuda, execs
/// or fires a probe. One that starts later is added at its fork, because it may be gone before we
/// could read `/proc`.
pub struct ProcessTable {
    /// For each pid, oldest first. All but the last have ended.
    processes: HashMap<u32, Vec<Process>>,
    /// The pids to review.
    changed: HashSet<u32>,
    files: FileCache,
    last_key: u64,
    /// Whether the kernel dropped records, so that nothing here can be trusted.
    stale: bool,
    next_scan: u64,
}

impl ProcessTable {
    pub fn new() -> Self {
        Self {
            processes: HashMap::default(),
            changed: HashSet::default(),
            files: FileCache::new(),
            last_key: 0,
            stale: false,
            next_scan: 0,
        }
    }

    /// Adds the running processes that are of interest.
    pub fn scan(&mut self, settings: &Settings) {
        for pid in procfs::processes() {
            let Some(stat) = Stat::read(pid).filter(|_| self.live(pid).is_none()) else {
                continue;
            };
            let is_descendant = settings.selection.has_ancestor_of(pid);
            let selected = is_descendant || settings.selection.matches(pid, &stat.name);
            let maps_driver = move || {
                let maps = procfs::text(procfs::live_task(pid), "maps");
                maps.is_some_and(|maps| maps.contains("/libcuda.so"))
            };
            // A stuck process is added anyway, and its mappings are read again later.
            let has_driver = || watchdog::run(pid, maps_driver).unwrap_or(true);
            // Its workers may launch before we hear of their fork.
            let is_python = || settings.selection.is_everything() && procfs::runs_python(pid);
            if selected && (is_descendant || settings.all_processes || is_python() || has_driver())
            {
                self.adopt(pid);
                // Its descendants may lose their parents before they use a GPU.
                if let Some(process) = self.live(pid) {
                    process.is_descendant = Some(is_descendant);
                }
            }
        }
    }

    pub fn knows(&self, pid: u32) -> bool {
        self.processes.contains_key(&pid)
    }

    /// The process that had `pid` at `time`.
    pub fn find(&mut self, pid: u32, time: u64) -> Option<&mut Process> {
        let history = self.processes.get_mut(&pid)?;
        let index = history
            .iter()
            .rposition(|process| process.since <= time)
            .unwrap_or(0);
        history.get_mut(index)
    }

    /// As [`ProcessTable::find`], for a process that is known to have been alive at `time`. It also says
    /// whether the process is new.
    pub fn find_or_adopt(&mut self, pid: u32, time: u64) -> Option<(&mut Process, bool)> {
        // Perf stops following a process that runs a setuid program, and says that it exited.
        let outlived = |process: &mut Process| process.ended.is_some_and(|ended| ended < time);
        let is_new = self.find(pid, time).is_none_or(outlived) && self.live(pid).is_none();
        if is_new {
            self.adopt(pid);
        }
        Some((self.find(pid, time)?, is_new))
    }

    pub fn live(&mut self, pid: u32) -> Option<&mut Process> {
        self.processes
            .get_mut(&pid)?
            .last_mut()
            .filter(|process| process.ended.is_none())
    }

    pub fn all(&self) -> impl Iterator<Item = &Process> {
        self.processes.values().flatten()
    }

    pub fn live_mut(&mut self) -> impl Iterator<Item = &mut Process> {
        self.processes
            .values_mut()
            .flatten()
            .filter(|process| process.ended.is_none())
    }

    fn new_process(&mut self, pid: u32, name: String, start: u64) -> Process {
        self.last_key += 1;
        Process::new(
            ProcessKey(self.last_key),
            pid,
            name,
            start,
            AddressSpace::new(pid, &self.files),
        )
    }

    fn add(&mut self, process: Process) {
        self.changed.insert(process.pid);
        self.processes.entry(process.pid).or_default().push(process);
    }

    fn adopt(&mut self, pid: u32) {
        let Some(stat) = Stat::read(pid)
            .filter(|stat| !stat.dead && !stat.kernel_thread && pid != std::process::id())
        else {
            return;
        };
        let mut process = self.new_process(pid, stat.name.clone(), stat.start());
        process.forked = stat.forked;
        process.since = self
            .find(pid, u64::MAX)
            .and_then(|before| before.ended)
            .unwrap_or(0);
        process.read_threads();
        process.read_maps(0, 0);
        self.add(process);
    }

    fn end(&mut self, pid: u32, time: u64, follower: &mut Follower) {
        if let Some(process) = self.live(pid) {
            process.ended = Some(time);
            follower.release(process);
        }
    }

    pub fn apply(&mut self, Sideband { time, pid, change }: Sideband, follower: &mut Follower) {
        match change {
            Change::Lost { .. } => self.stale = true,
            _ if pid == 0 || pid == std::process::id() => {}
            Change::Forked { parent } => self.fork(parent, pid, time, follower),
            Change::Exec { name } => self.exec(pid, name, time, follower),
            Change::Connected { name, ring } => self.connect(pid, name, ring, time, follower),
            Change::Disconnected => self.end(pid, time, follower),
            Change::ThreadStarted { tid } => {
                if let Some(process) = self.live(pid) {
                    process.threads.insert(tid);
                }
            }
            Change::ThreadExited { tid } => {
                let Some(process) = self.live(pid) else {
                    return;
                };
                if process.threads.remove(&tid) && process.threads.is_empty() {
                    self.end(pid, time, follower);
                } else if process.choose_task() {
                    self.changed.insert(pid);
                }
            }
            Change::Mapped(mut record) => {
                let (is_driver, is_file) = (is_libcuda(&record.path), record.inode != 0);
                if is_driver && self.live(pid).is_none() {
                    self.adopt(pid);
                }
                let Some(process) = self.live(pid) else {
                    return;
                };
                if is_driver {
                    process.found_driver(time);
                    if let Some(path) = follower.attacher.shared_driver(record.inode) {
                        record.path = path.into();
                    }
                }
                if process.space.map(time, record) {
                    follower.new_generation(process);
                }
                if is_file {
                    self.changed.insert(pid);
                }
            }
        }
    }

    fn fork(&mut self, parent: u32, pid: u32, time: u64, follower: &mut Follower) {
        self.end(pid, time, follower);
        let mut child = self.new_process(pid, String::new(), time);
        child.forked = true;
        if let Some(parent) = self.live(parent) {
            child.name = parent.name.clone();
            child.space = parent.space.fork(pid);
            child.complete = parent.complete;
            child.is_descendant = parent.is_descendant;
            child.metadata = parent.metadata.clone();
            if parent.driver_since.is_some() {
                child.found_driver(time);
            }
        }
        self.add(child);
    }

    fn exec(&mut self, pid: u32, name: String, time: u64, follower: &mut Follower) {
        let mut process = self.new_process(pid, name, time);
        process.complete = true;
        match self.live(pid) {
            Some(before) => {
                (process.start, process.is_descendant) = (before.start, before.is_descendant);
                let mut metadata =
                    (before.metadata).for_program(b"", b"", &follower.settings.labels);
                // Until its own variables are known.
                metadata.opted_out = before.metadata.opted_out;
                process.metadata = Arc::new(metadata);
            }
            None => process.start = process.stat().map_or(time, |stat| stat.start()),
        }
        self.end(pid, time, follower);
        self.add(process);
    }

    /// Its shim goes on to send its mappings.
    fn connect(
        &mut self,
        pid: u32,
        name: String,
        ring: Arc<SharedRing>,
        time: u64,
        follower: &mut Follower,
    ) {
        self.end(pid, time, follower);
        let mut process = self.new_process(pid, name, time);
        if let Some(stat) = process.stat() {
            (process.start, process.forked) = (stat.start(), stat.forked);
        }
        process.read_threads();
        (process.complete, process.is_descendant) = (true, Some(true));
        process.channel = Some(ring);
        self.add(process);
    }

    pub fn publish_mappers(&mut self, follower: &Follower) {
        let users = self.live_mut().filter(|process| process.uses_gpu);
        (follower.attacher).set_mappers(users.map(|it| (it.task, it.space.fork(it.task))));
    }

    /// Looks at each process that has changed.
    pub fn review(&mut self, follower: &mut Follower, now: u64) {
        if !self.changed.is_empty() {
            self.publish_mappers(follower);
        }
        for pid in self.changed.drain() {
            // A program that has ended since the last review may still have events in the ring.
            let history = self.processes.get_mut(&pid).into_iter().flatten();
            for process in history.filter(|process| process.ended.is_none() || process.uses_gpu) {
                follower.review(process, now);
            }
        }
    }

    /// Has the next review ask again for the processes that another agent follows, or that could
    /// not be read.
    pub fn retry(&mut self) {
        let live = self.processes.values().filter_map(|history| history.last());
        let waiting = live.filter(|process| {
            (process.locked_elsewhere || process.obstacle.is_some()) && process.ended.is_none()
        });
        self.changed.extend(waiting.map(|process| process.pid));
    }

    /// Forgets the processes that ended before `time`.
    pub fn retire(&mut self, follower: &mut Follower, time: u64) {
        self.processes.retain(|_, history| {
            for process in history.extract_if(.., |process| {
                process.ended.is_some_and(|ended| ended < time)
            }) {
                follower.retire(process);
            }
            !history.is_empty()
        });
    }

    /// Checks the table against `/proc`, in case the kernel's records were lost.
    pub fn audit(&mut self, follower: &mut Follower, now: u64) {
        let stale = std::mem::take(&mut self.stale);
        let suspects = self
            .live_mut()
            .filter(|process| process.channel.is_none())
            .filter(|it| stale || it.followed.is_some() || it.since == 0 || it.threads.is_empty());
        let gone: Vec<_> = suspects
            .filter(|process| process.stat().is_none_or(|stat| stat.dead))
            .map(|process| process.pid)
            .collect();
        for pid in gone {
            // Its last records may still be on their way, so it is ended only by the second audit
            // that finds it gone.
            if self
                .live(pid)
                .is_some_and(|process| std::mem::replace(&mut process.missing, true))
            {
                self.end(pid, now, follower);
            } else {
                self.stale |= stale;
            }
        }
        for process in self
            .processes
            .values_mut()
            .flatten()
            .filter(|process| process.ended.is_none() && !process.missing)
        {
            process.space.forget_before(now.saturating_sub(60 * SECOND));
            if stale {
                process.read_threads();
                if process.read_maps(now, now) {
                    follower.new_generation(process);
                }
                self.changed.insert(process.pid);
            }
        }
        // Nothing reports that a running process was moved into a selected group.
        let by_cgroup = follower.settings.selection.has_cgroups() && now >= self.next_scan;
        if stale || by_cgroup {
            self.next_scan = now + SCAN_INTERVAL;
            self.scan(&follower.settings);
            let waiting = |process: &&Process| process.uses_gpu && process.followed.is_none();
            let unselected = self.processes.values().flatten().filter(waiting);
            self.changed.extend(unselected.map(|process| process.pid));
        }
    }
}
