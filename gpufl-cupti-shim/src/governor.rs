//! Keeps the cost of tracing within the budget that an agent has set.
//!
//! The [`meter`] estimates what exact tracing would cost, [`plan`] chooses what to leave out, and
//! the [`gate`] gives each call its verdict, from the [`schedule`] of windows or the kernel's
//! frequency. This file runs on the shim's thread, which alone may switch CUPTI.

mod balance;
pub mod gate;
pub mod meter;
mod period;
mod plan;
mod schedule;
pub mod sieve;

use gpufl_abi::batch::{Governed, Thinning};

use self::meter::Meter;
use self::plan::{Means, Plan};
use crate::cupti::session::Session;
use crate::{clock, control, process, status};

/// How often the plan is reviewed. Records, which the meter needs, come as often.
const REVIEW_NS: u64 = crate::tracer::FLUSH_NS;

#[derive(Default)]
pub struct Governor {
    meter: Meter,
    plan: Plan,
    reviewed_ns: u64,
}

impl Governor {
    /// It must be called before tracing starts. A new agent begins exact, and after a pause the plan
    /// goes on.
    pub fn restart(&mut self, after_pause: bool) {
        gate::reset();
        if !after_pause {
            *self = Self::default();
            status::lock().govern(Governed::default());
        }
        self.reviewed_ns = clock::monotonic();
        self.meter.restart();
    }

    pub fn poll(&mut self, session: &mut Session) {
        // With no callbacks there are no verdicts.
        let budget = control::budget().filter(|_| session.is_subscribed());
        let now = clock::monotonic();
        let elapsed_ns = now - self.reviewed_ns;
        if budget.is_some() {
            gate::engage();
        }
        match budget {
            None => {
                (self.plan, self.reviewed_ns) = (Plan::Exact, now);
                self.meter.restart();
            }
            Some(_) if elapsed_ns < REVIEW_NS => {}
            Some(budget) => {
                self.reviewed_ns = now;
                let cost = self.meter.read(elapsed_ns);
                let means = Means {
                    windows: session.can_switch(),
                };
                self.plan = Plan::choose(&cost, budget, means, self.plan);
                self.follow(session);
                process::debug(format_args!("{:.3?} for {cost:.5?}", self.plan));
                let overhead = self.plan.overhead(&cost);
                return status::lock().govern(Governed {
                    thinning: self.plan.thinning() as u8,
                    over_budget: (overhead > budget * plan::TOLERANCE).into(),
                    reserved: 0,
                    overhead_ppm: (overhead * 1e6) as u32,
                });
            }
        }
        self.follow(session);
        if budget.is_none() {
            status::lock().govern(Governed::default());
        }
    }

    /// Brings the gate and CUPTI in line with the plan.
    fn follow(&mut self, session: &mut Session) {
        if self.plan.thinning() != Thinning::Windows {
            // Records must flow again before calls are promised one.
            session.switch(true);
        }
        gate::follow(self.plan);
        while let Some(on) = gate::wanted_switch() {
            if !on {
                session.cool_down();
            }
            match session.switch(on) {
                Some(took_ns) => self.meter.note_switch(took_ns),
                // The window waits for the next poll.
                None if on => break,
                // Records stay on until the next window has ended.
                None => {}
            }
            gate::switched(on);
        }
    }
}

/// What a state's detail adds about thinning.
pub fn describe(governed: Governed) -> String {
    let how = match Thinning::from_raw(governed.thinning) {
        Some(Thinning::Stacks) => "; only some launches have their stack taken",
        Some(Thinning::Windows) => "; only windows of calls are traced, and weighted",
        _ => "",
    };
    let why = match Thinning::from_raw(governed.thinning) {
        _ if governed.over_budget == 0 => "",
        Some(Thinning::Windows) => {
            "; --max-overhead cannot be held even so, as CUPTI slows each launch also while it is off"
        }
        _ => {
            "; --max-overhead cannot be held, as this CUPTI cannot be switched off safely. Use that \
             of CUDA 13.0 update 1 or later"
        }
    };
    format!("{how}{why}")
}
