//! Says what time each of a process's windows stands for, as that time passes.
//!
//! A window's weights go out with its calls, and are planned for the time up to halfway to the next window.
//! The process may end before or after that. So rows of `extrapolations` are stored only for time that
//! has passed, and the last window stands for all the rest.

use std::collections::VecDeque;
use std::ops::Range;

use gpufl_abi::batch;
use gpufl_abi::call::MIN_WINDOW_GAP_NS;
use gpufl_store::{AGGREGATE_INTERVAL, Extrapolation, Process, Timestamp};

use super::batch::Batch;
use super::launches::Site;
use super::shared::Shared;
use crate::clock::SECOND;

const INTERVAL: u64 = AGGREGATE_INTERVAL.as_nanos() as u64;
/// How long after its end a window has its records.
const RECORD_DELAY: u64 = 2 * SECOND;
/// A shim that says nothing of its state for this long is stopped or blocked, and has no windows meanwhile.
const LONGEST_SILENCE: u64 = 10 * SECOND;
/// After a silence, the next window stands for at most this much more than was planned.
const LONGEST_REACH: u64 = 600 * SECOND;
/// The first calls of a window that was cut short are too few to stand for all of its time.
const LEAST_PROGRESS: f64 = 0.25;
/// How many windows may be still to come, or waiting for their records.
const MAX_WINDOWS: usize = 64;

/// Weighted sums, for the agent's metrics.
#[derive(Clone, Copy, Default)]
pub struct Estimate {
    pub gpu_ns: f64,
    pub launches: f64,
}

impl Estimate {
    fn plus(self, other: Self, factor: f64) -> Self {
        Self {
            gpu_ns: self.gpu_ns + other.gpu_ns * factor,
            launches: self.launches + other.launches * factor,
        }
    }
}

/// Its times are by the agent's clock.
struct Window {
    /// When the calls that carry its weight are made.
    calls: Range<u64>,
    /// The start of that as it was first stored. It names the window, even after a step of the wall clock.
    start: Timestamp,
    planned: Range<u64>,
    /// When the time that it stands for begins.
    from: u64,
    /// The share of its weight that went out.
    progress: f64,
    estimate: Estimate,
    /// The sum of its rows' factors.
    factor: f64,
}

impl Window {
    /// The share of its weight that has gone out by `time`. This integrates the shim's taper.
    fn progress_at(&self, time: u64) -> f64 {
        let Range { start, end } = self.calls;
        let x = (time.saturating_sub(start) as f64 / (end - start) as f64).min(1.0);
        x.powi(3) * (10.0 - 15.0 * x + 6.0 * x * x)
    }

    /// The time that its weights add up to.
    fn weighted_ns(&self) -> f64 {
        self.progress * (self.planned.end - self.planned.start) as f64
    }

    fn has_records_by(&self, time: u64) -> bool {
        self.calls.end.saturating_add(RECORD_DELAY) <= time
    }

    fn store(&mut self, time: Range<u64>, is_last: bool, process: &Process, shared: &mut Shared) {
        let duration_ns = time.end - time.start;
        let factor = duration_ns as f64 / self.weighted_ns().max(1.0);
        self.factor += factor;
        shared.writer.push(&Extrapolation {
            start: shared.epoch.timestamp(time.start),
            duration_ns,
            window_start: self.start,
            window_duration_ns: self.calls.end - self.calls.start,
            factor,
            is_last,
            process,
        });
    }
}

#[derive(Default)]
pub struct Extrapolator {
    /// The first stands for the present, if it has its records.
    windows: VecDeque<Window>,
    /// When the shim last said that it traces in windows, unless it has said otherwise since.
    heard_at: Option<u64>,
    /// When it spoke again after a silence, unless a window has come since.
    resumed_at: Option<u64>,
    /// Where the latest window ended.
    called_until: u64,
    /// The time up to which rows have been stored.
    stored_until: u64,
    /// What the windows before those stood for.
    settled: Estimate,
    total: Estimate,
}

/// The start of the interval of the aggregates that holds `time`.
fn interval_start(time: u64, shared: &Shared) -> u64 {
    time.saturating_sub(shared.epoch.timestamp(time).0.rem_euclid(INTERVAL as i64) as u64)
}

impl Extrapolator {
    /// Returns `None` if the window is malformed.
    pub fn add_window(
        &mut self,
        window: &batch::Window,
        batch: &Batch,
        process: &Process,
        shared: &mut Shared,
    ) -> Option<()> {
        self.hear(batch.sent, process, shared);
        self.store_past(process, shared);
        let time = |time: u64| time.saturating_add_signed(batch.clock_offset);
        let calls = time(window.start_ns)..time(window.end_ns);
        let planned = time(window.stands_from_ns)..time(window.stands_until_ns);
        let is_next = calls.start >= self.called_until.saturating_add(MIN_WINDOW_GAP_NS);
        if !is_next || calls.is_empty() || planned.is_empty() || self.windows.len() == MAX_WINDOWS {
            return None;
        }
        self.called_until = calls.end;
        let announced = calls
            .start
            .clamp(shared.recorded.start, batch.sent.max(shared.recorded.start));
        let mut window = Window {
            start: shared.epoch.timestamp(calls.start),
            calls,
            from: (self.resumed_at.take()).map_or(planned.start, |it| {
                it.clamp(planned.start.saturating_sub(LONGEST_REACH), planned.start)
            }),
            planned,
            progress: 1.0,
            estimate: Estimate::default(),
            factor: 0.0,
        };
        window.store(announced..announced, false, process, shared);
        self.windows.push_back(window);
        Some(())
    }

    /// Counts a weighted operation.
    pub fn count(&mut self, site: &Site, duration_ns: u64, is_kernel: bool) {
        let window = (self.windows.iter_mut()).find(|it| it.calls.contains(&site.time));
        let sum = window.map_or(&mut self.settled, |window| &mut window.estimate);
        let operation = Estimate {
            gpu_ns: duration_ns as f64,
            launches: u8::from(is_kernel).into(),
        };
        *sum = sum.plus(operation, site.weight.into());
    }

    /// The work of all windows up to the last flush. It never falls.
    pub fn total(&self) -> Estimate {
        self.total
    }

    /// When the shim fell silent, if it has been so for long by `time`.
    fn silent_since(&self, time: u64) -> Option<u64> {
        (self.heard_at).filter(|&last| time.saturating_sub(last) >= LONGEST_SILENCE)
    }

    /// The shim says at `time` that it traces in windows.
    pub fn hear(&mut self, time: u64, process: &Process, shared: &mut Shared) {
        if let Some(since) = self.silent_since(time) {
            self.end_windows(since, process, shared);
            // The next windows were planned as if the job had run on.
            self.stored_until = self.stored_until.max(time);
            self.resumed_at = Some(time);
        }
        self.heard_at = Some(time);
    }

    pub fn flush(&mut self, now: u64, process: &Process, shared: &mut Shared) {
        match self.silent_since(now) {
            Some(since) => self.end_windows(since, process, shared),
            None => self.store_past(process, shared),
        }
    }

    fn store_past(&mut self, process: &Process, shared: &mut Shared) {
        let time = self.heard_at.unwrap_or(0).min(shared.recorded.end);
        while self
            .windows
            .get(1)
            .is_some_and(|it| it.has_records_by(time))
        {
            self.stand_until(self.windows[0].planned.end.min(time), process, shared);
            self.settle_first();
        }
        let mut total = self.settled;
        if let Some(first) = self.windows.front().filter(|it| it.has_records_by(time)) {
            let whole_intervals = interval_start(time, shared).max(first.calls.end);
            self.stand_until(whole_intervals.min(first.planned.end), process, shared);
            let first = &self.windows[0];
            let since_then = time.saturating_sub(self.stored_until) as f64 / first.weighted_ns();
            total = total.plus(first.estimate, first.factor + since_then);
        }
        self.total = Estimate {
            gpu_ns: total.gpu_ns.max(self.total.gpu_ns),
            launches: total.launches.max(self.total.launches),
        };
    }

    /// The process has stopped being traced in windows at `time`.
    pub fn end(&mut self, time: u64, process: &Process, shared: &mut Shared) {
        self.end_windows(self.silent_since(time).unwrap_or(time), process, shared);
        (self.heard_at, self.resumed_at) = (None, None);
    }

    fn end_windows(&mut self, time: u64, process: &Process, shared: &mut Shared) {
        let time = time.min(shared.recorded.end);
        (self.windows.iter_mut()).for_each(|it| it.progress = it.progress_at(time));
        let usable = (self.windows.iter()).take_while(|it| it.progress >= LEAST_PROGRESS);
        self.windows.truncate(usable.count().max(1));
        while let Some(first) = self.windows.front() {
            let until = match self.windows.len() {
                1 if first.progress >= LEAST_PROGRESS => time,
                _ if first.progress >= LEAST_PROGRESS => {
                    (first.planned.start).saturating_add(first.weighted_ns() as u64)
                }
                _ => first.from.saturating_add(first.weighted_ns() as u64),
            };
            self.stand_until(until.min(time), process, shared);
            if self.windows.len() == 1 {
                let end = self.stored_until;
                self.windows[0].store(end..end, true, process, shared);
            }
            self.settle_first();
        }
    }

    /// Stores the first window's rows for the time up to `until`.
    fn stand_until(&mut self, until: u64, process: &Process, shared: &mut Shared) {
        let first = &mut self.windows[0];
        let mut from = first.from.max(self.stored_until).max(shared.recorded.start);
        while from < until {
            let end = until.min(interval_start(from + INTERVAL, shared));
            first.store(from..end, false, process, shared);
            from = end;
        }
        self.stored_until = self.stored_until.max(until);
    }

    fn settle_first(&mut self) {
        if let Some(first) = self.windows.pop_front() {
            self.settled = self.settled.plus(first.estimate, first.factor);
        }
    }
}
