//! The course of one window's session: count calls with tracing off, then trace for as long.

use gpufl_abi::call::MIN_WINDOW_GAP_NS;

use crate::clock::{self, MILLISECOND, SECOND};
use crate::cupti::Client;
use crate::engines;
use crate::governor::{Measurement, WindowPlan};
use crate::session::{Failure, Session, Window};

/// How long the job gets to find its pace again after a stall, beyond twice the stall.
const SETTLE_NS: u64 = 10 * MILLISECOND;
/// How long an engine gets to start. It needs a launch for that.
const ENGINE_START_NS: u64 = 200 * MILLISECOND;
const RETRY_NS: u64 = 2 * MILLISECOND;

enum Phase {
    Counting,
    /// CUPTI has made records since this time, and the window has not begun.
    Starting(u64),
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
    /// When the next step is due.
    pub due_ns: u64,
}

impl WindowRun {
    pub fn open(client: &'static Client, mut plan: WindowPlan) -> Result<Self, Failure> {
        let session = Session::open(client, Some(Window::new(plan.number, plan.factors.clone())))?;
        let engine_ns = engines::due_window_ns();
        plan.length_ns = plan.length_ns.min(engine_ns.unwrap_or(u64::MAX));
        let from_ns =
            clock::monotonic() + SETTLE_NS + 2 * session.stall_ns() + plan.jitter(SETTLE_NS);
        let (counted, due_ns) = (
            from_ns..from_ns + plan.length_ns,
            from_ns + plan.length_ns.max(MIN_WINDOW_GAP_NS),
        );
        session.window().inspect(|window| window.count_in(counted));
        Ok(Self {
            session,
            plan,
            has_engine: engine_ns.is_some(),
            phase: Phase::Counting,
            counted_until_ns: due_ns,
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
                    let from_ns =
                        clock::monotonic() + SETTLE_NS + self.plan.jitter(2 * *longest_wait_ns);
                    (self.phase, self.due_ns) =
                        (Phase::Tracing(since_ns), from_ns + self.plan.length_ns);
                    let (span, stands_for_ns) = (from_ns..self.due_ns, self.plan.stands_for_ns);
                    self.session
                        .window()
                        .inspect(|window| window.trace_in(span, stands_for_ns));
                }
            }
            Phase::Tracing(since_ns) => {
                let mut usage = self.session.take_usage();
                usage.elapsed_ns = self.plan.length_ns;
                return Ok(Some(Measurement {
                    usage,
                    calls: self.session.window().map(Window::calls).unwrap_or_default(),
                    stall_ns: 0,
                    margin_ns: (now_ns - since_ns).saturating_sub(self.plan.length_ns),
                }));
            }
        }
        Ok(None)
    }
}
