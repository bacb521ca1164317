//! Follows processes as they come and go: attaches probes, unwinds new stacks, and teaches them to
//! eBPF.

mod attach;
mod follow;
mod followed;
mod kernel_names;
mod keys;
mod known;
mod locks;
mod obstacle;
mod pages;
mod process;
mod process_table;
mod throttle;
mod unwind;

use std::sync::{Arc, Mutex};

use gpufl_abi::batch::{Reader, State, Tag};
use gpufl_abi::ring::{Blob, Content, Event, Header, Loss, Source};

pub use self::attach::Attacher;
use self::follow::Follower;
use self::pages::Pages;
use self::process::Process;
use self::process_table::ProcessTable;
use crate::capture::{Change, Record, Round};
use crate::clock::{MILLISECOND, SECOND};
use crate::inspect::Feedback;
use crate::losses;
use crate::mutex::lock;
use crate::probes::{LossCounters, Tables};
use crate::settings::Settings;
use crate::shim::{ControlAddress, ShimWriter};
use crate::step::{Item, Memory, Step};

/// How long a process is kept after it ends, for records that a ring still holds.
const GRACE_PERIOD: u64 = SECOND;
const MAINTENANCE_INTERVAL: u64 = 250 * MILLISECOND;
const SWEEP_INTERVAL: u64 = 2 * SECOND;

/// What the tracker publishes for other threads.
#[derive(Clone, Debug, Default)]
pub struct TrackerStatus {
    pub shims: Vec<ControlAddress>,
    pub map_entries: usize,
}

pub struct Tracker {
    processes: ProcessTable,
    follower: Follower,
    pages: Pages,
    /// There are none without eBPF.
    losses: Option<LossCounters>,
    status: Arc<Mutex<TrackerStatus>>,
    next_maintenance: u64,
    next_sweep: u64,
}

impl Tracker {
    /// Finds the processes that are running already.
    pub fn new(
        settings: Settings,
        attacher: Attacher,
        maps: Option<(Tables, LossCounters)>,
        shim_writer: ShimWriter,
        now: u64,
    ) -> Self {
        let (mut processes, (tables, losses)) = (ProcessTable::new(), maps.unzip());
        if tables.is_some() {
            processes.scan(&settings);
        }
        let mut follower = Follower::new(settings, attacher, tables, shim_writer, now);
        processes.review(&mut follower, now);
        Self {
            processes,
            follower,
            pages: Pages::default(),
            losses,
            status: Arc::default(),
            next_maintenance: 0,
            next_sweep: 0,
        }
    }

    pub fn status(&self) -> Arc<Mutex<TrackerStatus>> {
        self.status.clone()
    }

    pub fn track(&mut self, round: &mut Round) -> Step {
        let drained = &mut round.drained;
        let mut step = Step {
            now: round.now,
            watermark: round.watermark,
            ..Step::default()
        };
        for record in drained.sideband.drain(..) {
            if let Change::Lost { count } = record.change {
                step.losses.push((losses::PROCESS_EVENTS_LOST, count));
            }
            self.processes.apply(record, &mut self.follower);
        }
        self.processes.review(&mut self.follower, round.now);
        for record in drained.calls.iter().chain(drained.activity.iter()) {
            match record {
                Record::Event(event) => self.event(event, round.now),
                Record::Blob(blob, bytes) => match Content::from_raw(blob.header.content) {
                    Some(Content::StackPage) => self.pages.add(&blob, bytes),
                    Some(Content::ReturnAddress) => _ = self.pages.restore(&blob, bytes),
                    Some(Content::Operands) => self.operands(blob.header, bytes, round.now),
                    Some(Content::Invocation) => {
                        let Header { pid, time_ns, .. } = blob.header;
                        if let Some(process) = self.processes.find(pid, time_ns) {
                            self.follower.invocation(process, &blob, bytes);
                        }
                    }
                    _ => self.blob(blob, bytes, round.now),
                },
            }
        }
        self.report_losses(&drained.losses, &mut step);
        if drained.refused != 0 {
            (step.losses).push((losses::PROCESS_NOT_FOLLOWED, drained.refused));
        }
        if round.now >= self.next_maintenance {
            self.next_maintenance = round.now + MAINTENANCE_INTERVAL;
            self.collect_losses(&mut step);
            self.maintain(round.now, round.watermark);
        }
        step.items = std::mem::take(&mut self.follower.items);
        self.add_memories(&mut step);
        step
    }

    /// Ends what has ended, and detaches from the rest.
    pub fn finish(mut self, now: u64) -> Step {
        let mut step = Step {
            now,
            watermark: now,
            ..Step::default()
        };
        self.collect_losses(&mut step);
        self.processes.retire(&mut self.follower, u64::MAX);
        for process in self.processes.live_mut() {
            self.follower.report_miss(process, u64::MAX);
        }
        step.items = self.follower.items;
        step
    }

    /// The process that a record came from, if it is one of ours.
    fn source_process<'a>(
        processes: &'a mut ProcessTable,
        follower: &mut Follower,
        header: &Header,
        uses_gpu: bool,
        now: u64,
    ) -> Option<&'a mut Process> {
        let (process, is_new) = processes.find_or_adopt(header.pid, header.time_ns)?;
        // A process that was found just now has not been reviewed, even if it is known to use a
        // GPU.
        if uses_gpu && (!process.uses_gpu || is_new) {
            process.uses_gpu = true;
            follower.review(process, now);
        }
        let is_first = !process.announced;
        let is_followed = follower.announce(process);
        if is_first {
            follower.report_probes(process, now);
        }
        is_followed.then_some(process)
    }

    fn event(&mut self, event: Event, now: u64) {
        let pages = self.pages.take(&event);
        let uses_gpu = event.source != Source::Sample as u8;
        if let Some(process) = Self::source_process(
            &mut self.processes,
            &mut self.follower,
            &event.header,
            uses_gpu,
            now,
        ) {
            self.follower.teach(process, &event);
            self.follower.event(process, event, &pages, now);
        }
    }

    /// Operators run on the CPU too, so they are no sign that a process uses a GPU.
    fn operands(&mut self, header: Header, bytes: &[u8], now: u64) {
        let (tid, time) = (header.tid, header.time_ns);
        let process = self.processes.find(header.pid, time);
        if let Some(process) = process.filter(|process| process.uses_gpu)
            && let Ok(operands) = bytemuck::try_pod_read_unaligned(bytes)
        {
            if !process.announced && self.follower.announce(process) {
                self.follower.report_probes(process, now);
            }
            let item = Item::Operands {
                tid,
                time,
                operands,
            };
            self.follower.send(process, item);
        }
    }

    fn blob(&mut self, blob: Blob, bytes: &[u8], now: u64) {
        let is_batch = blob.header.content == Content::Batch as u32;
        let Some(process) = Self::source_process(
            &mut self.processes,
            &mut self.follower,
            &blob.header,
            is_batch,
            now,
        ) else {
            return;
        };
        if is_batch {
            self.follower.known_calls(process, blob.header, bytes, now);
            self.follower.snapshot(process, blob.header, bytes);
            if let Some(state) = last_state(bytes) {
                self.follower.set_shim_state(process, state, now);
                // Publish the shim now, so that a stop flushes it even before the next maintenance.
                let mut status = lock(&self.status);
                for shim in process.shims() {
                    if !status.shims.contains(&shim) {
                        status.shims.push(shim);
                    }
                }
            }
            let (time, bytes) = (blob.header.time_ns, bytes.into());
            self.follower.send(process, Item::Batch { time, bytes });
        } else {
            self.follower.send(process, Item::Blob(blob, bytes.into()));
            // `inspect` replaces modules with their names, and its feedback counts those.
            if blob.header.content != Content::Modules as u32 {
                self.follower.charge(process, bytes.len());
            }
        }
    }

    fn collect_losses(&mut self, step: &mut Step) {
        let lost = (self.losses.as_mut()).map(|it| it.collect(|pid| self.processes.knows(pid)));
        self.report_losses(&lost.unwrap_or_default(), step);
    }

    fn report_losses(&mut self, lost: &[(u32, Loss, u64)], step: &mut Step) {
        for &(pid, reason, count) in lost {
            let reason = reason.name();
            match self.processes.find(pid, step.now).filter(|it| it.announced) {
                Some(process) => self.follower.send(process, Item::Lost { reason, count }),
                None => step.losses.push((reason, count)),
            }
        }
    }

    fn add_memories(&mut self, step: &mut Step) {
        let keys = foldhash::HashSet::from_iter(step.items.iter().map(|(key, _)| *key));
        let memory_of = |process: &Process| {
            let followed = process.followed.as_ref()?;
            Some(Memory {
                pid: process.pid,
                task: process.task,
                is_live: process.ended.is_none(),
                python: followed.interpreter.clone()?,
                generation: followed.known.generation,
            })
        };
        let active = self.processes.all().filter(|it| keys.contains(&it.key));
        (step.memories).extend(active.filter_map(|it| Some((it.key, memory_of(it)?))));
    }

    pub fn take_feedback(&mut self, feedback: Feedback) {
        let is_current = |process: &&mut Process| {
            (process.followed.as_ref()).is_some_and(|it| it.known.generation == feedback.generation)
        };
        match self.processes.live(feedback.pid).filter(is_current) {
            Some(process) if feedback.is_outdated => self.follower.new_generation(process),
            Some(process) => self.follower.charge(process, feedback.bytes),
            None => {}
        }
    }

    fn maintain(&mut self, now: u64, watermark: u64) {
        let settled = watermark.saturating_sub(GRACE_PERIOD);
        self.processes.retire(&mut self.follower, settled);
        self.pages.forget_before(settled);
        self.processes.retry();
        self.processes.publish_mappers(&self.follower);
        self.follower
            .reconcile(self.processes.live_mut().collect(), now);
        let mut status = lock(&self.status).clone();
        status.shims = self
            .processes
            .live_mut()
            .flat_map(|process| process.shims())
            .collect();
        if now >= self.next_sweep {
            self.next_sweep = now + SWEEP_INTERVAL;
            self.processes.audit(&mut self.follower, now);
            status.map_entries = self.follower.sweep(self.processes.live_mut(), now);
        }
        *lock(&self.status) = status;
    }
}

fn last_state(batch: &[u8]) -> Option<State> {
    let record = Reader::new(batch)
        .ok()?
        .flatten()
        .filter(|record| record.tag == Some(Tag::State))
        .last()?;
    record.body().ok()
}
