//! What each raw row adds to the profiles.

use std::borrow::Cow;

use arrow_array::RecordBatch;

use crate::column::{Nullable, Texts, Values};
use crate::*;

/// The tables that [`measure`] knows.
pub(super) const MEASURED: [Table; 7] = [
    Table::Kernels,
    Table::Transfers,
    Table::GraphReplays,
    Table::Syncs,
    Table::Allocations,
    Table::UntimedLaunches,
    Table::CpuSamples,
];

/// The columns that all those tables have.
pub(super) struct Common<'a> {
    pub time: Values<'a, Timestamp>,
    pub weight: Values<'a, f64>,
    pub process_id: Values<'a, ProcessId>,
    pub pid: Values<'a, u32>,
    pub stack_id: Values<'a, StackId>,
    pub range_path: Nullable<'a, Texts<'a>>,
    /// `device_uuid`, `attribution` and `launched`, in the tables of GPU work.
    pub gpu: Option<(Texts<'a>, Texts<'a>, Nullable<'a, Values<'a, Timestamp>>)>,
}

/// Takes the profiles of one batch.
pub(super) trait Measures {
    /// Each row for which `measure` gives a value counts in `profile_type`, and with `launch` in
    /// [`ProfileType::Launches`] too. Rows with the same key from `measure` have the same `operation`.
    fn add<'a>(
        &mut self,
        common: &Common<'a>,
        profile_type: ProfileType,
        launch: bool,
        measure: impl Fn(usize) -> Option<(Option<usize>, u64)>,
        operation: impl Fn(usize) -> Option<Cow<'a, str>>,
    );
}

macro_rules! common {
    ($columns:ident.$time:ident, $gpu:expr) => {
        &Common {
            time: $columns.$time,
            weight: $columns.weight,
            process_id: $columns.process_id,
            pid: $columns.pid,
            stack_id: $columns.stack_id,
            range_path: $columns.range_path,
            gpu: $gpu,
        }
    };
}

pub(super) fn measure(table: Table, batch: &RecordBatch, out: &mut impl Measures) {
    use ProfileType::*;
    match table {
        Table::Kernels => {
            let c = KernelColumns::new(batch);
            let common = common!(c.start, Some((c.device_uuid, c.attribution, c.launched)));
            let time = |row| Some((Some(c.name.key(row)), c.duration_ns.get(row).unwrap_or(0)));
            out.add(common, GpuTime, true, time, |row| {
                Some(c.name.get(row).into())
            });
        }
        Table::Transfers => {
            let c = TransferColumns::new(batch);
            let common = common!(c.start, Some((c.device_uuid, c.attribution, c.launched)));
            let key = |row| Some(c.direction.key(row));
            let operation = |row| Some(transfer_operation(c.direction.get(row)));
            let time = |row| Some((key(row), c.duration_ns.get(row).unwrap_or(0)));
            let bytes =
                |row| (c.direction.get(row) != MEMSET).then(|| (key(row), c.bytes.get(row)));
            out.add(common, GpuTime, false, time, operation);
            out.add(common, TransferBytes, false, bytes, operation);
        }
        Table::GraphReplays => {
            let c = GraphReplayColumns::new(batch);
            let common = common!(c.start, Some((c.device_uuid, c.attribution, c.launched)));
            let time = |row| Some((None, c.duration_ns.get(row).unwrap_or(0)));
            out.add(common, GpuTime, true, time, |_| Some(GRAPH_REPLAY.into()));
        }
        Table::Syncs => {
            let c = WaitColumns::new(batch);
            let time = |row| Some((None, c.duration_ns.get(row)));
            out.add(common!(c.start, None), SyncWait, false, time, |_| None);
        }
        Table::Allocations => {
            let c = AllocationColumns::new(batch);
            let bytes = |row| (!c.freed.get(row)).then(|| (None, c.bytes.get(row).unwrap_or(0)));
            out.add(common!(c.start, None), AllocBytes, false, bytes, |_| None);
        }
        Table::UntimedLaunches => {
            let c = UntimedLaunchColumns::new(batch);
            let one = |row| Some((c.name.key(row), 1));
            out.add(common!(c.start, None), Launches, false, one, |row| {
                c.name.get(row).map(Cow::from)
            });
        }
        Table::CpuSamples => {
            let c = CpuSampleColumns::new(batch);
            let time = |row| Some((None, c.period_ns.get(row)));
            out.add(common!(c.time, None), CpuTime, false, time, |_| None);
        }
        _ => {}
    }
}
