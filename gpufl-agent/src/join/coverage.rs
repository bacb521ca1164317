//! When a process was traced, and if not, why.

use std::ops::Range;

use gpufl_abi::control::Tracing;

use super::shared::Shared;
use crate::clock::SECOND;
use crate::states::{ENDED_ABRUPTLY, NOT_ATTACHED, SAMPLED};

/// An interval that goes on is stored in parts, so that a crash loses little of it.
const PART: u64 = 10 * SECOND;
const NOT_ATTACHED_DETAIL: &str =
    "gpufl had not found this process's libcuda yet, so launches in this time were not seen";
const ENDED_ABRUPTLY_DETAIL: &str =
    "it ended with no exit handlers, as by a signal, so its last calls may be missing";

struct Interval {
    since: u64,
    stored_until: u64,
    state: &'static str,
    detail: String,
    /// Whether the shim said so. Otherwise the agent presumed it.
    from_shim: bool,
}

#[derive(Default)]
pub struct Coverage {
    current: Option<Interval>,
    /// When launches could have been missed, before libcuda was probed.
    gap: Option<Range<u64>>,
    /// Whether it has called libcuda. Many processes only load it, and get no rows here.
    used_driver: bool,
    /// The time up to which the shim has sent its calls.
    pub heard_until: u64,
}

impl Coverage {
    pub fn state(&self) -> Option<&'static str> {
        self.current.as_ref().map(|interval| interval.state)
    }

    /// Whether the shim was reporting calls at `time`.
    fn is_traced_at(&self, time: u64) -> bool {
        self.current.as_ref().is_some_and(|interval| {
            [Tracing::Traced.name(), SAMPLED].contains(&interval.state) && interval.since <= time
        })
    }

    pub fn set_gap(&mut self, gap: Range<u64>) {
        self.gap = Some(gap);
    }

    /// Takes note of a call that a probe on libcuda saw. Returns whether the shim missed it.
    pub fn note_driver_call(&mut self, time: u64) -> bool {
        let is_untraced = !self.is_traced_at(time);
        self.used_driver |= is_untraced;
        is_untraced
    }

    /// Sets the state that holds until the shim reports one.
    pub fn presume(&mut self, since: u64, state: &'static str, detail: String) {
        // A process that could not be attached to may have used the driver unseen.
        self.used_driver |= state == NOT_ATTACHED;
        if let Some(before) = self.current.take_if(|old| old.state == NOT_ATTACHED) {
            self.gap = Some(before.stored_until..since);
        }
        match &mut self.current {
            Some(interval) if interval.from_shim => {}
            Some(interval) => (interval.state, interval.detail) = (state, detail),
            None => {
                self.current = Some(Interval {
                    since,
                    stored_until: since,
                    state,
                    detail,
                    from_shim: false,
                })
            }
        }
    }

    pub fn set_from_shim(
        &mut self,
        since: u64,
        state: &'static str,
        detail: &str,
        process: &gpufl_store::Process,
        shared: &mut Shared,
    ) {
        let same = |interval: &Interval| {
            interval.from_shim && interval.state == state && interval.detail == detail
        };
        if self.current.as_ref().is_some_and(same) {
            return;
        }
        let before = self
            .current
            .as_ref()
            .filter(|interval| interval.from_shim || self.used_driver);
        let since = since.max(before.map_or(0, |interval| interval.stored_until));
        self.store_until(since, process, shared);
        self.current = Some(Interval {
            since,
            stored_until: since,
            state,
            detail: detail.into(),
            from_shim: true,
        });
    }

    /// The process has ended. If its shim was tracing, what it had not sent yet is gone.
    pub fn note_end(&mut self, process: &gpufl_store::Process, shared: &mut Shared) {
        if self.is_traced_at(u64::MAX) {
            let since = self.heard_until;
            self.set_from_shim(
                since,
                ENDED_ABRUPTLY,
                ENDED_ABRUPTLY_DETAIL,
                process,
                shared,
            );
        }
    }

    pub fn flush(&mut self, now: u64, process: &gpufl_store::Process, shared: &mut Shared) {
        // A new interval is stored soon, for readers of a live store. The last two seconds are held
        // back, because the process may have exited in them without our having heard.
        let due = |interval: &Interval| {
            interval.stored_until
                + if interval.stored_until == interval.since {
                    0
                } else {
                    PART
                }
        };
        let until = now.saturating_sub(2 * SECOND);
        if self
            .current
            .as_ref()
            .is_some_and(|interval| due(interval) < until)
        {
            self.store_until(until, process, shared);
        }
    }

    pub fn store_until(&mut self, until: u64, process: &gpufl_store::Process, shared: &mut Shared) {
        let mut store = |span: Range<u64>, state, detail: &str| {
            let (start, end) = (
                span.start.max(shared.recorded.start),
                span.end.min(shared.recorded.end),
            );
            if start < end {
                let detail = Some(detail).filter(|detail| !detail.is_empty());
                shared.writer.push(&gpufl_store::Coverage {
                    start: shared.epoch.timestamp(start),
                    duration_ns: end - start,
                    state,
                    detail,
                    process,
                });
            }
        };
        if let Some(gap) = self.gap.take_if(|_| self.used_driver) {
            store(gap, NOT_ATTACHED, NOT_ATTACHED_DETAIL);
        }
        let matters = |interval: &&mut Interval| {
            interval.from_shim || self.used_driver || interval.state == Tracing::OptedOut.name()
        };
        if let Some(interval) = self
            .current
            .as_mut()
            .filter(matters)
            .filter(|interval| interval.state != Tracing::Exited.name())
        {
            store(
                interval.stored_until..until,
                interval.state,
                &interval.detail,
            );
            interval.stored_until = interval.stored_until.max(until);
        }
    }
}
