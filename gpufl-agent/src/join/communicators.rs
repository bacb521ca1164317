//! How far a process has come in each of NCCL's communicators, and where it stands once it stops.

use std::collections::BTreeMap;

use foldhash::HashMap;
use gpufl_abi::nccl::{Communicator, MAX_COMMUNICATORS, Operation};
use gpufl_store::communicator_state::{CLOSED, ENDED, OPEN, SILENT};
use gpufl_store::{Process, Stack};

use super::launches::Site;
use super::shared::Shared;
use crate::clock::SECOND;
use crate::metrics::Progress;

const INTERVAL: u64 = 5 * SECOND;
/// A shim speaks each second, but ending a session can keep it busy for several.
const SILENCE: u64 = 10 * SECOND;
/// A CPU sample of this age still shows where a running thread is.
const FRESH_SAMPLE: u64 = SECOND;
const MAX_SAMPLED_THREADS: usize = 64;

#[derive(Default)]
pub struct Communicators {
    open: BTreeMap<u64, Communicator>,
    /// When each was closed, for about a second. A heartbeat that read it just before then may still come.
    closed: BTreeMap<u64, u64>,
    /// When the shim last spoke of them.
    heard: u64,
    is_silent: bool,
    /// The time up to which all its messages have come.
    watermark: u64,
    /// Whether a graph has run one of NCCL's kernels.
    pub in_graphs: bool,
    next_rows: u64,
    /// The last snapshot. It holds until the process calls NCCL again.
    stack: Option<Stack>,
    /// Each thread's last CPU sample, with its time.
    samples: HashMap<u32, (u64, Stack)>,
}

fn calls(communicator: &Communicator) -> [u64; 3] {
    [
        communicator.collectives,
        communicator.sends,
        communicator.receives,
    ]
}

fn progress(communicator: &Communicator) -> Progress {
    let Communicator { rank, ranks, .. } = *communicator;
    Progress {
        id: communicator.id,
        place: (rank < ranks).then_some((rank, ranks)),
        collectives: communicator.collectives / u64::from(communicator.local_ranks.max(1)),
        quiet_ns: communicator.quiet_ns,
        asleep_ns: communicator.asleep_ns,
        is_silent: false,
    }
}

impl Communicators {
    /// Returns `None` if the process claims too many.
    pub fn add(
        &mut self,
        mut new: Communicator,
        sent: u64,
        process: &Process,
        shared: &mut Shared,
    ) -> Option<()> {
        if new.is_closed == 0 && self.closed.contains_key(&new.id) {
            return Some(());
        }
        let old = self.open.remove(&new.id);
        if old.is_some_and(|old| calls(&old) != calls(&new)) {
            self.stack = None;
        }
        if new.is_closed != 0 {
            // The thread that closes it knows only its counts.
            let old = old.filter(|old| calls(old) == calls(&new)).unwrap_or(new);
            (new.quiet_ns, new.asleep_ns) = (old.quiet_ns, old.asleep_ns);
            self.store(&new, CLOSED, sent, process, shared);
            if self.closed.len() < MAX_COMMUNICATORS {
                self.closed.insert(new.id, sent);
            }
            return Some(());
        }
        (self.heard, self.is_silent) = (sent, false);
        (self.open.len() < MAX_COMMUNICATORS).then(|| _ = self.open.insert(new.id, new))
    }

    pub fn add_sample(&mut self, site: &Site) {
        let has_room = self.samples.len() < MAX_SAMPLED_THREADS;
        if !self.open.is_empty() && (has_room || self.samples.contains_key(&site.tid)) {
            (self.samples).insert(site.tid, (site.time, site.stack.clone()));
        }
    }

    /// The snapshot of a running thread has no native frames, so a CPU sample is better.
    pub fn add_snapshot(&mut self, stack: Stack, running_thread: Option<u32>, time: u64) {
        let sample = running_thread.and_then(|tid| self.samples.get(&tid));
        let sample = sample.filter(|(taken, _)| taken + FRESH_SAMPLE >= time);
        self.stack = Some(sample.map_or(stack, |(_, stack)| stack.clone()));
    }

    /// A silent process is stopped, so it has been quiet and asleep since it last spoke.
    fn current(&self, now: u64) -> impl Iterator<Item = Communicator> {
        let silence = if self.is_silent {
            now.saturating_sub(self.heard)
        } else {
            0
        };
        self.open.values().map(move |it| Communicator {
            quiet_ns: it.quiet_ns.saturating_add(silence),
            asleep_ns: it.asleep_ns.saturating_add(silence),
            ..*it
        })
    }

    pub fn totals(&self) -> Vec<Progress> {
        let is_silent = self.is_silent;
        Vec::from_iter(self.current(self.watermark).map(|it| Progress {
            is_silent,
            ..progress(&it)
        }))
    }

    /// All events up to `now` must have come.
    pub fn flush(&mut self, now: u64, process: &Process, shared: &mut Shared) {
        self.watermark = now;
        self.closed.retain(|_, sent| *sent + SECOND >= now);
        self.samples
            .retain(|_, (taken, _)| *taken + FRESH_SAMPLE >= now);
        // While the ring is full, a process may speak and not be heard.
        self.is_silent |= now >= self.heard.max(shared.ring_full_at) + SILENCE;
        if now >= self.next_rows && !self.open.is_empty() {
            self.next_rows = now + INTERVAL;
            self.finish(None, process, shared);
        }
    }

    /// Stores a row for each. `ended` is when the process ended, if it has.
    pub fn finish(&self, ended: Option<u64>, process: &Process, shared: &mut Shared) {
        let (state, time) = match ended {
            Some(time) => (ENDED, time),
            None if self.is_silent => (SILENT, self.watermark),
            None => (OPEN, self.heard),
        };
        for communicator in self.current(time) {
            self.store(&communicator, state, time, process, shared);
        }
    }

    fn store(
        &self,
        communicator: &Communicator,
        state: &str,
        time: u64,
        process: &Process,
        shared: &mut Shared,
    ) {
        let Progress {
            place, collectives, ..
        } = progress(communicator);
        shared.writer.push(&gpufl_store::Communicator {
            time: shared.clamped_timestamp(time),
            communicator: &format!("{:016x}", communicator.id),
            state,
            rank: place.map(|(rank, _)| rank),
            ranks: place.map(|(_, ranks)| ranks),
            local_ranks: communicator.local_ranks.max(1),
            collectives,
            sends: communicator.sends,
            receives: communicator.receives,
            last_call: Operation::from_raw(communicator.operation).map(Operation::name),
            last_bytes: communicator.bytes,
            quiet_ns: communicator.quiet_ns,
            asleep_ns: communicator.asleep_ns,
            in_graphs: self.in_graphs,
            went_on: Some(communicator.went_on != 0),
            process,
            stack: &self.stack.clone().unwrap_or_else(|| Stack::new([])),
        });
    }
}
