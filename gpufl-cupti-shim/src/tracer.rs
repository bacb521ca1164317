//! Decides when to be in CUPTI, from the probes' semaphore, the control block, the governor and guests.

mod state;
mod window_run;

use std::time::Duration;

use gpufl_abi::batch::{Governed, TracingMode};
use gpufl_abi::control::Tracing;

use self::state::{Cause, Leaving, OFF, State};
use self::window_run::WindowRun;
use crate::batch::FLUSH_NS;
use crate::clock::{self, MILLISECOND, SECOND};
use crate::cupti::search::Environment;
use crate::cupti::{self, Client};
use crate::governor::Governor;
use crate::session::{Failure, Session};
use crate::{
    control, driver, engines, guard, guest, nvml, nvtx, process, stacks, status, transport,
};

pub const POLL_NS: u64 = 50 * MILLISECOND;
/// How long the calls that began before a subscription get to return.
const SUBSCRIBED_NS: u64 = 10 * MILLISECOND;
/// The least stretch of exact tracing that the governor is asked about.
const REVIEW_NS: u64 = 250 * MILLISECOND;
/// A session that cannot end for this long traces every call meanwhile, as CUPTI records them anyway.
const STUCK_NS: u64 = 3 * SECOND;
/// Neither that nor an agent with no window is put off for longer than this, however rare windows are.
const LONG_WAIT_NS: u64 = 40 * SECOND;
/// The agent lets no window stand for a job that has been stopped for a little longer than this.
const STOPPED_NS: u64 = 9 * SECOND;
const RATIONED: &str = "tracing has started too often, and each start leaks GPU memory. It goes on \
                        later, or at once under `gpufl record --pid`";
const CONFLICT_RETRY_NS: u64 = SECOND;

pub struct Hooks {
    /// A CUPTI may have come into the process.
    pub on_load: fn(),
    /// CUPTI may have registered destructors, as it does when it starts.
    pub on_start: fn(),
}

pub struct Tracer {
    state: State,
    governor: Governor,
    environment: Environment,
    hooks: Hooks,
    /// Whether `cuInit` is known to be over. Until then only its own thread may call CUPTI.
    may_call_cupti: bool,
    /// See [`WindowRun::step`].
    longest_wait_ns: u64,
    /// The control block's `newcomer` at the last poll, and that poll's time.
    last_poll: (u64, u64),
    /// Whether an agent has come, or the job was stopped, since the last session began.
    is_interrupted: bool,
    last_flush_ns: u64,
    last_status_ns: u64,
    flushed: u64,
}

/// The part of the budget that PC sampling leaves to tracing.
fn budget() -> Option<f64> {
    let sampling = control::engine().map_or(0.0, |_| engines::SAMPLING_SHARE);
    control::budget().map(|all| all * (1.0 - sampling))
}

/// Why no session is wanted, if none is.
fn reason_to_stay_out() -> Option<(Tracing, String)> {
    if process::opted_out() {
        let detail = "GPUFL_OPT_OUT is set. Unset it to trace this process";
        Some((Tracing::OptedOut, detail.into()))
    } else if control::requests().paused_until_ns > clock::wall() {
        let detail = "CUPTI is left to other tools. Run `gpufl resume` to take it back";
        Some((Tracing::Paused, detail.into()))
    } else if !transport::listening() {
        Some((Tracing::Idle, String::new()))
    } else {
        guest::needs_cupti().then(|| (Tracing::Conflict, guest::conflict_detail()))
    }
}

impl Tracer {
    pub fn new(hooks: Hooks) -> Self {
        Self {
            state: OFF,
            governor: Governor::new(clock::monotonic()),
            environment: Environment::read(),
            hooks,
            may_call_cupti: false,
            longest_wait_ns: 0,
            last_poll: (0, clock::monotonic()),
            is_interrupted: false,
            last_flush_ns: 0,
            last_status_ns: 0,
            flushed: 0,
        }
    }

    pub fn start_in_cuinit(&mut self) {
        if !process::opted_out() {
            (self.hooks.on_load)();
        }
        self.advance(true);
        // No call of the job's can be under way yet.
        if let State::Starting(session, due_ns) = &mut self.state {
            session.note_no_earlier_calls();
            *due_ns = 0;
            self.advance(true);
        }
    }

    /// Does what is due, and says how long the thread may then sleep.
    pub fn poll(&mut self) -> u64 {
        let (request, has_session) = (control::requests().flush, self.state.session().is_some());
        let now = (control::requests().newcomer, clock::monotonic());
        let last = std::mem::replace(&mut self.last_poll, now);
        self.is_interrupted |= now.0 != last.0 || now.1 - last.1 >= STOPPED_NS;
        // An exact session is followed by a window soon anyway.
        self.is_interrupted &= !matches!(self.state, State::Starting(..) | State::Exact(..));
        self.advance(self.may_call_cupti);
        if !self.may_call_cupti
            && (has_session || transport::listening())
            && driver::is_initialized()
        {
            // The driver answers a little before `cuInit` returns, so CUPTI waits for the next poll.
            self.may_call_cupti = true;
            return POLL_NS;
        }
        self.flush_if_due(request);
        status::lock().follow_capture();
        if self.may_call_cupti {
            self.state.rest_ns().min(POLL_NS)
        } else {
            POLL_NS
        }
    }

    fn flush_if_due(&mut self, request: u64) {
        let session =
            (self.state.session()).filter(|it| self.may_call_cupti && it.fatal_failure().is_none());
        let (is_asked, now_ns) = (request != self.flushed, clock::monotonic());
        if let Some(session) = session {
            let is_due = now_ns - self.last_flush_ns >= session.flush_period_ns();
            if (is_asked || is_due || session.is_crowded()) && session.flush(is_asked) {
                self.last_flush_ns = now_ns;
            }
            if is_asked {
                session.collect_from_engines();
            }
        }
        nvtx::lock().flush();
        if transport::listening() && (is_asked || now_ns - self.last_status_ns >= FLUSH_NS) {
            stacks::flush();
            // The agent lets the last window stand for the job's time for as long as this comes.
            if !matches!(&self.state, State::Window(run) if run.is_held_up()) {
                status::lock().send();
            }
            self.last_status_ns = now_ns;
        }
        self.flushed = request;
        control::acknowledge_flush(request);
    }

    fn advance(&mut self, may_call_cupti: bool) {
        let reason = reason_to_stay_out();
        if !may_call_cupti && (reason.is_none() || self.state.session().is_some()) {
            return;
        }
        let state = std::mem::replace(&mut self.state, OFF);
        if let Some(failure) = state.session().and_then(Session::fatal_failure) {
            status::lock().set(failure.state, &failure.detail);
            self.state = State::Broken;
            return;
        }
        self.state = match (state, reason) {
            (State::Broken, _) => State::Broken,
            (State::Leaving(mut leaving), Some(_)) if !matches!(leaving.cause, Cause::Unwanted) => {
                leaving.session.hurry();
                State::leaving(leaving.session, Cause::Unwanted)
            }
            (State::Leaving(leaving), None) if leaving.is_wanted_again(budget()) => leaving.stay(),
            (State::Leaving(leaving), _) => self.leave(leaving),
            (state, Some((tracing, detail))) => match state.into_session() {
                Some(session) => State::leaving(session, Cause::Unwanted),
                None => self.stay_out(tracing, &detail),
            },
            (state, None) => self.trace(state).unwrap_or_else(|failure| {
                status::lock().set(failure.state, &failure.detail);
                // Another tool may leave, but a failure is tried again only for a new agent.
                let retry_ns = match failure.state {
                    Tracing::Conflict => clock::monotonic() + CONFLICT_RETRY_NS,
                    _ => u64::MAX,
                };
                State::Off { retry_ns }
            }),
        };
    }

    fn stay_out(&mut self, tracing: Tracing, detail: &str) -> State {
        if tracing == Tracing::Idle {
            self.governor.restart(clock::monotonic());
        }
        status::lock().set(tracing, detail);
        OFF
    }

    /// The next state, while tracing is wanted.
    fn trace(&mut self, state: State) -> Result<State, Failure> {
        let (now_ns, budget) = (clock::monotonic(), budget());
        Ok(match state {
            State::Off { retry_ns } if now_ns >= retry_ns => match budget {
                Some(_) if self.governor.ration.wait_ns(now_ns) > 0 => {
                    status::lock().set(Tracing::Idle, RATIONED);
                    OFF
                }
                _ => self.open_exact()?,
            },
            State::Starting(mut session, due_ns) if now_ns >= due_ns => {
                let Some(detail) = session.enable_activity()? else {
                    return Ok(State::Starting(session, clock::monotonic() + FLUSH_NS / 2));
                };
                (self.hooks.on_start)();
                session.follow_engine();
                self.show(TracingMode::Exact, false);
                status::lock().set(Tracing::Traced, &detail);
                State::Exact(session, clock::monotonic())
            }
            State::Exact(mut session, mut reviewed_ns) => {
                if now_ns - reviewed_ns >= REVIEW_NS {
                    let usage = session.take_usage();
                    if budget.is_some_and(|budget| !self.governor.may_stay_exact(usage, budget)) {
                        return Ok(State::leaving(session, Cause::OverBudget));
                    }
                    self.show(TracingMode::Exact, false);
                    reviewed_ns = now_ns;
                }
                session.follow_engine();
                State::Exact(session, reviewed_ns)
            }
            State::Resting(_) if budget.is_none() => self.open_exact()?,
            // The agent has no window that stands for the present, and the next is far off.
            State::Resting(plan)
                if self.is_interrupted && plan.at_ns > clock::wall() + LONG_WAIT_NS =>
            {
                OFF
            }
            State::Resting(plan) if clock::wall() >= plan.at_ns => match self.governor.exact_from()
            {
                Some(_) => self.open_exact()?,
                None => {
                    self.is_interrupted = false;
                    let run = WindowRun::open(self.client()?, plan);
                    (self.hooks.on_start)();
                    run.map(State::Window)
                        .inspect(|_| self.governor.ration.count_window())?
                }
            },
            State::Window(run) if budget.is_none() => State::leaving(run.session, Cause::Unwanted),
            State::Window(mut run) => {
                let had_activity = run.session.has_activity();
                let measurement = run.step(&mut self.longest_wait_ns)?;
                if run.session.has_activity() != had_activity {
                    (self.hooks.on_start)();
                }
                match measurement {
                    Some(it) => State::leaving(run.session, Cause::WindowIsOver(it)),
                    None => State::Window(run),
                }
            }
            waiting => waiting,
        })
    }

    /// CUPTI, with no guest in the way.
    fn client(&self) -> Result<&'static Client, Failure> {
        let was_loaded = cupti::client().is_some();
        let client = cupti::load(&self.environment).map_err(|detail| Failure {
            state: Tracing::NoCupti,
            detail,
        })?;
        if !was_loaded {
            stacks::find_python();
            (self.hooks.on_load)();
        }
        guest::displace();
        Ok(client)
    }

    fn open_exact(&mut self) -> Result<State, Failure> {
        self.governor.stop_windows();
        // Inside `cuInit` this thread has the driver's lock, so no `nvmlInit` has.
        let is_first_and_late = cupti::client().is_none() && self.may_call_cupti;
        let client = self.client()?;
        let _nvml = is_first_and_late.then(nvml::open);
        let session = Session::open(client, None)?;
        self.governor.ration.count_exact(clock::monotonic());
        (self.hooks.on_start)();
        Ok(State::Starting(session, clock::monotonic() + SUBSCRIBED_NS))
    }

    fn leave(&mut self, mut leaving: Leaving) -> State {
        if clock::monotonic() < leaving.due_ns {
            return State::Leaving(leaving);
        }
        let is_awaited =
            reason_to_stay_out().map_or(budget().is_none(), |it| it.0 != Tracing::Idle);
        let has_ended = leaving.session.try_to_end(is_awaited);
        let (now_ns, session) = (clock::monotonic(), &leaving.session);
        let waited_ns = now_ns - leaving.since_ns;
        if !has_ended {
            let is_stood_for = self.governor.stands_for(clock::wall()) && waited_ns < LONG_WAIT_NS;
            if waited_ns >= STUCK_NS && !is_stood_for {
                session
                    .window()
                    .inspect(|window| window.become_exact(now_ns));
                self.governor.stop_windows();
                self.show(TracingMode::Exact, !session.is_idle());
            }
            // Each try flushes, so a long wait has fewer.
            leaving.due_ns = now_ns + (waited_ns / 4).clamp(MILLISECOND, FLUSH_NS);
            return State::Leaving(leaving);
        }
        let (stall_ns, may_finalize) = (session.stall_ns(), session.may_finalize());
        let late_records = leaving.session.take_usage().records;
        let dropped_ns = clock::monotonic();
        drop(leaving.session);
        if let Some((tracing, detail)) = reason_to_stay_out() {
            return self.stay_out(tracing, &detail);
        }
        let Some(budget) = budget().filter(|_| !matches!(leaving.cause, Cause::Unwanted)) else {
            // The agent must hear of the gap, since the next session numbers its calls anew.
            return self.stay_out(Tracing::Idle, "");
        };
        let wall_ns = clock::wall();
        if let Cause::WindowIsOver(mut measurement) = leaving.cause {
            measurement.stall_ns = stall_ns + clock::monotonic() - dropped_ns;
            measurement.margin_ns += waited_ns.min(STUCK_NS);
            // Records come late, and also from the margins.
            let usage = &mut measurement.usage;
            let recorded_ns = usage.elapsed_ns + measurement.margin_ns;
            usage.records = (usage.records + late_records) * usage.elapsed_ns / recorded_ns.max(1);
            self.governor.learn(&measurement, budget);
        }
        if !self.governor.uses_windows() {
            self.governor.start_windows(wall_ns);
        }
        let exact_from_ns = self.governor.exact_from();
        let mut plan = self.governor.next_window(wall_ns, budget);
        plan.at_ns = exact_from_ns.unwrap_or(plan.at_ns);
        // What a guest has left attached would slow the job without the shim too.
        let is_over_budget = !may_finalize && !guest::has_left_cupti_attached();
        self.show(TracingMode::Windows, is_over_budget);
        State::Resting(plan)
    }

    fn show(&self, mode: TracingMode, is_over_budget: bool) {
        status::lock().govern(Governed {
            mode: mode as u8,
            over_budget: is_over_budget.into(),
            reserved: 0,
            overhead_ppm: (self.governor.overhead() * 1e6) as u32,
        });
    }

    /// Ends the session now, shows `tracing` until the next poll, and says whether it could.
    pub fn step_aside(&mut self, tracing: Tracing, detail: &str) -> bool {
        if matches!(self.state, State::Off { .. } | State::Broken) {
            return true;
        }
        if let Some(mut session) = std::mem::replace(&mut self.state, OFF).into_session() {
            let since_ns = clock::monotonic();
            session.hurry();
            while session.fatal_failure().is_none() && !session.try_to_end(true) {
                let waited_ns = clock::monotonic() - since_ns;
                if waited_ns < guard::TIMEOUT_NS {
                    std::thread::sleep(Duration::from_nanos((waited_ns / 4).max(MILLISECOND)));
                } else if session.disable_activity() {
                    break;
                } else {
                    self.state = State::leaving(session, Cause::Unwanted);
                    return false;
                }
            }
        }
        status::lock().set(tracing, detail);
        true
    }

    pub fn finish(self) {
        if let Some(session) = self.state.into_session() {
            session.finish(self.may_call_cupti);
        }
        status::lock().exit();
        control::acknowledge_flush(control::requests().flush);
    }
}
