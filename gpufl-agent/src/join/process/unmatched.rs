//! Stores the calls and records whose other half has not come.

use gpufl_abi::call::{Call, Kind};

use super::{HeldLaunch, Process};
use crate::join::launches::Launch;
use crate::join::shared::Shared;
use crate::losses;

impl Process {
    /// Stores the orphans that arrived before `time`, until only `keep` bytes of them are left.
    pub(super) fn flush_orphans(&mut self, time: u64, keep: usize, shared: &mut Shared) {
        while self.orphans.bytes() > keep
            && let Some(operation) = self.orphans.pop_before(time)
        {
            let span = operation
                .span(shared.now)
                .filter(|_| operation.is_conditional());
            let launch = span.and_then(|(start, _)| {
                let replay = self.graphs.replay_at(operation.execution().graph, start);
                let launch = replay.and_then(|id| self.launches.find(id, false));
                launch.or_else(|| self.launches.infer_graph_launch(start))
            });
            self.store_operation(&operation, launch, shared);
        }
    }

    /// Counts a call whose record will never come. A launch is still stored, without a duration.
    pub(super) fn store_unmatched(
        &mut self,
        launch: Launch,
        counts_copies: bool,
        shared: &mut Shared,
    ) {
        let Some(site) = launch.site else { return };
        let is_launch = matches!(launch.kind, Kind::Launch | Kind::GraphLaunch);
        let is_loss = is_launch || counts_copies;
        self.rows
            .lose(losses::LAUNCH_WITHOUT_RECORD, is_loss.into());
        if is_launch {
            let call = Call {
                kind: launch.kind as u8,
                api: launch.api,
                ..Call::default()
            };
            self.rows.store_untimed(&call, &site, None, shared);
        }
    }

    pub(super) fn store_held(&mut self, held: HeldLaunch, shared: &mut Shared) {
        if self.coverage.note_driver_call(held.site.time) {
            (self.rows).lose(losses::STACK_LOST, held.is_stack_lost.into());
            self.rows
                .store_untimed(&held.call, &held.site, held.name, shared);
        }
    }
}
