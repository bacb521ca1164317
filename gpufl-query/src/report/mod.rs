//! The report as data. Its fields are those of the JSON report, so their names are fixed.

mod calls;
mod kernels;
mod model;
mod recording;
mod steps;

use gpufl_store::ProfileType;

pub use self::model::*;
pub use self::steps::{Cause, Loop, PhaseTime, SlowStep, SteadyState};
use crate::analysis::Analysis;
pub use crate::analysis::Device;
pub use crate::findings::{Finding, FindingKind};
pub use crate::gpu_activity::{GpuActivity, JobActivity};
pub use crate::inside::{Counters, EngineFailure, InsideKernels, Instructions, Reason, Stalls};
pub use crate::math::occupancy::{Occupancy, Resource};
pub use crate::math::sketch::Quantiles;
pub use crate::memory::{Held, Memory, MemoryLine, MemoryModule, MemorySnapshot, OutOfMemory};
pub use crate::metrics::Readings;
pub use crate::nccl::{Collective, Hang, HangRank, Standing};
pub use crate::pytorch::{
    Breakdown, ClassTime, KernelClass, ModuleTime, OperatorTime, Passes, PyTorchTotals,
    fold_repeated,
};
pub use crate::shapes::Shape;
pub use crate::source::ProcessRef;
pub use crate::steps::{Activity, LoopKind, Phase};
use crate::time::rfc3339;
use crate::{Error, View, findings};

impl Report {
    /// Like [`Report::new`], but filters that leave no event are an error, unless the coverage
    /// explains why nothing was traced.
    pub fn checked(analysis: &Analysis, view: View, stacks: usize) -> Result<Self, Error> {
        let report = Self::new(analysis, view, stacks);
        let explains = |row: &Coverage| {
            row.explains_missing_work() && row.state != gpufl_store::coverage_state::ENDED_ABRUPTLY
        };
        let is_explained = report.filters.is_empty() || report.coverage.iter().any(explains);
        if analysis.totals().profiles.is_empty() && !is_explained && report.hangs.is_empty() {
            return Err(analysis.source.nothing_selected("events"));
        }
        Ok(report)
    }

    /// The report, with the `stacks` that have the most time, seen through `view`.
    pub fn new(analysis: &Analysis, view: View, stacks: usize) -> Self {
        let span = analysis.scanned.span;
        let recordings = &analysis.source.catalog.recordings;
        let began = recordings.first().map_or(0, |first| first.start.0);
        let (start, end) = if span.start <= span.end {
            (span.start, span.end)
        } else {
            (began, began)
        };
        let (devices, kernels) = (analysis.devices(), kernels::kernels(analysis));
        let totals = kernels::overall(analysis, &devices);
        Self {
            format_version: FORMAT_VERSION,
            start: rfc3339(start),
            end: rfc3339(end),
            wall_ns: span.ns(),
            filters: analysis.source.filters(),
            findings: findings::find(analysis, &devices),
            notes: recording::notes(analysis, &totals),
            steady_state: steps::steady_state(analysis),
            steps: steps::loops(analysis),
            phases: steps::phases(analysis),
            recordings: recording::recordings(analysis),
            processes: recording::processes(analysis),
            groups: recording::groups(analysis),
            lines: calls::gpu_time_by_line(analysis),
            breakdown: Breakdown::new(analysis),
            stacks: calls::stacks(analysis, view, stacks),
            ranges: calls::ranges(analysis),
            idle: calls::by_line(analysis, ProfileType::GpuIdle, |origin| {
                analysis.text(origin.operation)
            }),
            transfers: calls::transfers(analysis),
            waits: calls::by_line(analysis, ProfileType::SyncWait, |origin| {
                analysis.driver_function(origin)
            }),
            allocations: calls::allocations(analysis),
            memory: analysis.memory.clone(),
            job_activity: analysis.job_activity.clone(),
            shapes: analysis.shapes.clone(),
            untimed_launches: if totals.untimed_launches > 0 {
                calls::launches(analysis)
            } else {
                Vec::new()
            },
            ranks: recording::ranks(analysis),
            collectives: analysis.nccl.collectives.clone(),
            hangs: analysis.nccl.hangs.clone(),
            late_rank: analysis.nccl.late_rank.clone(),
            inside_kernels: analysis.inside.clone(),
            coverage: recording::coverage(analysis),
            losses: analysis.scanned.losses.by_reason.clone(),
            short_names: analysis.source.short_names(),
            totals,
            devices,
            kernels,
        }
    }
}
