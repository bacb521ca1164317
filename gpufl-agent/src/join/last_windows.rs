//! Fits a process's last windows to the time for which it really went on.
//!
//! A window's weights go out with its calls, and stand for the time up to halfway to the next window.
//! The process may end, or leave its windows, before or after that.

use std::collections::VecDeque;
use std::ops::Range;

use gpufl_abi::batch;
use gpufl_store::{AGGREGATE_INTERVAL, Correction, Process, Timestamp};

use super::batch::Batch;
use super::shared::Shared;

/// More than fit in an interval of the aggregates.
const MAX_WINDOWS: usize = 64;

/// Its times are by the agent's clock.
struct Window {
    /// When its first call may have come.
    start: u64,
    /// When the calls that carry its weight are made.
    weighted: Range<u64>,
    stands_for: Range<u64>,
}

impl Window {
    /// The share of its weight that has gone out by `time`. This integrates the shim's taper.
    fn progress(&self, time: u64) -> f64 {
        let Range { start, end } = self.weighted;
        let x =
            (time.saturating_sub(start) as f64 / end.saturating_sub(start).max(1) as f64).min(1.0);
        x.powi(3) * (10.0 - 15.0 * x + 6.0 * x * x)
    }
}

#[derive(Default)]
pub struct LastWindows(VecDeque<Window>);

impl LastWindows {
    pub fn add(&mut self, window: &batch::Window, batch: &Batch) {
        let time = |time: u64| time.saturating_add_signed(batch.clock_offset);
        if self.0.len() == MAX_WINDOWS {
            self.0.pop_front();
        }
        self.0.push_back(Window {
            start: time(window.start_ns),
            weighted: time(window.weighted_from_ns)..time(window.end_ns),
            stands_for: time(window.stands_from_ns)..time(window.stands_until_ns),
        });
    }

    /// The process has stopped being traced in windows at `time`.
    pub fn end(&mut self, time: u64, process: &Process, shared: &mut Shared) {
        let (windows, end) = (
            Vec::from(std::mem::take(&mut self.0)),
            time.min(shared.recorded.end),
        );
        // The last may have been cut short, so two share the correction. So do all others that an
        // aggregate cannot tell from them.
        let interval = |time| {
            let Timestamp(ns) = shared.epoch.timestamp(time);
            ns.div_euclid(AGGREGATE_INTERVAL.as_nanos() as i64)
        };
        let is_apart = |pair: &[Window]| interval(pair[0].weighted.end) != interval(pair[1].start);
        let earlier = &windows[..windows.len().saturating_sub(1)];
        let last = &windows[earlier
            .windows(2)
            .rposition(is_apart)
            .map_or(0, |it| it + 1)..];
        // The first calls of a window are too few to stand for all of its time.
        let Some(first) = last.first().filter(|it| it.progress(end) >= 0.25) else {
            return;
        };
        let stood_for = |it: &Window| {
            it.progress(end) * it.stands_for.end.saturating_sub(it.stands_for.start) as f64
        };
        let lasted = end.saturating_sub(first.stands_for.start.max(shared.recorded.start));
        shared.writer.push(&Correction {
            start: shared.epoch.timestamp(first.start),
            duration_ns: end.saturating_sub(first.start),
            factor: lasted as f64 / last.iter().map(stood_for).sum::<f64>().max(1.0),
            process,
        });
    }
}
