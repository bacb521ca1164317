//! Estimates what exact tracing costs this process.
//!
//! Time that a launch loses on the host delays the job only if the GPU's queue runs empty before the
//! host next waits for it. So the host's costs count for the share of launches of which that is true.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use super::plan::Cost;
use super::{gate, period};
use crate::clock;

// docs/performance.md sets these beside what was measured.
/// What CUPTI's two callbacks add to a call.
const CALLBACK_SECONDS: f64 = 0.25e-6;
/// What CUPTI adds to a launch once it has made records, even while it is off.
const STARTED_SECONDS: f64 = 4e-6;
/// In a tight loop its code stays in the caches, and adds no more than this share.
const STARTED_SHARE: f64 = 0.15;
/// What making a record adds to a launch.
const RECORD_SECONDS: f64 = 2.5e-6;
/// What a probe costs the job, over the time that it takes. The rest is lost to cold caches.
const PROBE_FACTOR: f64 = 1.7;
/// What taking its times adds to a kernel on the GPU, and to a copy or a memset.
const KERNEL_NS: u64 = 330;
const TRANSFER_NS: u64 = 1800;
/// What each switch of CUPTI adds to the next replay of a graph.
const GRAPH_SWITCH_SECONDS: f64 = 0.3e-3;

/// Work that begins within this time of its launch found the GPU's queue empty.
const AT_ONCE_MICROSECONDS: i32 = 100;
/// The driver makes the host wait when it is about this many launches ahead.
const QUEUE_DEPTH: usize = 1024;
/// A probe that seems to take longer was preempted.
const LONGEST_PROBE_NS: u64 = 50_000;
/// How much of a figure one reading replaces.
const SMOOTHING: f64 = 0.3;

/// Each recent launch: the rest of its id, how many waits came before it, and in the low half the
/// microsecond at which it returned.
static RETURNS: [AtomicU64; 1 << 13] = [const { AtomicU64::new(0) }; 1 << 13];
const SLOT_MASK: u32 = RETURNS.len() as u32 - 1;
static WAITS: AtomicU32 = AtomicU32::new(0);
/// The waits since the last reading that gave the GPU no work.
static BARE_WAITS: AtomicU64 = AtomicU64::new(0);
/// What PC sampling takes of the job's time, in millionths.
static SAMPLING_PPM: AtomicU32 = AtomicU32::new(0);
/// Nanoseconds for each probe.
static PROBE_NS: Sums = Sums::new();
/// Replays of graphs, among launches.
static REPLAYS: Sums = Sums::new();
/// What timing adds to each other launch.
static PLAIN_NS: Sums = Sums::new();
/// What it adds to each replay that is traced by node.
static NODES_NS: Sums = Sums::new();
/// Those that delay the job, among the launches whose time is known.
static FELT: Sums = Sums::new();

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
        let tag = correlation & !SLOT_MASK | WAITS.load(Relaxed) & SLOT_MASK;
        slot(correlation).store(u64::from(tag) << 32 | u64::from(microsecond), Relaxed);
    }
}

/// Notes that the host waits for the GPU.
#[inline(always)]
pub fn note_wait(has_record: bool) {
    WAITS.fetch_add(1, Relaxed);
    BARE_WAITS.fetch_add((!has_record).into(), Relaxed);
}

/// Notes what share of the job's time the windows of PC sampling take.
pub fn note_sampling(share: f64) {
    SAMPLING_PPM.store((share * 1e6) as u32, Relaxed);
}

/// Notes that a probe, which was fired at `fired_ns`, is over.
#[inline(always)]
pub fn note_probe(fired_ns: u64) {
    if gate::is_engaged() {
        let took_ns = clock::monotonic().saturating_sub(fired_ns);
        PROBE_NS.add(took_ns.min(LONGEST_PROBE_NS), 1);
    }
}

/// What a buffer's records were of.
#[derive(Default)]
pub struct Counts {
    pub plain_launches: u64,
    pub whole_replays: u64,
    pub replays_by_node: u64,
    plain_ns: u64,
    nodes_ns: u64,
    /// Records come in any order.
    timed: Vec<Timed>,
}

/// A launch whose time in the queue is known.
struct Timed {
    correlation: u32,
    /// The number of the host's last wait before it.
    wait: u32,
    began_at_once: bool,
}

impl Counts {
    pub fn add_timing(&mut self, is_node: bool, is_transfer: bool) {
        let sum = match is_node {
            true => &mut self.nodes_ns,
            false => &mut self.plain_ns,
        };
        *sum += if is_transfer { TRANSFER_NS } else { KERNEL_NS };
    }

    /// Takes the start of a launch's first operation, which tells how long that was queued.
    pub fn add_start(&mut self, correlation: u32, start_ns: u64) {
        let returned = slot(correlation).load(Relaxed);
        let tag = (returned >> 32) as u32;
        if tag ^ correlation <= SLOT_MASK && returned != 0 && start_ns != 0 {
            slot(correlation).store(0, Relaxed);
            let delay = ((start_ns / 1000) as u32).wrapping_sub(returned as u32) as i32;
            self.timed.push(Timed {
                correlation,
                wait: tag & SLOT_MASK,
                began_at_once: delay < AT_ONCE_MICROSECONDS,
            });
        }
    }
}

/// How many of these launches the queue ran empty after, before the host's next wait.
fn count_felt(launches: &mut [Timed]) -> u64 {
    launches.sort_unstable_by_key(|launch| launch.correlation);
    (launches.chunk_by(|a, b| a.wait == b.wait))
        .flat_map(|run| run.split_inclusive(|launch| launch.began_at_once))
        .filter(|queued| queued.last().is_some_and(|launch| launch.began_at_once))
        .map(|queued| queued.len().min(QUEUE_DEPTH) as u64)
        .sum()
}

pub fn note_buffer(counts: &mut Counts) {
    let replays = counts.whole_replays + counts.replays_by_node;
    REPLAYS.add(replays, replays + counts.plain_launches);
    PLAIN_NS.add(counts.plain_ns, replays + counts.plain_launches);
    NODES_NS.add(counts.nodes_ns, counts.replays_by_node);
    FELT.add(count_felt(&mut counts.timed), counts.timed.len() as u64);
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
            // Windows bring few readings, which the many from before must not drown.
            let kept = (1.0 - SMOOTHING) * (count / SMOOTHING / self.count).min(1.0);
            self.total = self.total * kept + total;
            self.count = self.count * kept + count;
        }
        (self.count > 0.0).then(|| self.total / self.count)
    }
}

#[derive(Default)]
pub struct Meter {
    calls_before: u64,
    calls_per_second: Mean,
    launches_per_second: Mean,
    probe_ns: Mean,
    replays: Mean,
    plain_ns: Mean,
    nodes_ns: Mean,
    felt: Mean,
    switch_ns: Mean,
    /// The last that was found. One that is out of date does no harm.
    period: Option<u64>,
}

impl Meter {
    /// Begins a reading anew.
    pub fn restart(&mut self) {
        self.calls_before = gate::calls();
        BARE_WAITS.store(0, Relaxed);
        for sums in [&PROBE_NS, &REPLAYS, &PLAIN_NS, &NODES_NS, &FELT] {
            sums.take();
        }
    }

    /// Notes how long CUPTI took to go on or off, not counting the wait for a window's graphs.
    pub fn note_switch(&mut self, took_ns: u64) {
        self.switch_ns.update((took_ns as f64, 1.0));
    }

    pub fn read(&mut self, elapsed_ns: u64) -> Cost {
        let calls = gate::calls();
        let new = calls - std::mem::replace(&mut self.calls_before, calls);
        let reading = (new as f64, elapsed_ns as f64 / 1e9);
        let calls_per_second = self.calls_per_second.update(reading).unwrap_or(0.0);
        let launches = new.saturating_sub(BARE_WAITS.swap(0, Relaxed)) as f64;
        let launches = (self.launches_per_second.update((launches, reading.1))).unwrap_or(0.0);
        let felt_share = self.felt.update(FELT.take()).unwrap_or(0.0);
        let felt = calls_per_second * felt_share;
        let replays = self.replays.update(REPLAYS.take()).unwrap_or(0.0);
        let plain_ns = self.plain_ns.update(PLAIN_NS.take()).unwrap_or(0.0);
        let nodes_ns = self.nodes_ns.update(NODES_NS.take()).unwrap_or(0.0);
        let probe_ns = self.probe_ns.update(PROBE_NS.take()).unwrap_or(0.0);
        let switch_ns = self.switch_ns.update((0.0, 0.0)).unwrap_or(0.0);
        if new != 0 {
            self.period = period::before(calls).or(self.period);
        }
        let started = (felt * STARTED_SECONDS).min(felt_share * STARTED_SHARE);
        Cost {
            presence: felt * CALLBACK_SECONDS + started,
            sampling: f64::from(SAMPLING_PPM.load(Relaxed)) / 1e6,
            records: felt * RECORD_SECONDS + launches * plain_ns / 1e9,
            nodes: launches * replays * nodes_ns / 1e9,
            stacks: felt * PROBE_FACTOR * probe_ns / 1e9,
            calls_per_second,
            switch_seconds: 2.0 * (switch_ns / 1e9 + replays * GRAPH_SWITCH_SECONDS),
            period: self.period,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each `!` began at once, each `.` was queued, and each `|` is a wait.
    fn felt(launches: &str) -> u64 {
        let mut timed = Vec::new();
        for (wait, run) in (0..).zip(launches.split('|')) {
            for launch in run.chars() {
                timed.push(Timed {
                    correlation: timed.len() as u32,
                    wait,
                    began_at_once: launch == '!',
                });
            }
        }
        timed.reverse();
        count_felt(&mut timed)
    }

    #[test]
    fn a_launch_is_felt_if_the_queue_runs_empty_before_the_next_wait() {
        assert_eq!(felt("!....|!...."), 2);
        assert_eq!(felt("!...!..!....|!"), 9);
        assert_eq!(felt(&(".".repeat(5000) + "!")), QUEUE_DEPTH as u64);
    }

    #[test]
    fn a_wait_is_not_priced_as_a_replay() {
        let mut meter = Meter::default();
        meter.restart();
        for _ in 0..1000 {
            gate::enter(0, 1, false);
            gate::enter(0, 0, false);
            note_wait(false);
        }
        note_buffer(&mut Counts {
            replays_by_node: 1000,
            nodes_ns: 1000 * 20_000,
            ..Counts::default()
        });
        assert_eq!(meter.read(clock::SECOND).nodes, 0.02);
    }

    #[test]
    fn a_few_readings_soon_replace_many_older_ones() {
        let mut mean = Mean::default();
        mean.update((1e6, 1e6));
        let last = (0..8).map(|_| mean.update((0.0, 10.0))).last().flatten();
        assert!(last.unwrap() < 0.1);
    }
}
