//! The report as data. These are the JSON report's fields, so their names are fixed.

use std::collections::BTreeMap;
use std::sync::Arc;

use gpufl_store::Labels;
use serde::Serialize;

use crate::findings::Finding;
use crate::frames::SourceLine;
use crate::inside::InsideKernels;
use crate::math::occupancy::Occupancy;
use crate::math::sketch::Sketch;

/// It rises when a field changes its meaning or goes.
pub const FORMAT_VERSION: u32 = 1;

#[derive(Debug, Serialize)]
pub struct Report {
    pub format_version: u32,
    pub start: String,
    pub end: String,
    pub wall_ns: u64,
    pub filters: Vec<String>,
    pub findings: Vec<Finding>,
    pub notes: Vec<String>,
    pub totals: Overall,
    pub recordings: Vec<Recording>,
    pub processes: Vec<Process>,
    pub devices: Vec<Device>,
    pub groups: Vec<Group>,
    pub kernels: Vec<Kernel>,
    pub lines: Vec<Line>,
    pub stacks: Vec<Stack>,
    pub ranges: Vec<Range>,
    pub idle: Vec<Line>,
    pub transfers: Vec<Transfer>,
    pub waits: Vec<Line>,
    pub allocations: Vec<Allocation>,
    /// By source line, for launches that have no GPU record.
    pub untimed_launches: Vec<Launches>,
    pub ranks: Vec<Rank>,
    pub inside_kernels: InsideKernels,
    pub coverage: Vec<Coverage>,
    pub losses: BTreeMap<String, u64>,
}

#[derive(Debug, Serialize)]
pub struct Overall {
    pub gpu_time_ns: u64,
    pub kernel_count: u64,
    pub kernel_ns: u64,
    pub kernel_duration: Option<Quantiles>,
    pub kernel_mean_ns: Option<u64>,
    pub busy_ns: u64,
    pub idle_ns: u64,
    pub unobserved_ns: u64,
    pub wait_ns: u64,
    pub unattributed_ns: u64,
    pub estimated_ns: u64,
    pub untimed_launches: u64,
    /// GPU operations that were lost, and their share of all that the selected processes ran.
    pub lost_operations: u64,
    pub lost_share: f64,
    /// Whether kernels were thinned.
    pub estimated: bool,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Quantiles {
    pub min_ns: u64,
    pub median_ns: u64,
    pub p90_ns: u64,
    pub p99_ns: u64,
    pub max_ns: u64,
}

impl Quantiles {
    pub fn of(sketch: &Sketch) -> Option<Self> {
        let (min_ns, max_ns) = sketch.extremes()?;
        let [median_ns, p90_ns, p99_ns] =
            [0.5, 0.9, 0.99].map(|q| sketch.quantile(q).unwrap_or(max_ns));
        Some(Self {
            min_ns,
            median_ns,
            p90_ns,
            p99_ns,
            max_ns,
        })
    }
}

#[derive(Debug, Serialize)]
pub struct Recording {
    pub recording_id: String,
    pub host: String,
    pub start: String,
    pub mode: String,
    pub gpufl_version: String,
    pub settings: Labels,
}

/// Which process something is about.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Who {
    pub host: String,
    pub pid: u32,
    pub process: String,
}

#[derive(Debug, Serialize)]
pub struct Process {
    #[serde(flatten)]
    pub who: Who,
    pub labels: Labels,
    pub gpu_time_ns: u64,
    pub idle_ns: u64,
    pub launches: u64,
    pub traced_ns: u64,
    pub estimated: bool,
}

#[derive(Debug, Serialize)]
pub struct Device {
    /// As much of the UUID as tells it from the others.
    pub name: String,
    pub device_uuid: Arc<str>,
    pub model: String,
    pub host: String,
    pub busy_ns: u64,
    pub idle_ns: u64,
    pub unobserved_ns: u64,
    pub busy_share: f64,
    pub selected_busy_ns: u64,
    pub queue_delay: Option<Quantiles>,
    #[serde(flatten)]
    pub readings: Readings,
    pub estimated: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Readings {
    pub mean_power_watts: Option<f64>,
    pub max_power_watts: Option<f64>,
    pub energy_joules: Option<f64>,
    pub max_memory_used_bytes: Option<u64>,
    pub max_temperature_celsius: Option<u32>,
    pub throttled_ns: Option<u64>,
    /// Nanoseconds by reason.
    pub throttle_reasons: BTreeMap<String, u64>,
}

#[derive(Debug, Serialize)]
pub struct Group {
    pub labels: Labels,
    pub gpu_time_ns: u64,
    pub idle_ns: u64,
    pub wait_ns: u64,
    pub launches: u64,
    pub transfer_bytes: u64,
    pub top_operation: Option<Arc<str>>,
    pub estimated: bool,
}

#[derive(Debug, Serialize)]
pub struct Kernel {
    pub name: Arc<str>,
    pub short_name: String,
    pub count: u64,
    pub total_ns: u64,
    pub mean_ns: Option<u64>,
    pub duration: Option<Quantiles>,
    /// Those with the most time come first.
    pub configurations: Vec<Configuration>,
    /// Whether it ran patched or replayed, which changes its duration.
    pub instrumented: bool,
    pub estimated: bool,
}

#[derive(Debug, Serialize)]
pub struct Configuration {
    pub device_uuid: Option<Arc<str>>,
    pub count: u64,
    pub total_ns: u64,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub registers: u32,
    pub static_shared_bytes: u32,
    pub dynamic_shared_bytes: u32,
    pub local_bytes: u32,
    pub occupancy: Option<Occupancy>,
}

/// A source line's part of a profile.
#[derive(Debug, Serialize)]
pub struct Line {
    pub source: SourceLine,
    /// The kernel with the most time here, the driver function that waited, or the cause of idling.
    pub operation: Arc<str>,
    pub count: u64,
    pub total_ns: u64,
    pub estimated: bool,
}

#[derive(Debug, Serialize)]
pub struct Launches {
    pub source: SourceLine,
    pub count: u64,
    pub estimated: bool,
}

#[derive(Debug, Serialize)]
pub struct Stack {
    pub process: Arc<str>,
    /// From root to leaf.
    pub frames: Vec<String>,
    /// Each with whether it is a marker or the user's own code.
    #[serde(skip)]
    pub short_frames: Vec<(String, bool)>,
    pub operation: Option<Arc<str>>,
    pub count: u64,
    pub total_ns: u64,
    pub estimated: bool,
}

#[derive(Debug, Default, Serialize)]
pub struct Range {
    pub name: String,
    /// How many times it was opened, and for how long.
    pub count: u64,
    pub wall_ns: u64,
    /// The GPU work that was launched inside it, and in no deeper range.
    pub total_ns: u64,
    pub self_ns: u64,
    pub operations: u64,
    pub idle_ns: u64,
    pub estimated: bool,
}

#[derive(Debug, Serialize)]
pub struct Transfer {
    pub operation: Arc<str>,
    pub source_memory: Option<Arc<str>>,
    pub destination_memory: Option<Arc<str>>,
    /// The line with the most time.
    pub source: SourceLine,
    pub count: u64,
    pub bytes: u64,
    pub total_ns: u64,
    pub bytes_per_second: Option<f64>,
    pub estimated: bool,
}

#[derive(Debug, Serialize)]
pub struct Allocation {
    pub source: SourceLine,
    pub memory: Option<Arc<str>>,
    pub freed: bool,
    pub count: u64,
    pub bytes: u64,
    pub total_ns: u64,
    pub estimated: bool,
}

#[derive(Debug, Serialize)]
pub struct Rank {
    pub job_id: Option<String>,
    pub rank: Option<String>,
    #[serde(flatten)]
    pub who: Who,
    pub device_uuid: Arc<str>,
    pub compute_ns: u64,
    pub collective_ns: u64,
    pub overlap_ns: u64,
    pub collectives: u64,
}

#[derive(Debug, Serialize)]
pub struct Coverage {
    #[serde(flatten)]
    pub who: Who,
    pub state: String,
    pub detail: Option<String>,
    pub total_ns: u64,
}
