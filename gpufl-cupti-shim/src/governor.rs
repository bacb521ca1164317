//! Decides how much to trace, so that tracing stays within a budget.
//!
//! A job is traced exactly while that costs little. Otherwise it is traced in windows, each of which
//! stands for the time around it. A window's session first counts calls with tracing off, so each one
//! measures how much tracing slows this job.
//!
//! Nothing here reads a clock or knows of CUPTI.

mod pace;
mod ration;
mod slowdown;

use std::ops::Range;

use self::ration::{FIRST_GAP_NS, Ration};
use self::slowdown::{COUNTING_SHARE, Slowdowns};
pub use self::slowdown::{Calls, Factors};
use crate::Map;
use crate::clock::{MILLISECOND, SECOND};

/// A job may use the budget of this much time at once, so that a short job or a burst is exact.
const BURST_NS: f64 = (10 * SECOND) as f64;
/// The most that timing adds to one operation on the GPU. The host cannot measure this part.
const RECORD_NS: u64 = 2_000;
/// The part of the budget that plans spend. The rest is for the agent's samples, and for what the shim
/// cannot time.
const PLANNED_SHARE: f64 = 0.7;
/// Calls are counted for this many times as long as they are traced, since chance errors in the count go
/// into every later weight.
const COUNT_LENGTHS: f64 = 2.0;
/// A shorter window would say little of the job's pace.
const SHORTEST_WINDOW_NS: f64 = (100 * MILLISECOND) as f64;
/// A window may cost as much as starting and ending its session, up to this. So one that costs the job
/// little is longer, and holds several steps.
const WINDOW_COST_NS: f64 = (25 * MILLISECOND) as f64;
/// A window and the count before it must fit in a cycle.
const LONGEST_WINDOW_SHARE: f64 = 0.25;
/// Behind a deep queue, the host's pace does not show at once what tracing costs the GPU.
const LEAST_LOSS: f64 = 0.05;
/// What a session is taken to stall the job for, until one has been measured.
const FIRST_STALL_NS: f64 = (15 * MILLISECOND) as f64;
/// A job goes back to exact tracing after this many windows in which that would have been cheap.
const CHEAP_WINDOWS: u32 = 3;
/// A window stands for at most half of this before it, which is nine minutes. Back ends get that time late.
const LONGEST_CYCLE_NS: u64 = 1 << 40;
/// A window is at least one part in this many of the time that it stands for, so that its weights fit.
const MOST_LENGTHS: f64 = 4096.0;

/// What tracing did in some stretch of time.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub elapsed_ns: u64,
    /// The time that the job's threads spent in traced calls, from the first callback to the last.
    pub call_ns: u64,
    pub records: u64,
}

impl Usage {
    /// The most that tracing can have cost: on the host, the whole of each call.
    fn bound_ns(&self) -> f64 {
        (self.call_ns + self.records * RECORD_NS) as f64
    }

    fn bound(&self) -> f64 {
        self.bound_ns() / self.elapsed_ns.max(1) as f64
    }
}

/// What a window's session cost and saw.
#[derive(Debug, Default)]
pub struct Measurement {
    pub usage: Usage,
    /// By thread.
    pub calls: Map<u64, Calls>,
    /// How long starting and ending the session may have stopped the job.
    pub stall_ns: u64,
    /// How long tracing was on before and after the window.
    pub margin_ns: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct WindowPlan {
    pub number: u32,
    /// When its session starts, by the wall clock.
    pub at_ns: u64,
    /// How long to count calls for.
    pub count_ns: u64,
    /// How long to trace them for.
    pub length_ns: u64,
    /// The part of the job's time that it stands for, by the wall clock.
    pub stands_for: Range<u64>,
    /// By how much each thread's calls must be multiplied, because tracing slows it. With none, the
    /// session must measure them first.
    pub factors: Option<Factors>,
    seed: u64,
}

impl WindowPlan {
    /// Whether its weights would still fit, if it were cut to this length.
    pub fn may_last(&self, length_ns: u64) -> bool {
        (self.stands_for.end - self.stands_for.start) as f64
            <= 3.0 * MOST_LENGTHS * length_ns as f64
    }

    /// A time below `limit_ns` that has nothing to do with the job's pace.
    pub fn jitter(&self, limit_ns: u64) -> u64 {
        gpufl_abi::mix(self.seed, limit_ns) % limit_ns.max(1)
    }
}

pub struct Governor {
    seed: u64,
    /// What exact tracing may still cost.
    allowance_ns: f64,
    /// The time up to which windows have been planned. It is `None` while the job is exact.
    planned_until_ns: Option<u64>,
    pub ration: Ration,
    /// Whether exact tracing came last. The window after that comes soon, whatever the ration says.
    follows_exact: bool,
    windows: u32,
    cheap_windows: u32,
    /// The latest [`Usage::bound`].
    bound: f64,
    stall_ns: f64,
    margin_ns: f64,
    slowdowns: Slowdowns,
    overhead: f64,
}

impl Governor {
    /// The same seed and measurements give the same plans.
    pub fn new(seed: u64) -> Self {
        Self {
            seed,
            allowance_ns: f64::INFINITY,
            planned_until_ns: None,
            ration: Ration::default(),
            follows_exact: false,
            windows: 0,
            cheap_windows: 0,
            bound: 0.0,
            stall_ns: FIRST_STALL_NS,
            margin_ns: 0.0,
            slowdowns: Slowdowns::default(),
            overhead: 0.0,
        }
    }

    /// Starts afresh for the next agent. What has leaked stays.
    pub fn restart(&mut self, seed: u64) {
        *self = Self {
            ration: self.ration,
            ..Self::new(seed)
        };
    }

    /// What it reckons that tracing adds to the job's run time. For an exact job, that is at most.
    pub fn overhead(&self) -> f64 {
        self.overhead
    }

    /// Takes note of exact tracing, and says whether that may go on.
    pub fn may_stay_exact(&mut self, usage: Usage, budget: f64) -> bool {
        let earned = self.allowance_ns + budget * usage.elapsed_ns as f64;
        self.allowance_ns = earned.min(budget * BURST_NS) - usage.bound_ns();
        let newness = (usage.elapsed_ns as f64 / SECOND as f64).min(1.0);
        self.overhead += (usage.bound() - self.overhead) * newness;
        self.bound = usage.bound();
        self.allowance_ns >= 0.0
    }

    pub fn uses_windows(&self) -> bool {
        self.planned_until_ns.is_some()
    }

    /// Whether the latest window's weight covers this time.
    pub fn stands_for(&self, time_ns: u64) -> bool {
        self.planned_until_ns
            .is_some_and(|until_ns| time_ns < until_ns)
    }

    /// The next window stands for no time before `now_ns`, which was exact or is unobserved.
    pub fn start_windows(&mut self, now_ns: u64) {
        (self.planned_until_ns, self.cheap_windows) = (Some(now_ns), 0);
    }

    pub fn stop_windows(&mut self) {
        (self.planned_until_ns, self.follows_exact) = (None, true);
        self.allowance_ns = self.allowance_ns.max(0.0);
    }

    pub fn learn(&mut self, window: &Measurement, budget: f64) {
        let blend =
            |old: f64, new: u64| old + (new as f64 - old) / f64::from(self.windows.clamp(1, 4));
        self.stall_ns = blend(self.stall_ns, window.stall_ns);
        self.margin_ns = blend(self.margin_ns, window.margin_ns);
        self.bound = window.usage.bound();
        self.slowdowns.learn(&window.calls);
        self.cheap_windows = match self.bound < budget / 2.0 {
            true => self.cheap_windows + 1,
            false => 0,
        };
    }

    /// The time at which exact tracing is to begin again, if it is.
    pub fn exact_from(&self) -> Option<u64> {
        (self.planned_until_ns).filter(|_| self.cheap_windows >= CHEAP_WINDOWS)
    }

    /// Windows come at multiples of a power of two of nanoseconds, by the wall clock. So the ranks of a
    /// distributed job have theirs together, and do not each delay the others in turn. And no job that
    /// keeps time in seconds is in step with them.
    pub fn next_window(&mut self, now_ns: u64, budget: f64) -> WindowPlan {
        let (room, loss) = (budget * PLANNED_SHARE, self.loss());
        let fixed_ns = self.stall_ns + self.margin_ns * loss;
        // For each nanosecond of a window, with the count before it.
        let cost = loss * (1.0 + COUNT_LENGTHS * COUNTING_SHARE);
        let window_ns = (SHORTEST_WINDOW_NS * cost).max(fixed_ns.min(WINDOW_COST_NS));
        let gap_ns = self.ration.gap_ns();
        let is_prompt = std::mem::take(&mut self.follows_exact);
        let spacing_ns = if is_prompt { 0 } else { gap_ns };
        let least_cycles = [
            (fixed_ns + window_ns) / room,
            SHORTEST_WINDOW_NS / LONGEST_WINDOW_SHARE,
            spacing_ns.min(FIRST_GAP_NS) as f64,
        ];
        let cycle_ns = (least_cycles.into_iter().fold(0.0, f64::max) as u64).next_power_of_two();
        let longest_ns = LONGEST_WINDOW_SHARE * cycle_ns as f64;
        let length_ns = ((room * cycle_ns as f64 - fixed_ns) / cost).min(longest_ns);
        let count_ns = (COUNT_LENGTHS * length_ns).min(longest_ns);
        // Rarer windows grow only as far as their weights need, since a server builds up a queue in one.
        let period_ns = cycle_ns.max(gap_ns);
        let length_ns = length_ns.max(period_ns as f64 / MOST_LENGTHS);
        self.overhead = (fixed_ns + length_ns * cost) / period_ns as f64;
        let [cycle_ns, next_cycle_ns] =
            [spacing_ns, gap_ns].map(|ns| cycle_ns.max(ns.min(LONGEST_CYCLE_NS)));

        // A process that was stopped for long did no work in that time.
        let from_ns =
            (self.planned_until_ns.unwrap_or(now_ns)).max(now_ns.saturating_sub(cycle_ns));
        let at_ns = (from_ns.max(now_ns) + 1).next_multiple_of(cycle_ns);
        // The next one takes over half a cycle before its middle, so a job's end is as often early as late.
        let next_ns = (at_ns + next_cycle_ns).next_multiple_of(period_ns);
        let until_ns = next_ns + (count_ns + length_ns / 2.0) as u64 - next_cycle_ns / 2;
        self.planned_until_ns = Some(until_ns);
        self.windows += 1;
        WindowPlan {
            number: self.windows,
            at_ns,
            count_ns: count_ns as u64,
            length_ns: length_ns as u64,
            stands_for: from_ns..until_ns,
            factors: (self.slowdowns.high_estimate()).map(|_| self.slowdowns.factors()),
            seed: gpufl_abi::mix(self.seed, self.windows.into()),
        }
    }

    /// The share of its time that the job loses while it is traced, on the high side.
    fn loss(&self) -> f64 {
        let measured = self
            .slowdowns
            .high_estimate()
            .map(|factor| 1.0 - 1.0 / factor);
        measured.unwrap_or(self.bound.min(0.5)).max(LEAST_LOSS)
    }
}

#[cfg(test)]
mod tests;
