//! The engines that look inside kernels. A session runs one kind at most.
//!
//! While none is asked for, all that this module costs is a load in each callback. With one on, CUPTI
//! deadlocks if a thread flushes or drives it while another is inside a launch. So that work is done
//! with the gate holding launches back, and engines are used by one thread at a time.

mod callbacks;
mod counters;
mod cubins;
mod engine;
mod filter;
mod observations;
mod runner;
mod sampling;
mod sass;
mod tools;

use std::ffi::c_void;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use cupti_sys::callback::DOMAIN_RESOURCE;
use cupti_sys::cupti::INVALID_PARAMETER;
use cupti_sys::engines::common as sys;
use gpufl_abi::engine::Engine as Kind;

use self::engine::Engine;
use self::runner::{Runner, report};
pub use self::sampling::BUDGET_SHARE as SAMPLING_SHARE;
use self::tools::{Outcome, Tools};
use crate::cupti::Client;
use crate::gate::Gate;
use crate::{clock, control, guard, thread};

/// How long to wait for launches to end, where the work can be put off.
const SHORT_WAIT_NS: u64 = 5 * clock::MILLISECOND;

/// It rises whenever a context's handle may have come to mean something else.
static GENERATION: AtomicU32 = AtomicU32::new(0);

#[derive(Default)]
pub struct Engines {
    /// It is never locked from one callback to the next.
    runner: Mutex<Option<Runner>>,
    /// The thread whose turn it is, or zero. A measured launch has its turn from entry to exit.
    turn: AtomicU32,
    /// The thread that has its turn for a launch, or zero. Others make driver calls in their turns too.
    launcher: AtomicU32,
    /// The kind that runs, or zero.
    running: AtomicU32,
    /// The kind that was last asked for, whether or not it could start.
    asked: AtomicU32,
}

/// How long the sampler's next window is, if that is due.
pub fn due_window_ns() -> Option<u64> {
    let is_due = control::engine() == Some(Kind::PcSampling) && sampling::is_window_due();
    let window_ns = u64::from(control::engine_settings().window_ms) * clock::MILLISECOND;
    is_due.then_some(if window_ns == 0 { u64::MAX } else { window_ns })
}

impl Engines {
    #[inline(always)]
    pub fn is_on(&self) -> bool {
        self.running.load(SeqCst) != 0
    }

    fn runs(&self, kind: Kind) -> bool {
        self.running.load(SeqCst) == kind as u32
    }

    fn has_turn(&self) -> bool {
        self.turn.load(SeqCst) == thread::id()
    }

    fn try_take_turn(&self) -> Option<()> {
        (self
            .turn
            .compare_exchange(0, thread::id(), SeqCst, SeqCst)
            .ok())
        .map(drop)
    }

    /// Does `work` in this thread's turn, unless another's lasts too long or no engine is on.
    fn in_turn<T>(&self, work: impl FnOnce(&mut Runner) -> T) -> Option<T> {
        let had_turn = self.has_turn();
        if !had_turn {
            guard::wait_for(|| self.try_take_turn())?;
        }
        let result = guard::catch(|| guard::lock_with_timeout(&self.runner)?.as_mut().map(work));
        if !had_turn {
            self.turn.store(0, SeqCst);
        }
        result.flatten()
    }

    /// Does `work` once no engine is at work, or once that has taken too long.
    pub fn between_turns(&self, work: impl Fn()) {
        if !self.is_on() || self.in_turn(|_| work()).is_none() {
            work();
        }
    }

    /// Starts or stops what the control block asks for. `subscriber` is our live subscription.
    pub fn follow(&self, client: &'static Client, subscriber: *mut c_void, gate: &Gate) {
        let wanted = control::engine();
        if wanted.map_or(0, |kind| kind as u32) == self.asked.load(SeqCst) || !self.stop(gate) {
            return;
        }
        let Some(kind) = wanted else { return };
        self.asked.store(kind as u32, SeqCst);
        match Tools::new(client)
            .and_then(|tools| enable_callbacks(&tools, subscriber).map(|()| tools))
        {
            Ok(tools) => {
                cubins::start_again();
                GENERATION.fetch_add(1, SeqCst);
                *guard::lock(&self.runner) = Some(Runner {
                    kind,
                    tools,
                    engines: Vec::new(),
                    launching: None,
                });
                self.running.store(kind as u32, SeqCst);
            }
            Err(trouble) => report(kind, Err(trouble)),
        }
    }

    /// Whether an engine is on, and has yet to begin its work.
    pub fn is_starting(&self) -> bool {
        self.in_turn(|runner| runner.engines.is_empty() || runner.is_due()) == Some(true)
    }

    /// Does `work` with CUPTI once that is safe. If an engine is on and the job's launches leave no gap,
    /// it is not done. `is_urgent` waits longer for one.
    pub fn between_launches<T>(
        &self,
        gate: &Gate,
        is_urgent: bool,
        work: impl FnOnce() -> T,
    ) -> Option<T> {
        if !self.is_on() {
            return Some(work());
        }
        let _hold = match is_urgent {
            true => gate.keep_trying_to_hold_entries(guard::TIMEOUT_NS)?,
            false => gate.hold_entries(SHORT_WAIT_NS)?,
        };
        self.drive(gate, |engine, tools| {
            engine.settle(tools);
            Ok(())
        });
        Some(work())
    }

    /// An engine may wait for the GPU, which would break a capture.
    fn drive(&self, gate: &Gate, work: fn(&mut dyn Engine, &Tools) -> Outcome) {
        self.in_turn(|runner| (!gate.is_capturing()).then(|| runner.each(work)));
    }

    /// Lets the engines do what is due.
    pub fn poll(&self, gate: &Gate) {
        let mut is_due = false;
        if self.turn.load(SeqCst) == 0 {
            self.in_turn(|runner| {
                let before = runner.engines.len();
                (runner.engines)
                    .retain(|(_, engine)| !engine.as_ref().is_some_and(|it| it.is_spent()));
                GENERATION.fetch_add((runner.engines.len() != before).into(), SeqCst);
                is_due = runner.is_due();
            });
        }
        if is_due {
            self.between_launches(gate, false, || {
                self.drive(gate, |engine, tools| engine.poll(tools))
            });
        }
    }

    /// Has the engines send what they have.
    pub fn collect(&self, gate: &Gate) {
        self.between_launches(gate, true, || {
            self.drive(gate, |engine, tools| engine.collect(tools))
        });
    }

    /// Closes every engine, and says whether it could. If not, they run on as before.
    pub fn stop(&self, gate: &Gate) -> bool {
        self.end(gate, 8 * SHORT_WAIT_NS, |engine, tools| engine.close(tools))
    }

    /// Sends the rest, as the process exits.
    pub fn finish(&self, gate: &Gate) {
        self.end(gate, guard::TIMEOUT_NS, |engine, tools| {
            engine.finish(tools)
        });
    }

    fn end(
        &self,
        gate: &Gate,
        timeout_ns: u64,
        last: fn(&mut dyn Engine, &Tools) -> Outcome,
    ) -> bool {
        if self.is_on() {
            let Some(_hold) = gate.keep_trying_to_hold_entries(timeout_ns) else {
                return false;
            };
            let close = |runner: &mut Runner| {
                while !gate.is_capturing() && !runner.engines.is_empty() {
                    runner.remove(0, last);
                }
                runner
                    .engines
                    .is_empty()
                    .then(|| self.running.store(0, SeqCst))
            };
            if self.in_turn(close).flatten().is_none() {
                return false;
            }
        }
        self.asked.store(0, SeqCst);
        true
    }
}

/// CUPTI may still write to the memory of an engine that could not be closed.
impl Drop for Engines {
    fn drop(&mut self) {
        if let Some(runner) = guard::lock(&self.runner).as_mut() {
            runner.engines.drain(..).for_each(std::mem::forget);
        }
    }
}

fn enable_callbacks(tools: &Tools, subscriber: *mut c_void) -> Outcome {
    for id in [sys::MODULE_LOADED, sys::MODULE_USED] {
        // SAFETY: the handle is our live subscription.
        match unsafe { (tools.client.api.enable_callback)(1, subscriber, DOMAIN_RESOURCE, id) } {
            // The id is newer than this CUPTI.
            INVALID_PARAMETER => {}
            result => tools.check("cuptiEnableCallback", result)?,
        }
    }
    Ok(())
}
