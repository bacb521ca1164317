//! The course of one window's session: count calls with tracing off, then trace them.
//!
//! Weights go out with the calls, so they must be known beforehand. A job's first window therefore begins
//! with a trial, which measures how much tracing slows each thread.

use std::ops::Range;

use gpufl_abi::batch;
use gpufl_abi::call::MIN_WINDOW_GAP_NS;

use crate::batch::Batch;
use crate::clock::{self, MILLISECOND, SECOND};
use crate::cupti::Client;
use crate::governor::{Factors, Measurement, WindowPlan};
use crate::session::{Failure, LEAST_WEIGHT, Session, Window};
use crate::{engines, process};

/// How long the job gets to find its pace again after a stall, beyond twice the stall.
const SETTLE_NS: u64 = 10 * MILLISECOND;
/// How long an engine gets to start. It needs a launch for that.
const ENGINE_START_NS: u64 = 200 * MILLISECOND;
const RETRY_NS: u64 = 2 * MILLISECOND;

enum Phase {
    Counting,
    /// CUPTI has made records since this time, and the window has not begun.
    Starting(u64),
    /// The same time, during a trial.
    Trying(u64),
    /// The same time, once the window has been placed.
    Tracing(u64),
}

/// Its times are by the monotonic clock.
pub struct WindowRun {
    pub session: Session,
    plan: WindowPlan,
    has_engine: bool,
    phase: Phase,
    counted_until_ns: u64,
    /// While records cannot go on: the job's count of submissions, and when that was last seen to change.
    progress: (Option<u64>, u64),
    /// When calls were first traced.
    traced_from_ns: u64,
    /// When the next step is due.
    pub due_ns: u64,
}

impl WindowRun {
    pub fn open(client: &'static Client, mut plan: WindowPlan) -> Result<Self, Failure> {
        let session = Session::open(client, Some(Window::new(plan.number)))?;
        let engine_ns = engines::due_window_ns().filter(|&ns| plan.may_last(ns));
        plan.length_ns = plan.length_ns.min(engine_ns.unwrap_or(u64::MAX));
        let from_ns =
            clock::monotonic() + SETTLE_NS + 2 * session.stall_ns() + plan.jitter(SETTLE_NS);
        let (counted, due_ns) = (
            from_ns..from_ns + plan.count_ns,
            from_ns + plan.count_ns.max(MIN_WINDOW_GAP_NS),
        );
        session.window().inspect(|window| window.count_in(counted));
        Ok(Self {
            session,
            plan,
            has_engine: engine_ns.is_some(),
            phase: Phase::Counting,
            counted_until_ns: due_ns,
            progress: (None, due_ns),
            traced_from_ns: 0,
            due_ns,
        })
    }

    /// Does what is due, and gives the measurement once the window is over.
    ///
    /// Records go on only between the job's copies, and a copy may wait for a whole step of training. A
    /// window that began just then would always see the start of a step. So it begins at a random time
    /// within twice the longest such wait, which `longest_wait_ns` carries from window to window.
    pub fn step(&mut self, longest_wait_ns: &mut u64) -> Result<Option<Measurement>, Failure> {
        let now_ns = clock::monotonic();
        match self.phase {
            _ if now_ns < self.due_ns => {}
            Phase::Counting => {
                let is_enabled = self.session.enable_activity()?.is_some();
                let now_ns = clock::monotonic();
                let waited_ns = now_ns - self.counted_until_ns;
                if is_enabled {
                    *longest_wait_ns = waited_ns.clamp(*longest_wait_ns / 8 * 7, SECOND);
                    self.phase = Phase::Starting(now_ns);
                } else {
                    let submitted = self.session.submitted();
                    if submitted != self.progress.0 {
                        self.progress = (submitted, now_ns);
                    }
                    // Each try may hold the other threads up.
                    self.due_ns = now_ns + (waited_ns / 2).clamp(SETTLE_NS, SECOND);
                }
            }
            Phase::Starting(since_ns) => {
                if self.has_engine {
                    self.session.follow_engine();
                }
                self.due_ns = now_ns + RETRY_NS;
                if !self.session.is_engine_starting() || now_ns - since_ns > ENGINE_START_NS {
                    self.traced_from_ns =
                        clock::monotonic() + SETTLE_NS + self.plan.jitter(2 * *longest_wait_ns);
                    // An engine runs for only so long.
                    match self.plan.factors.is_some() || self.has_engine {
                        true => self.trace(since_ns, self.traced_from_ns),
                        false => self.start_trial(since_ns),
                    }
                }
            }
            Phase::Trying(since_ns) => self.trace(since_ns, now_ns),
            Phase::Tracing(since_ns) => {
                let mut usage = self.session.take_usage();
                usage.elapsed_ns = self.due_ns - self.traced_from_ns;
                let Range { start, end } = self.plan.stands_for;
                process::debug(format_args!("the window stands for {start} to {end}"));
                return Ok(Some(Measurement {
                    usage,
                    calls: self.session.window().map(Window::calls).unwrap_or_default(),
                    stall_ns: 0,
                    margin_ns: (now_ns - since_ns).saturating_sub(usage.elapsed_ns),
                }));
            }
        }
        Ok(None)
    }

    /// Whether one long copy or capture keeps the window from beginning.
    pub fn is_held_up(&self) -> bool {
        matches!(self.phase, Phase::Counting) && clock::monotonic() > self.progress.1 + 2 * SECOND
    }

    fn start_trial(&mut self, since_ns: u64) {
        let span = self.traced_from_ns..self.traced_from_ns + self.plan.length_ns;
        (self.phase, self.due_ns) = (Phase::Trying(since_ns), span.end);
        self.session.window().inspect(|window| window.try_in(span));
    }

    fn trace(&mut self, since_ns: u64, from_ns: u64) {
        (self.phase, self.due_ns) = (Phase::Tracing(since_ns), from_ns + self.plan.length_ns);
        if let Some(window) = self.session.window() {
            let measured = || Factors::from_calls(&window.calls());
            let factors = self.plan.factors.take().unwrap_or_else(measured);
            let Range { start, end } = self.plan.stands_for;
            window.trace_in(from_ns..self.due_ns, end - start, factors);
            self.report(from_ns);
        }
    }

    /// Tells the agent what the weights stand for, so that it can spread them over that time.
    fn report(&self, weighted_from_ns: u64) {
        let shift = clock::now().wrapping_sub(clock::wall());
        // A trial's calls stand for some of that time by themselves.
        let trial_ns = (weighted_from_ns - self.traced_from_ns) * u64::from(LEAST_WEIGHT);
        let from_ns = (self.plan.stands_for.start + trial_ns).min(clock::wall());
        let window = batch::Window {
            start_ns: clock::from_monotonic(weighted_from_ns),
            end_ns: clock::from_monotonic(self.due_ns),
            stands_from_ns: from_ns.wrapping_add(shift),
            stands_until_ns: self.plan.stands_for.end.wrapping_add(shift),
        };
        let mut batch = Batch::new();
        batch.add(|batch| batch.event(&window, b""));
        batch.send();
    }
}
