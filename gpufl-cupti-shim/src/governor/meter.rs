//! Estimates what exact tracing costs this process.
//!
//! Time that a launch loses on the host delays the job only if the GPU is waiting for that launch.
//! So the host's costs count for the share of launches whose work began at once.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::gate;
use super::plan::Cost;
use crate::clock;

// docs/performance.md sets these beside what was measured.
/// What CUPTI's two callbacks add to a call.
const CALLBACK_SECONDS: f64 = 0.25e-6;
/// What making a record adds to a launch.
const RECORD_SECONDS: f64 = 4e-6;
/// What taking its times adds to each operation on the GPU.
const TIMING_SECONDS: f64 = 0.32e-6;
/// What each switch of CUPTI adds to the next replay of a graph.
const GRAPH_SWITCH_SECONDS: f64 = 0.3e-3;

/// Work that begins within this time of its launch found the GPU's queue empty.
const AT_ONCE_MICROSECONDS: i32 = 100;
/// A probe that seems to take longer was preempted.
const LONGEST_PROBE_NS: u64 = 50_000;
/// How much of a figure one reading replaces.
const SMOOTHING: f64 = 0.3;

/// The id of each recent launch, and the microsecond at which it returned.
static RETURNS: [AtomicU64; 1 << 13] = [const { AtomicU64::new(0) }; 1 << 13];
/// Nanoseconds for each probe.
static PROBE_NS: Sums = Sums::new();
/// Replays of graphs, among launches.
static REPLAYS: Sums = Sums::new();
/// Nodes for each replay. Only those that were traced by node tell.
static NODES: Sums = Sums::new();
/// Those that began at once, among the launches whose time is known.
static AT_ONCE: Sums = Sums::new();

/// The two sums of a mean.
struct Sums(AtomicU64, AtomicU64);

impl Sums {
    const fn new() -> Self {
        Self(AtomicU64::new(0), AtomicU64::new(0))
    }

    #[inline(always)]
    fn add(&self, total: u64, count: u64) {
        self.0.fetch_add(total, Relaxed);
        self.1.fetch_add(count, Relaxed);
    }

    fn take(&self) -> (f64, f64) {
        let take = |sum: &AtomicU64| sum.swap(0, Relaxed) as f64;
        (take(&self.0), take(&self.1))
    }
}

fn slot(correlation: u32) -> &'static AtomicU64 {
    &RETURNS[correlation as usize % RETURNS.len()]
}

/// Notes that a call, which is in the profile, returned at `returned_ns`.
#[inline(always)]
pub fn note_return(correlation: u32, returned_ns: u64) {
    if gate::is_engaged() {
        let microsecond = (clock::from_monotonic(returned_ns) / 1000) as u32;
        slot(correlation).store(
            u64::from(correlation) << 32 | u64::from(microsecond),
            Relaxed,
        );
    }
}

/// Notes that a probe, which was fired at `fired_ns`, is over.
#[inline(always)]
pub fn note_probe(fired_ns: u64) {
    if gate::is_engaged() {
        let took_ns = clock::monotonic().saturating_sub(fired_ns);
        PROBE_NS.add(took_ns.min(LONGEST_PROBE_NS), 1);
    }
}

/// Notes an operation on the GPU. The first of each launch tells how long that was queued.
pub fn note_operation(correlation: u32, start_ns: u64) {
    let returned = slot(correlation).load(Relaxed);
    if (returned >> 32) as u32 == correlation && returned != 0 && start_ns != 0 {
        slot(correlation).store(0, Relaxed);
        let delay = ((start_ns / 1000) as u32).wrapping_sub(returned as u32) as i32;
        AT_ONCE.add((delay < AT_ONCE_MICROSECONDS).into(), 1);
    }
}

/// What a buffer's records were of.
#[derive(Default)]
pub struct Counts {
    pub plain_launches: u64,
    pub whole_replays: u64,
    pub replays_by_node: u64,
    pub nodes: u64,
}

pub fn note_buffer(counts: &Counts) {
    let replays = counts.whole_replays + counts.replays_by_node;
    REPLAYS.add(replays, replays + counts.plain_launches);
    NODES.add(counts.nodes, counts.replays_by_node);
}

/// A mean that forgets, and that keeps its value while there is no news.
#[derive(Default)]
struct Mean {
    total: f64,
    count: f64,
}

impl Mean {
    fn update(&mut self, (total, count): (f64, f64)) -> Option<f64> {
        if count > 0.0 {
            self.total = self.total * (1.0 - SMOOTHING) + total;
            self.count = self.count * (1.0 - SMOOTHING) + count;
        }
        (self.count > 0.0).then(|| self.total / self.count)
    }
}

#[derive(Default)]
pub struct Meter {
    calls_before: u64,
    calls_per_second: Mean,
    probe_ns: Mean,
    replays: Mean,
    nodes: Mean,
    at_once: Mean,
    switch_ns: Mean,
}

impl Meter {
    /// Begins a period anew.
    pub fn restart(&mut self) {
        self.calls_before = gate::calls();
    }

    /// Notes how long CUPTI took to go on or off, not counting the wait for a window's graphs.
    pub fn note_switch(&mut self, took_ns: u64) {
        self.switch_ns.update((took_ns as f64, 1.0));
    }

    pub fn read(&mut self, elapsed_ns: u64) -> Cost {
        let calls = gate::calls();
        let new = calls - std::mem::replace(&mut self.calls_before, calls);
        let period = (new as f64, elapsed_ns as f64 / 1e9);
        let calls_per_second = self.calls_per_second.update(period).unwrap_or(0.0);
        let felt = calls_per_second * self.at_once.update(AT_ONCE.take()).unwrap_or(0.0);
        let replays = self.replays.update(REPLAYS.take()).unwrap_or(0.0);
        let nodes = self.nodes.update(NODES.take()).unwrap_or(0.0);
        let switch_ns = self.switch_ns.update((0.0, 0.0)).unwrap_or(0.0);
        let timing = calls_per_second * TIMING_SECONDS;
        Cost {
            callbacks: felt * CALLBACK_SECONDS,
            records: felt * RECORD_SECONDS + timing * (1.0 - replays),
            nodes: timing * replays * nodes,
            stacks: felt * self.probe_ns.update(PROBE_NS.take()).unwrap_or(0.0) / 1e9,
            calls_per_second,
            switch_seconds: 2.0 * (switch_ns / 1e9 + replays * GRAPH_SWITCH_SECONDS),
        }
    }
}
