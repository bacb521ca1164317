//! All that is remembered about one process.

use std::collections::BTreeMap;

use foldhash::HashMap;
use gpufl_abi::control::Tracing;

use super::Shared;
use super::allocations::Allocations;
use super::backward::Backward;
use super::calls::HeldLaunch;
use super::coverage::Coverage;
use super::graphs::Graphs;
use super::inside::Inside;
use super::launches::Launches;
use super::orphans::Orphans;
use super::python::Blobs;
use super::thinning::Thinned;
use crate::clock::SECOND;
use crate::losses;
use crate::metrics::ProcessTotals;
use crate::step::{Identity, Item, ProcessKey};

/// How long a record waits for its launch, whose thread may have been preempted before the probe.
const ORPHAN_PATIENCE: u64 = 3 * SECOND;

pub struct Process {
    pub key: ProcessKey,
    pub row: gpufl_store::Process,
    pub blobs: Blobs,
    pub coverage: Coverage,
    pub launches: Launches,
    pub orphans: Orphans,
    pub graphs: Graphs,
    pub thinned: Thinned,
    pub inside: Inside,
    pub backward: Backward,
    pub held: BTreeMap<u32, HeldLaunch>,
    pub allocations: Allocations,
    /// See [`Item::Thread`].
    pub outer_threads: HashMap<u32, u32>,
    /// What to add to a time from the shim to get one by our clock.
    pub clock_offset: Option<i64>,
    pub gpu_ns: u64,
    pub launch_count: u64,
    /// Since the last flush.
    losses: BTreeMap<&'static str, u64>,
}

impl Process {
    pub fn new(
        key: ProcessKey,
        Identity {
            id,
            pid,
            name,
            start,
            labels,
        }: Identity,
        shared: &Shared,
    ) -> Self {
        Self {
            key,
            row: gpufl_store::Process {
                id,
                pid,
                name,
                start: shared.epoch.timestamp(start),
                labels,
            },
            blobs: Blobs::default(),
            coverage: Coverage::default(),
            launches: Launches::default(),
            orphans: Orphans::default(),
            graphs: Graphs::default(),
            thinned: Thinned::default(),
            inside: Inside::default(),
            backward: Backward::default(),
            held: BTreeMap::new(),
            allocations: Allocations::default(),
            outer_threads: HashMap::default(),
            clock_offset: None,
            gpu_ns: 0,
            launch_count: 0,
            losses: BTreeMap::new(),
        }
    }

    pub fn take(&mut self, item: Item, shared: &mut Shared) {
        match item {
            Item::Event {
                event,
                native,
                kernel_name,
            } => self.event(&event, native.as_deref(), kernel_name, shared),
            Item::Batch { time, bytes } => self.batch(time, &bytes, shared),
            Item::Blob(blob, bytes) => self.blobs.add(&blob, bytes),
            Item::Python(interpreter) => self.blobs.interpreter = Some(interpreter),
            Item::Thread { inner, outer } => drop(self.outer_threads.insert(inner, outer)),
            Item::Unattached { since, until } => self.coverage.gap = Some(since..until),
            Item::Untraced {
                since,
                state,
                detail,
            } => self.coverage.presume(since, state, detail),
            Item::Lost { reason, count } => self.lose(reason, count),
            Item::Started(_) | Item::Ended { .. } => {}
        }
    }

    #[inline]
    pub fn lose(&mut self, reason: &'static str, count: u64) {
        if count > 0 {
            let total = self.losses.entry(reason).or_default();
            *total = total.saturating_add(count);
        }
    }

    pub fn waiting_bytes(&self) -> usize {
        self.launches.bytes()
            + self.orphans.bytes()
            + self.graphs.bytes()
            + self.inside.bytes()
            + self.allocations.bytes()
    }

    /// Frees some of whatever takes most memory.
    pub fn shed(&mut self, shared: &mut Shared) {
        let quarter = self.waiting_bytes().div_ceil(4);
        if self.launches.bytes() >= quarter {
            let unanswered = self.launches.shed();
            self.lose(losses::PENDING_LIMIT, unanswered);
        } else if self.orphans.bytes() >= quarter {
            self.give_up_on_orphans(u64::MAX, self.orphans.bytes() / 8 * 7, shared);
        } else if self.graphs.bytes() >= quarter {
            self.graphs.shed();
        } else if self.inside.bytes() >= quarter {
            self.shed_inside(shared);
        } else {
            self.allocations.forget();
        }
    }

    /// Stores those that arrived before `time`, until only `keep` bytes of them are left.
    fn give_up_on_orphans(&mut self, time: u64, keep: usize, shared: &mut Shared) {
        while self.orphans.bytes() > keep
            && let Some(operation) = self.orphans.pop_before(time)
        {
            self.store_orphan(&operation, shared);
        }
    }

    pub fn flush(&mut self, partial: bool, shared: &mut Shared) {
        let now = shared.now;
        if !partial {
            self.give_up_on_orphans(now.saturating_sub(ORPHAN_PATIENCE), 0, shared);
            self.store_held(now.saturating_sub(SECOND), shared);
            self.store_windows(now, shared);
            self.settle_inside(now, shared);
        }
        self.graphs.forget_destroyed(now);
        self.coverage.store_so_far(&self.row, shared);
        self.store_losses(shared);
    }

    fn store_losses(&mut self, shared: &mut Shared) {
        for (reason, count) in std::mem::take(&mut self.losses) {
            shared.store_loss(Some(&self.row), reason, count);
        }
    }

    /// The process has exited at `time`, or else the recording is over.
    pub fn finish(mut self, time: Option<u64>, shared: &mut Shared) {
        self.give_up_on_orphans(u64::MAX, 0, shared);
        self.store_held(u64::MAX, shared);
        self.store_windows(u64::MAX, shared);
        self.settle_inside(u64::MAX, shared);
        // A copy of nothing has no record, so after a full flush a copy without one is no loss.
        let flushed = self.coverage.state() == Some(Tracing::Exited.name());
        for launch in std::mem::take(&mut self.launches).into_unanswered() {
            self.give_up_on(launch, !flushed, shared);
        }
        self.coverage
            .store_until(time.unwrap_or(shared.now), &self.row, shared);
        self.store_losses(shared);
    }

    pub fn totals(&self) -> ProcessTotals {
        ProcessTotals {
            process: self.row.clone(),
            state: self.coverage.state(),
            gpu_ns: self.gpu_ns,
            launches: self.launch_count,
            estimated_ns: self.thinned.estimated_ns,
            governed: self.thinned.governed,
        }
    }
}
