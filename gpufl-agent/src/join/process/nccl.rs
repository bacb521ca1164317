//! Passes what a process's shim says of NCCL to its `collectives` and `communicators`.

use gpufl_abi::batch::Record;
use gpufl_abi::nccl::Collective;
use gpufl_abi::ring::Event;
use gpufl_stacks::End;

use super::Process;
use crate::join::batch::Batch;
use crate::join::ranks::Member;
use crate::join::shared::Shared;
use crate::step::NativeStack;

impl Process {
    pub fn member(&mut self) -> Member<'_> {
        Member {
            pid: self.row().pid,
            communicators: self.communicators.totals(),
            rank: &mut self.rank,
            labels: self.rows.labels_mut(),
        }
    }

    pub(super) fn collective(&mut self, record: &Record, batch: &Batch) -> Option<()> {
        let call: Collective = record.body().ok()?;
        self.collectives.add_call(Collective {
            start_ns: batch.time(call.start_ns),
            end_ns: batch.time(call.end_ns),
            thread: self.rows.outer_thread(call.thread),
            ..call
        });
        Some(())
    }

    pub(super) fn snapshot(
        &mut self,
        event: &Event,
        native: Option<&NativeStack>,
        shared: &mut Shared,
    ) {
        let running_thread = native
            .is_none()
            .then(|| self.rows.outer_thread(event.header.tid));
        let unknown = NativeStack::uncached(Vec::new(), End::Root);
        let stack = (self.sites).stack_of(event, native.unwrap_or(&unknown), &mut shared.stacks);
        (self.communicators).add_snapshot(stack, running_thread, event.header.time_ns);
    }
}
