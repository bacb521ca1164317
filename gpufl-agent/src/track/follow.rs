//! What is done for a process that is followed: eBPF's entry for it, its probes, and its events.

mod events;
mod forks;
mod identity;
mod recognition;
mod snapshots;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashSet;
use gpufl_abi::batch::State;
use gpufl_abi::control::Tracing;
use gpufl_abi::maps;
use gpufl_stacks::Unwinder;
use gpufl_stacks::python;

use super::attach::{Attacher, is_pytorch};
use super::followed::Followed;
use super::known::KnownStacks;
use super::locks::ProcessLocks;
use super::obstacle::Obstacle;
use super::process::Process;
use crate::clock::{self, SECOND};
use crate::probes::Tables;
use crate::settings::{Mode, Settings};
use crate::shim::{Message, ShimWriter};
use crate::step::{Item, ProcessKey};

/// The most memory for one process's stacks, code objects and ranges. Past it a new generation
/// begins, in which all of them are sent and unwound again.
const GENERATION_BYTES: usize = 12 << 20;
/// What a remembered blob costs besides its bytes.
const BLOB_OVERHEAD: usize = 96;
/// A new program is not reported for this long, unless it has an event. Most forked children go on to
/// exec, and only an event brings labels that are sure to be this program's.
const START_GRACE: u64 = SECOND;

/// Follows processes. It holds the eBPF maps, the attacher and the unwinder that they all share.
pub struct Follower {
    pub settings: Settings,
    pub items: Vec<(ProcessKey, Item)>,
    pub attacher: Attacher,
    locks: Option<ProcessLocks>,
    /// There are none without eBPF.
    tables: Option<Tables>,
    shim_writer: ShimWriter,
    unwinder: Unwinder,
    boot_id: String,
    started: u64,
    last_generation: u32,
    last_stack: u64,
    /// Whether eBPF may hold entries that are no longer needed.
    needs_sweep: bool,
    warned: HashSet<String>,
}

impl Follower {
    pub fn new(
        settings: Settings,
        attacher: Attacher,
        tables: Option<Tables>,
        shim_writer: ShimWriter,
        started: u64,
    ) -> Self {
        let boot_id =
            std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        // Pids mean something only in a namespace.
        let namespace = std::fs::read_link("/proc/self/ns/pid").unwrap_or_default();
        Self {
            locks: settings.shared_store().and_then(ProcessLocks::open),
            settings,
            items: Vec::new(),
            attacher,
            tables,
            shim_writer,
            unwinder: Unwinder::new(),
            boot_id: format!("{boot_id}{}", namespace.display()),
            started,
            last_generation: 0,
            last_stack: 0,
            needs_sweep: true,
            warned: HashSet::default(),
        }
    }

    /// Queues an item for `join`.
    pub fn send(&mut self, process: &Process, item: Item) {
        self.items.push((process.key, item));
    }

    fn next_generation(&mut self) -> KnownStacks {
        self.last_generation = self.last_generation.checked_add(1).unwrap_or(1);
        KnownStacks::new(self.last_generation)
    }

    fn is_selected(&self, process: &mut Process) -> bool {
        let selection = &self.settings.selection;
        if process.name.is_empty() {
            process.name = process.stat().map(|stat| stat.name).unwrap_or_default();
        }
        self.settings.is_own_command()
            || *process
                .is_descendant
                .get_or_insert_with(|| selection.has_ancestor_of(process.pid))
            || selection.matches(process.task, &process.name)
    }

    /// Returns whether this agent is the one that follows the process into the store.
    fn lock(&mut self, process: &mut Process, now: u64) -> bool {
        let is_ours = (self.locks.as_mut()).is_none_or(|locks| locks.take(process.pid, now));
        let was_refused = std::mem::replace(&mut process.locked_elsewhere, !is_ours);
        if is_ours && was_refused {
            // The other agent has accounted for the time before now.
            process.driver_since = process.driver_since.map(|_| now);
        } else if !is_ours && !was_refused && process.uses_gpu {
            tracing::info!(
                "another agent of this store follows process {}",
                process.pid
            );
        }
        is_ours
    }

    /// Brings a process's entry and probes up to date with its mappings.
    pub fn review(&mut self, process: &mut Process, now: u64) {
        if process.obstacle.take().is_some() && !process.complete {
            process.read_maps(0, now);
        }
        process.uses_gpu |=
            matches!(self.settings.mode, Mode::Invited { pid } if pid == process.pid);
        let wanted = process.uses_gpu
            || process.channel.is_some()
            || self.settings.is_own_command()
            || self.settings.all_processes;
        if !wanted {
            self.publish_for_forks(process);
        }
        if !wanted || process.ignored {
            return;
        }
        if process.followed.is_none() {
            if !self.is_selected(process) {
                // It may yet be moved into a selected group, so this is asked again.
                return;
            }
            if !self.lock(process, now) {
                return;
            }
            if !process.complete {
                process.read_maps(0, now);
            }
            process.followed = Some(Box::new(Followed::new(self.next_generation(), now)));
        }
        let sampled = process.uses_gpu || self.settings.all_processes;
        let is_needed =
            |path: &Path| sampled || is_pytorch(path) || python::may_hold_interpreter(path);
        process.obstacle = process.obstacle.or(process.open_files(is_needed).err());
        if process.obstacle != Some(Obstacle::FileLimit) {
            self.find_interpreter(process);
        }
        process
            .followed
            .iter_mut()
            .for_each(|followed| followed.sampled = sampled);
        self.publish(process);
        self.publish_for_forks(process);
        if sampled {
            self.read_metadata(process);
        }
        if process.metadata.opted_out && sampled {
            self.opt_out(process, now);
        } else if process.obstacle.is_none() && (process.uses_gpu || self.settings.is_own_command())
        {
            let on_new_shim = |shim| {
                // Until it gets our budget, the shim keeps the default or an earlier agent's.
                (self.shim_writer).send([shim], &Message::Budget(self.settings.budget));
                // Keys that another agent has confirmed mean nothing here.
                self.shim_writer.send([shim], &Message::Forget);
                self.shim_writer.send([shim], &Message::Greet);
            };
            if let Some((probes, view)) = process.probes() {
                self.attacher
                    .review(probes, &view, &self.settings, now, on_new_shim);
            }
            self.report_probes(process, now);
        }
    }

    fn opt_out(&mut self, process: &mut Process, now: u64) {
        if process.uses_gpu && self.announce(process) {
            let detail = "its environment has GPUFL_OPT_OUT, or its pod has opted out".into();
            let (since, state) = (now, Tracing::OptedOut.name());
            self.send(
                process,
                Item::Untraced {
                    since,
                    state,
                    detail,
                },
            );
        }
        self.release(process);
        (process.followed, process.ignored) = (None, true);
    }

    fn find_interpreter(&mut self, process: &mut Process) {
        let Some(followed) = process
            .followed
            .as_mut()
            .filter(|followed| !followed.python_searched)
        else {
            return;
        };
        match python::detect(&process.space, u64::MAX) {
            Ok(None) => return,
            Ok(Some(interpreter)) => {
                let interpreter = followed.interpreter.insert(Arc::new(interpreter));
                if process.announced {
                    self.items
                        .push((process.key, Item::Python(interpreter.clone())));
                }
                // Stacks that were taught before now were taught without their Python frames.
                if followed.known.keys.bytes() > 0 {
                    self.shim_writer
                        .send(followed.probes.shims(), &Message::Forget);
                    followed.known.keys.teach_again();
                }
            }
            // A program that never uses the GPU is not worth a warning.
            Err(_) if !process.uses_gpu => return,
            Err(reason) => {
                if self.warned.len() < 64 && self.warned.insert(reason.to_string()) {
                    tracing::warn!("process {} has native frames only: {reason}", process.pid);
                }
            }
        }
        followed.python_searched = true;
    }

    /// Writes eBPF's entry for the process, or tells its channel the generation.
    fn publish(&mut self, process: &Process) {
        if let Some(followed) = process
            .followed
            .as_ref()
            .filter(|_| process.ended.is_none())
        {
            let python = followed
                .interpreter
                .as_ref()
                .map(|interpreter| interpreter.layout)
                .unwrap_or_default();
            let entry = maps::Process {
                generation: followed.known.generation,
                sampled: followed.sampled.into(),
                symbol_weight: followed.throttle.weight,
                python,
            };
            match (&mut self.tables, &process.channel) {
                (Some(tables), _) => tables.set_process(process.pid, entry),
                (_, Some(ring)) => ring.generation.store(entry.generation, Relaxed),
                (None, None) => {}
            }
        }
    }

    /// Sends `join` the changes in the process's coverage.
    pub fn report_probes(&mut self, process: &mut Process, now: u64) {
        let is_new =
            process.ended.is_some() || now < process.start.max(process.since) + START_GRACE;
        let is_blocked = (process.followed.as_ref()).is_some_and(|it| it.probes.is_blocked());
        if is_new && !process.announced && (process.forked || !is_blocked) {
            return;
        }
        let since = process.driver_since.map(|since| since.max(self.started));
        let reports = process
            .followed
            .as_mut()
            .map(|followed| followed.probes.take_reports(since))
            .unwrap_or_default();
        if !reports.is_empty() && self.announce(process) {
            self.items
                .extend(reports.into_iter().map(|item| (process.key, item)));
        }
        self.report_miss(process, now);
    }

    /// Counts the process if launches of its went unseen.
    pub fn report_miss(&mut self, process: &mut Process, now: u64) {
        let could_launch = process.announced && process.driver_since.is_some();
        let followed = process.followed.as_mut().filter(|_| could_launch);
        if let Some(loss) = followed.and_then(|it| it.probes.take_loss(now)) {
            self.send(process, loss);
        }
    }

    pub fn set_shim_state(&mut self, process: &mut Process, state: State, now: u64) {
        if process
            .followed
            .as_mut()
            .is_some_and(|followed| followed.probes.set_shim_state(state, now))
        {
            self.reconcile_probes(process, now);
        }
    }

    fn reconcile_probes(&mut self, process: &mut Process, now: u64) {
        if let Some((probes, view)) = process.probes() {
            self.attacher.reconcile(probes, &view, &self.settings, now);
        }
        self.report_probes(process, now);
    }

    /// Renews budgets, and attaches and detaches what the passing of time calls for.
    pub fn reconcile(&mut self, mut live: Vec<&mut Process>, now: u64) {
        live.retain(|process| process.followed.is_some());
        let followed = live.iter().filter_map(|process| process.followed.as_ref());
        self.attacher
            .reconcile_shared(followed.map(|it| &it.probes), now);
        for process in live {
            (self.shim_writer).send(process.shims(), &Message::Budget(self.settings.budget));
            if let Some(followed) = &mut process.followed
                && (followed.throttle).review(self.settings.budget, process.pid, now)
            {
                self.publish(process);
            }
            self.reconcile_probes(process, now);
        }
    }

    /// Counts a blob against the generation's memory, since `join` will keep it.
    pub fn charge(&mut self, process: &mut Process, blob_bytes: usize) {
        if let Some(followed) = &mut process.followed {
            followed.blob_bytes += blob_bytes + BLOB_OVERHEAD;
        }
        self.new_generation_if_full(process);
    }

    fn new_generation_if_full(&mut self, process: &mut Process) {
        let bytes = |followed: &Followed| followed.blob_bytes + followed.known.bytes();
        if process.followed.as_deref().map_or(0, bytes) > GENERATION_BYTES {
            self.new_generation(process);
        }
    }

    /// Begins a new generation, which makes eBPF forget the process's stacks and blobs.
    pub fn new_generation(&mut self, process: &mut Process) {
        let Some(followed) = &mut process.followed else {
            return;
        };
        let mut old = std::mem::replace(&mut followed.known, self.next_generation());
        followed.known.valid_since = clock::now();
        self.tables.iter_mut().for_each(|it| old.withdraw(it));
        if old.keys.bytes() > 0 {
            self.shim_writer
                .send(followed.probes.shims(), &Message::Forget);
        }
        // An unused generation must not push out one that events still name.
        if old.bytes() > 0 || followed.previous.is_none() {
            followed.previous = Some(old);
        }
        followed.blob_bytes = 0;
        self.needs_sweep = true;
        self.publish(process);
    }

    /// Removes the process's map entries, and detaches its probes.
    pub fn release(&mut self, process: &mut Process) {
        if let Some(followed) = &mut process.followed {
            if let Some(tables) = &mut self.tables {
                tables.remove_process(process.pid);
                followed.known.withdraw(tables);
            }
            followed.probes.detach();
            self.needs_sweep = true;
        }
    }

    pub fn retire(&mut self, mut process: Process) {
        self.report_miss(&mut process, u64::MAX);
        self.needs_sweep |= process.followed.is_some();
        if let (true, Some(time)) = (process.announced, process.ended) {
            self.send(&process, Item::Ended { time });
        }
    }

    /// Clears out eBPF's maps, and returns how many entries they hold.
    pub fn sweep<'a>(&mut self, live: impl Iterator<Item = &'a mut Process>, now: u64) -> usize {
        let followed = live
            .filter_map(|process| Some((process.pid, process.followed.as_ref()?.known.generation)));
        let (pids, generations): (HashSet<_>, HashSet<_>) = followed.unzip();
        if let Some(locks) = &mut self.locks {
            locks.renew(|pid| pids.contains(&pid), now);
        }
        let Some(tables) = &mut self.tables else {
            return 0;
        };
        let sweeps = std::mem::take(&mut self.needs_sweep);
        if sweeps {
            tables.sweep(
                |pid| pids.contains(&pid),
                |generation| generations.contains(&generation),
            );
        }
        tables.entries(sweeps)
    }
}
