//! The windows in which a shim traced, while it could not afford to trace all the time.
//!
//! A window's time on the GPU is found from the operations that were launched in it.

use std::collections::BTreeMap;
use std::ops::Range;

use gpufl_abi::batch::Governed;
use gpufl_store::Process;

use super::shared::Shared;
use crate::clock::SECOND;
use crate::states::WINDOW;

/// How long a window waits for its last record.
const WINDOW_TIMEOUT: u64 = 2 * SECOND;
const MAX_WINDOWS: usize = 1024;

#[derive(Default)]
pub struct Windows {
    /// By number: the GPU's time in each window, and when its last record came.
    open: BTreeMap<u32, (Range<u64>, u64)>,
    governed: Governed,
    warned: bool,
}

impl Windows {
    /// Widens a window to hold an operation that was launched in it.
    pub fn extend(&mut self, number: u32, span: Range<u64>, now: u64) {
        if self.open.len() >= MAX_WINDOWS {
            self.open.pop_first();
        }
        let (window, updated) = self.open.entry(number).or_insert((span.clone(), 0));
        *window = window.start.min(span.start)..window.end.max(span.end);
        *updated = now;
    }

    /// The last report of the shim's governor.
    pub fn governed(&self) -> Governed {
        self.governed
    }

    pub fn set_governed(&mut self, governed: Governed, pid: u32) {
        self.governed = governed;
        if governed.over_budget != 0 && !std::mem::replace(&mut self.warned, true) {
            tracing::warn!(
                "--max-overhead cannot be held for process {pid}: tracing costs it about {:.1}%. \
                 See `gpufl doctor --pid {pid}`",
                f64::from(governed.overhead_ppm) / 1e4
            );
        }
    }

    /// Stores the windows that have timed out by `now`.
    pub fn flush(&mut self, now: u64, process: &Process, shared: &mut Shared) {
        let timed_out = self
            .open
            .extract_if(.., |_, (_, updated)| *updated + WINDOW_TIMEOUT <= now);
        for (_, (span, _)) in timed_out {
            shared.writer.push(&gpufl_store::Coverage {
                start: shared.epoch.timestamp(span.start),
                duration_ns: span.end - span.start,
                state: WINDOW,
                detail: None,
                process,
            });
        }
    }
}
