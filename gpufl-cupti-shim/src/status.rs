//! Whether the process is traced, or why not: kept in the control block, and sent as `State`.

use std::sync::{Mutex, MutexGuard};

use gpufl_abi::batch::{Governed, State, TracingMode};
use gpufl_abi::control::Tracing;

use crate::batch::Batch;
use crate::{capture_range, clock, control, cupti, guard, losses, process};

pub struct Status {
    /// What the tracer last said.
    tracer: Tracing,
    /// The same, with the capture range taken into account.
    shown: Tracing,
    since_ns: u64,
    detail: String,
    governed: Governed,
}

const NOT_STARTED: Status = Status {
    tracer: Tracing::NotStarted,
    shown: Tracing::NotStarted,
    since_ns: 0,
    detail: String::new(),
    governed: Governed {
        mode: 0,
        over_budget: 0,
        reserved: 0,
        overhead_ppm: 0,
    },
};

static STATUS: Mutex<Status> = Mutex::new(NOT_STARTED);

pub fn lock() -> MutexGuard<'static, Status> {
    guard::lock(&STATUS)
}

pub fn lock_with_timeout() -> Option<MutexGuard<'static, Status>> {
    guard::lock_with_timeout(&STATUS)
}

impl Status {
    pub fn set(&mut self, tracing: Tracing, detail: &str) {
        if (self.tracer, self.detail.as_str()) != (tracing, detail) {
            self.tracer = tracing;
            if tracing != Tracing::Traced {
                // The next agent must not warn of an earlier session.
                self.governed.over_budget = 0;
            }
            detail.clone_into(&mut self.detail);
            self.change();
            process::debug(format_args!("{}: {detail}", tracing.name()));
        }
    }

    /// Adds a trouble to the detail, once, without changing the state.
    pub fn note(&mut self, trouble: &str) {
        if !self.detail.contains(trouble) {
            self.set(self.tracer, &format!("{}; {trouble}", self.detail));
        }
    }

    /// Says that the last flush is done. The detail stays, for whoever reads only this state.
    pub fn exit(&mut self) {
        self.set(Tracing::Exited, &self.detail.clone());
    }

    /// Takes the governor's news. A new estimate alone goes with the next flush.
    pub fn govern(&mut self, governed: Governed) {
        let before = std::mem::replace(&mut self.governed, governed);
        if (before.mode, before.over_budget) != (governed.mode, governed.over_budget)
            && self.tracer == Tracing::Traced
        {
            self.change();
            process::debug(format_args!("traced: {}", self.full_detail()));
        }
    }

    fn full_detail(&self) -> String {
        match self.tracer {
            Tracing::Traced => format!("{}{}", self.detail, describe(self.governed)),
            _ => self.detail.clone(),
        }
    }

    /// Catches up with a capture range that opened or closed.
    pub fn follow_capture(&mut self) {
        if self.shown != self.effective() {
            self.change();
        }
    }

    fn effective(&self) -> Tracing {
        match self.tracer {
            Tracing::Traced if capture_range::is_outside() => Tracing::OutsideCapture,
            other => other,
        }
    }

    fn change(&mut self) {
        self.shown = self.effective();
        self.since_ns = clock::now();
        self.send();
        let is_sampled = self.governed.mode == TracingMode::Windows as u8;
        control::publish(
            self.shown,
            is_sampled,
            cupti::version(),
            &self.full_detail(),
        );
    }

    /// Sends the state, with the losses so far.
    pub fn send(&self) {
        let state = State {
            since_ns: self.since_ns,
            tracing: self.shown as u32,
            cupti_version: cupti::version(),
            governed: self.governed,
        };
        let detail = self.full_detail();
        let mut batch = Batch::new();
        losses::drain_into(&mut batch);
        batch.add(|batch| batch.event(&state, detail.as_bytes()));
        batch.send();
    }

    /// A forked child has not started CUDA, whatever its parent did.
    pub fn reset(&mut self) {
        *self = NOT_STARTED;
        control::publish(Tracing::NotStarted, false, 0, "");
    }
}

fn describe(governed: Governed) -> &'static str {
    match (
        governed.mode == TracingMode::Windows as u8,
        governed.over_budget != 0,
    ) {
        (false, false) => "",
        (true, false) => "; only windows of calls are traced, and weighted",
        (false, true) => {
            "; --max-overhead cannot be held until the job's kernels and captures end, as CUPTI \
             cannot be left safely before"
        }
        (true, true) => {
            "; only windows of calls are traced, and weighted; --max-overhead cannot be held even so, \
             as CUPTI cannot be detached from this job safely. With graphs, that needs the CUPTI of \
             CUDA 12.6 or later, at most one thread that wakes to replay them, and a traced replay \
             as the last use of each"
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_budget_that_was_not_held_is_forgotten_once_tracing_stops() {
        let mut status = NOT_STARTED;
        status.governed.over_budget = 1;
        status.set(Tracing::Traced, "");
        assert_eq!(status.governed.over_budget, 1);
        status.set(Tracing::Idle, "");
        assert_eq!(status.governed.over_budget, 0);
    }
}
