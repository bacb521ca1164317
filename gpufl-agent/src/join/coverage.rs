//! When a process was traced, and if not, why.

use std::ops::Range;

use gpufl_abi::control::Tracing;

use super::Shared;
use crate::clock::SECOND;

/// A stretch that goes on is stored in parts, so that a crash loses little of it.
const PART: u64 = 10 * SECOND;
const NOT_ATTACHED: &str = "not_attached";
const NOT_ATTACHED_DETAIL: &str =
    "gpufl had not found this process's libcuda yet, so launches in this time were not seen";

struct Stretch {
    since: u64,
    stored_until: u64,
    state: &'static str,
    detail: String,
    /// Whether the shim said so. Otherwise the agent presumed it.
    from_shim: bool,
}

#[derive(Default)]
pub struct Coverage {
    current: Option<Stretch>,
    /// When launches could have been missed, before libcuda was probed.
    pub gap: Option<Range<u64>>,
    /// Many processes load libcuda and never use it. Their lack of a shim is not worth a row.
    pub used_driver: bool,
}

impl Coverage {
    pub fn state(&self) -> Option<&'static str> {
        self.current.as_ref().map(|stretch| stretch.state)
    }

    /// Whether the shim was reporting calls at `time`.
    pub fn is_traced_at(&self, time: u64) -> bool {
        self.current.as_ref().is_some_and(|stretch| {
            [Tracing::Traced.name(), super::SAMPLED].contains(&stretch.state)
                && stretch.since <= time
        })
    }

    /// The state until the shim says otherwise.
    pub fn presume(&mut self, since: u64, state: &'static str, detail: String) {
        // A process that could not be attached to may have used the driver unseen.
        self.used_driver |= state == NOT_ATTACHED;
        if let Some(before) = self.current.take_if(|old| old.state == NOT_ATTACHED) {
            self.gap = Some(before.stored_until..since);
        }
        match &mut self.current {
            Some(stretch) if stretch.from_shim => {}
            Some(stretch) => (stretch.state, stretch.detail) = (state, detail),
            None => {
                self.current = Some(Stretch {
                    since,
                    stored_until: since,
                    state,
                    detail,
                    from_shim: false,
                })
            }
        }
    }

    pub fn shim_says(
        &mut self,
        since: u64,
        state: &'static str,
        detail: &str,
        process: &gpufl_store::Process,
        shared: &mut Shared,
    ) {
        let same = |stretch: &Stretch| {
            stretch.from_shim && stretch.state == state && stretch.detail == detail
        };
        if self.current.as_ref().is_some_and(same) {
            return;
        }
        let before = self
            .current
            .as_ref()
            .filter(|stretch| stretch.from_shim || self.used_driver);
        let since = since.max(before.map_or(0, |stretch| stretch.stored_until));
        self.store_until(since, process, shared);
        self.current = Some(Stretch {
            since,
            stored_until: since,
            state,
            detail: detail.into(),
            from_shim: true,
        });
    }

    pub fn store_so_far(&mut self, process: &gpufl_store::Process, shared: &mut Shared) {
        // The first part comes soon, for readers of a live store. The lag lets an exit arrive first.
        let due = |stretch: &Stretch| {
            stretch.stored_until
                + if stretch.stored_until == stretch.since {
                    0
                } else {
                    PART
                }
        };
        let until = shared.now.saturating_sub(2 * SECOND);
        if self
            .current
            .as_ref()
            .is_some_and(|stretch| due(stretch) < until)
        {
            self.store_until(until, process, shared);
        }
    }

    pub fn store_until(&mut self, until: u64, process: &gpufl_store::Process, shared: &mut Shared) {
        let mut store = |span: Range<u64>, state, detail: &str| {
            let (start, end) = (
                span.start.max(shared.window.start),
                span.end.min(shared.window.end),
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
        let matters = |stretch: &&mut Stretch| {
            stretch.from_shim || self.used_driver || stretch.state == Tracing::OptedOut.name()
        };
        if let Some(stretch) = self
            .current
            .as_mut()
            .filter(matters)
            .filter(|stretch| stretch.state != Tracing::Exited.name())
        {
            store(stretch.stored_until..until, stretch.state, &stretch.detail);
            stretch.stored_until = stretch.stored_until.max(until);
        }
    }
}
