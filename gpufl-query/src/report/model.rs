//! The report's types.

use std::collections::BTreeMap;
use std::sync::Arc;

use gpufl_store::Labels;
use gpufl_store::coverage_state::{EXPECTED_UNTRACED, TRACED, WINDOW};
use serde::Serialize;

use super::steps::{Loop, PhaseTime, SteadyState};
use crate::analysis::Device;
use crate::findings::Finding;
use crate::frames::SourceLine;
use crate::gpu_activity::JobActivity;
use crate::inside::InsideKernels;
use crate::math::occupancy::Occupancy;
use crate::math::sketch::Quantiles;
use crate::memory::Memory;
use crate::nccl::{Collective, Hang};
use crate::pytorch::Breakdown;
use crate::shapes::Shape;
use crate::short_names::ShortNames;
use crate::source::ProcessRef;

/// It is raised when a field changes its meaning or is removed.
pub(crate) const FORMAT_VERSION: u32 = 1;

/// Where the GPU's time went. Its lists have the greatest first, unless they say otherwise.
#[derive(Debug, Serialize)]
pub struct Report {
    /// The version of the JSON format.
    pub format_version: u32,
    /// The start of the time that it covers, in RFC 3339.
    pub start: String,
    /// The end of that time.
    pub end: String,
    /// The length of that time.
    pub wall_ns: u64,
    /// The filters in force, as command-line options.
    pub filters: Vec<String>,
    /// What is most worth changing.
    pub findings: Vec<Finding>,
    /// What to know before trusting the figures.
    pub notes: Vec<String>,
    /// The sums over everything that is selected.
    pub totals: Overall,
    /// The sums over the steady state, if any process has one.
    pub steady_state: Option<SteadyState>,
    /// The loops, by their count times the mean of their steady steps.
    pub steps: Vec<Loop>,
    /// The time of each phase, from start-up to exit.
    pub phases: Vec<PhaseTime>,
    /// The recordings that it draws on.
    pub recordings: Vec<Recording>,
    /// The selected processes.
    pub processes: Vec<Process>,
    /// The GPUs that ran selected work, in order of host and UUID.
    pub devices: Vec<Device>,
    /// SM, tensor-core and memory activity by job, by the time for which each held GPUs.
    pub job_activity: Vec<JobActivity>,
    /// The sums for each combination of the labels that it is grouped by.
    pub groups: Vec<Group>,
    /// GPU time by kernel.
    pub kernels: Vec<Kernel>,
    /// GPU time by source line.
    pub lines: Vec<Line>,
    /// GPU time by module, operator and class of kernel.
    #[serde(flatten)]
    pub breakdown: Breakdown,
    /// GPU time by stack.
    pub stacks: Vec<Stack>,
    /// GPU time by NVTX range.
    pub ranges: Vec<Range>,
    /// Idle time by source line and cause.
    pub idle: Vec<Line>,
    /// Copies and memsets, by direction and kind of memory.
    pub transfers: Vec<Transfer>,
    /// The time that threads were blocked, by source line and driver function.
    pub waits: Vec<Line>,
    /// Allocations and frees, by source line and kind of memory.
    pub allocations: Vec<Allocation>,
    /// What PyTorch's allocator held, at its peak and at out-of-memory errors.
    pub memory: Memory,
    /// GPU time and FLOP/s by matrix operator, shape and line.
    pub shapes: Vec<Shape>,
    /// By source line, for launches that have no GPU record.
    pub untimed_launches: Vec<Launches>,
    /// The processes that ran collectives, in order of job and rank.
    pub ranks: Vec<Rank>,
    /// NCCL's time by collective, communicator and line.
    pub collectives: Vec<Collective>,
    /// The jobs whose ranks wait at the end of the selected time, with the hung ones first.
    pub hangs: Vec<Hang>,
    /// The longest wait that ended because the missing ranks came, as it was last seen.
    pub late_rank: Option<Hang>,
    /// Stalls, instruction counts and hardware counters.
    pub inside_kernels: InsideKernels,
    /// How long each process was in each state of tracing, in order of process.
    pub coverage: Vec<Coverage>,
    /// Lost events, by reason.
    pub losses: BTreeMap<String, u64>,
    /// What to show for each operation that the other fields name.
    #[serde(skip)]
    pub short_names: Arc<ShortNames>,
}

/// The sums over everything that is selected.
#[derive(Debug, Serialize)]
pub struct Overall {
    /// The durations of all GPU operations. Those that overlap each count in full.
    pub gpu_time_ns: u64,
    /// How many kernels ran.
    pub kernel_count: u64,
    /// Their total duration.
    pub kernel_ns: u64,
    /// The spread of their durations.
    pub kernel_duration: Option<Quantiles>,
    /// Their mean duration.
    pub kernel_mean_ns: Option<u64>,
    /// The sum of [`Device::busy_ns`].
    pub busy_ns: u64,
    /// The sum of [`Device::idle_ns`].
    pub idle_ns: u64,
    /// The sum of [`Device::unobserved_ns`].
    pub unobserved_ns: u64,
    /// As [`Device::busy_share`], over all GPUs.
    pub busy_share: Option<f64>,
    /// The time that threads were blocked on a GPU.
    pub wait_ns: u64,
    /// GPU time that has no stack.
    pub unattributed_ns: u64,
    /// GPU time that was weighted, or has an inferred stack.
    pub estimated_ns: u64,
    /// Launches that have no GPU record.
    pub untimed_launches: u64,
    /// GPU operations that were lost.
    pub lost_operations: u64,
    /// Their share of all that the selected processes ran.
    pub lost_share: f64,
    /// Whether kernels were weighted.
    pub estimated: bool,
}

/// One run of `gpufl record` or `gpufl agent`.
#[derive(Debug, Serialize)]
pub struct Recording {
    /// Its UUID.
    pub recording_id: String,
    /// The host's name.
    pub host: String,
    /// When it began, in RFC 3339.
    pub start: String,
    /// The command that made it.
    pub mode: String,
    /// The version that made it.
    pub gpufl_version: String,
    /// The settings that it was made with.
    pub settings: Labels,
}

/// One process's totals.
#[derive(Debug, Serialize)]
pub struct Process {
    /// Which process.
    #[serde(flatten)]
    pub process_ref: ProcessRef,
    /// Its stored labels.
    pub labels: Labels,
    /// The durations of its GPU operations.
    pub gpu_time_ns: u64,
    /// The idle time that is charged to it.
    pub idle_ns: u64,
    /// How many kernels and graphs it launched.
    pub launches: u64,
    /// How long it was traced.
    pub traced_ns: u64,
    /// Whether it rests on weighted events or inferred stacks.
    pub estimated: bool,
}

/// The totals of the events that share the values of some labels.
#[derive(Debug, Serialize)]
pub struct Group {
    /// Those values.
    pub labels: Labels,
    /// The durations of its GPU operations.
    pub gpu_time_ns: u64,
    /// The idle time that is charged to it.
    pub idle_ns: u64,
    /// The time that its threads were blocked on a GPU.
    pub wait_ns: u64,
    /// How many kernels and graphs it launched.
    pub launches: u64,
    /// How much it copied.
    pub transfer_bytes: u64,
    /// The operation with the most GPU time.
    pub top_operation: Option<Arc<str>>,
    /// Whether it rests on weighted events or inferred stacks.
    pub estimated: bool,
}

/// All the executions of one kernel.
#[derive(Debug, Serialize)]
pub struct Kernel {
    /// Its demangled name.
    pub name: Arc<str>,
    /// That name without parameters and most template arguments.
    pub short_name: String,
    /// How many times it ran.
    pub count: u64,
    /// Its total duration.
    pub total_ns: u64,
    /// Its mean duration.
    pub mean_ns: Option<u64>,
    /// The spread of its durations.
    pub duration: Option<Quantiles>,
    /// The ways in which it was launched.
    pub configurations: Vec<Configuration>,
    /// Whether it ran patched or replayed, which changes its duration.
    pub instrumented: bool,
    /// Whether it rests on weighted events or inferred stacks.
    pub estimated: bool,
}

/// One way in which a kernel was launched on one GPU.
#[derive(Debug, Serialize)]
pub struct Configuration {
    /// The GPU's UUID.
    pub device_uuid: Option<Arc<str>>,
    /// How many times it ran this way.
    pub count: u64,
    /// Their total duration.
    pub total_ns: u64,
    /// Blocks in each dimension.
    pub grid: [u32; 3],
    /// A block's threads in each dimension.
    pub block: [u32; 3],
    /// Registers per thread.
    pub registers: u32,
    /// Shared memory per block that the kernel declares.
    pub static_shared_bytes: u32,
    /// Shared memory per block that the launch adds.
    pub dynamic_shared_bytes: u32,
    /// Local memory per thread.
    pub local_bytes: u32,
    /// The theoretical occupancy, if the GPU's limits are known.
    pub occupancy: Option<Occupancy>,
}

/// A source line's part of a profile.
#[derive(Debug, Serialize)]
pub struct Line {
    /// The line.
    pub source: SourceLine,
    /// The kernel with the most time here, the driver function that waited, or the cause of idling.
    pub operation: Arc<str>,
    /// How many operations, waits or gaps.
    pub count: u64,
    /// Their total duration.
    pub total_ns: u64,
    /// Whether it rests on weighted events or inferred stacks.
    pub estimated: bool,
}

/// A source line's launches.
#[derive(Debug, Serialize)]
pub struct Launches {
    /// The line.
    pub source: SourceLine,
    /// How many.
    pub count: u64,
    /// Whether it rests on weighted events or inferred stacks.
    pub estimated: bool,
}

/// The GPU time of one operation that was launched from one stack.
#[derive(Debug, Serialize)]
pub struct Stack {
    /// The process's name.
    pub process: Arc<str>,
    /// From root to leaf.
    pub frames: Vec<String>,
    /// The frames themselves, which the JSON leaves out.
    #[serde(skip)]
    pub stack: gpufl_store::Stack,
    /// The kernel, copy or memset.
    pub operation: Option<Arc<str>>,
    /// How many times it ran.
    pub count: u64,
    /// Its total duration.
    pub total_ns: u64,
    /// Whether it rests on weighted events or inferred stacks.
    pub estimated: bool,
}

/// All the NVTX ranges of one name.
#[derive(Debug, Default, Serialize)]
pub struct Range {
    /// The name, followed by `@domain` outside the default domain.
    pub name: String,
    /// How many times it was opened.
    pub count: u64,
    /// For how long it was open.
    pub wall_ns: u64,
    /// The GPU time of the work that was launched inside it.
    pub total_ns: u64,
    /// The part of that which was launched in no deeper range.
    pub self_ns: u64,
    /// How many GPU operations were launched inside it.
    pub operations: u64,
    /// The idle time that is charged to code inside it.
    pub idle_ns: u64,
    /// Whether it rests on weighted events or inferred stacks.
    pub estimated: bool,
}

/// The copies in one direction between two kinds of memory, or the memsets.
#[derive(Debug, Serialize)]
pub struct Transfer {
    /// The direction, as it is named in stacks.
    pub operation: Arc<str>,
    /// The kind of memory that was read.
    pub source_memory: Option<Arc<str>>,
    /// The kind that was written.
    pub destination_memory: Option<Arc<str>>,
    /// The line with the most time.
    pub source: SourceLine,
    /// How many there were.
    pub count: u64,
    /// How much they moved.
    pub bytes: u64,
    /// Their total duration.
    pub total_ns: u64,
    /// Their bandwidth while they ran.
    pub bytes_per_second: Option<f64>,
    /// Whether it rests on weighted events or inferred stacks.
    pub estimated: bool,
}

/// A source line's allocations, or its frees, of one kind of memory.
#[derive(Debug, Serialize)]
pub struct Allocation {
    /// The line.
    pub source: SourceLine,
    /// The kind of memory.
    pub memory: Option<Arc<str>>,
    /// Whether the calls freed it.
    pub freed: bool,
    /// False for frees whose allocations were not seen. They have a row of their own, with 0 `bytes`.
    pub size_known: bool,
    /// How many calls.
    pub count: u64,
    /// Their total size.
    pub bytes: u64,
    /// The CPU time that they took.
    pub total_ns: u64,
    /// Whether it rests on weighted events or inferred stacks.
    pub estimated: bool,
}

/// A process that ran NCCL collectives, on one of its GPUs.
#[derive(Debug, Serialize)]
pub struct Rank {
    /// Its `job_id` label.
    pub job_id: Option<String>,
    /// Its `rank` label, or else its rank in its largest communicator.
    pub rank: Option<String>,
    /// Which process.
    #[serde(flatten)]
    pub process_ref: ProcessRef,
    /// The GPU's UUID.
    pub device_uuid: Arc<str>,
    /// The time in which it ran other kernels.
    pub compute_ns: u64,
    /// The time in which it ran collectives.
    pub collective_ns: u64,
    /// The time in which it ran both.
    pub overlap_ns: u64,
    /// How many collectives it ran.
    pub collectives: u64,
}

/// The time that one process spent in one state of tracing.
#[derive(Debug, Serialize)]
pub struct Coverage {
    /// Which process.
    #[serde(flatten)]
    pub process_ref: ProcessRef,
    /// The state, as it is stored.
    pub state: String,
    /// Why it was in that state.
    pub detail: Option<String>,
    /// For how long.
    pub total_ns: u64,
}

impl Coverage {
    /// Whether the process was traced throughout this time.
    pub fn is_traced(&self) -> bool {
        self.state == TRACED
    }

    /// Whether this state is a reason why some of the process's work is not in the recording.
    pub fn explains_missing_work(&self) -> bool {
        let state = self.state.as_str();
        state != TRACED && state != WINDOW && !EXPECTED_UNTRACED.contains(&state)
    }
}
