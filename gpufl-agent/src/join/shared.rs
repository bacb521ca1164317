//! The state that all processes share while they are joined.

use std::collections::BTreeSet;
use std::ops::Range;

use gpufl_store::{Loss, Process, Timestamp, Writer};

use super::catalog::Catalog;
use super::stacks::Stacks;
use crate::clock::Epoch;
use crate::metrics::Totals;

pub struct Shared {
    pub writer: Writer,
    pub stacks: Stacks,
    pub catalog: Catalog,
    /// The time of the current step.
    pub now: u64,
    /// When the shims' batches were last found to have had no room.
    pub ring_full_at: u64,
    pub epoch: Epoch,
    /// The time that is being recorded. What was launched outside it is left out.
    pub recorded: Range<u64>,
    pub totals: Totals,
    /// The engines' errors that have been logged.
    pub warned: BTreeSet<String>,
}

impl Shared {
    /// The timestamp nearest to `time` that lies in the recording.
    pub fn clamped_timestamp(&self, time: u64) -> Timestamp {
        (self.epoch).timestamp(time.max(self.recorded.start).min(self.recorded.end))
    }

    pub fn store_loss(&mut self, process: Option<&Process>, reason: &'static str, count: u64) {
        self.writer.push(&Loss {
            time: self.epoch.timestamp(self.now.min(self.recorded.end)),
            reason,
            count,
            detail: None,
            process,
        });
        let total = self.totals.losses.entry(reason).or_default();
        *total = total.saturating_add(count);
    }
}
