//! The results of the engines that look inside kernels.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Serialize;

use super::advice::{DRAM, DRAM_READ, DRAM_WRITTEN, L1, L2, OCCUPANCY, SM, TENSOR};
use crate::frames::SourceLine;

/// What happened inside kernels. Each list has the greatest first.
#[derive(Clone, Debug, Default, Serialize)]
pub struct InsideKernels {
    /// Why an engine could not run.
    pub troubles: Vec<EngineFailure>,
    /// By kernel.
    pub stalls: Vec<Stalls>,
    /// The same by source line, where there is one.
    pub hot_lines: Vec<Stalls>,
    /// By kernel.
    pub instructions: Vec<Instructions>,
    /// The same by source line, where there is one.
    pub instruction_lines: Vec<Instructions>,
    /// By kernel.
    pub counters: Vec<Counters>,
    /// By NVTX range, with those inside it.
    pub range_counters: Vec<Counters>,
}

/// An engine that was asked for and could not run.
#[derive(Clone, Debug, Serialize)]
pub struct EngineFailure {
    /// Which one.
    pub engine: String,
    /// Why not.
    pub detail: String,
}

/// The PC samples of a kernel, or of one line in it.
#[derive(Clone, Debug, Serialize)]
pub struct Stalls {
    /// The kernel's full name.
    pub kernel: Arc<str>,
    /// The line, or `None` for the whole kernel.
    pub source: Option<SourceLine>,
    /// How many there were.
    pub samples: u64,
    /// The same by stall reason.
    pub reasons: Vec<Reason>,
    /// What the main reason means.
    pub suggestion: String,
}

/// The samples that found a warp stalled for one reason.
#[derive(Clone, Debug, Serialize)]
pub struct Reason {
    /// NVIDIA's name for it.
    pub reason: Arc<str>,
    /// How many there were.
    pub samples: u64,
}

/// The instructions that a kernel executed, or one line in it.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Instructions {
    /// The kernel's full name.
    pub kernel: Arc<str>,
    /// The line, or `None` for the whole kernel.
    pub source: Option<SourceLine>,
    /// Counted once for each warp.
    pub instructions: u64,
    /// Counted once for each active thread.
    pub thread_instructions: u64,
    /// The mean share of a warp's lanes that were active.
    pub active_share: f64,
    /// The sectors of global memory that they accessed.
    pub sectors: u64,
    /// How many fully coalesced accesses would have needed.
    pub ideal_sectors: u64,
    /// How many were beyond that.
    pub excess_sectors: u64,
    /// Advice, if many lanes were inactive.
    pub divergence_suggestion: Option<String>,
    /// Advice, if many sectors were excess.
    pub coalescing_suggestion: Option<String>,
}

/// The hardware counters of a kernel, or of an NVTX range.
#[derive(Clone, Debug, Serialize)]
pub struct Counters {
    /// The kernel, or the range's path.
    pub name: Arc<str>,
    /// How many launches were measured.
    pub launches: u64,
    /// Their total duration.
    pub total_ns: u64,
    /// A `.sum` is the total of those launches. Any other is their mean, weighted by duration.
    pub metrics: BTreeMap<Arc<str>, f64>,
    /// What limits them, if the metrics show it.
    pub suggestion: Option<String>,
}

impl Counters {
    /// The metrics that are measured by default: SM and DRAM throughput, occupancy, the hit rates of
    /// L1 and L2, tensor core activity, and bytes read and written.
    pub const STANDARD: [&str; 8] = [SM, DRAM, OCCUPANCY, L1, L2, TENSOR, DRAM_READ, DRAM_WRITTEN];
}

impl InsideKernels {
    /// The kernels that ran patched or replayed.
    pub(crate) fn instrumented(&self) -> foldhash::HashSet<&str> {
        let patched = self.instructions.iter().map(|row| &*row.kernel);
        patched
            .chain(self.counters.iter().map(|row| &*row.name))
            .collect()
    }

    pub(crate) fn notes(&self) -> Vec<String> {
        let failures = self.troubles.iter().map(|failure| {
            format!(
                "--{} was off: {}.",
                failure.engine.replace('_', "-"),
                failure.detail
            )
        });
        let marked = (!self.instrumented().is_empty()).then(|| {
            "Kernels marked [instrumented] ran patched or replayed. Their durations, and the idle time and findings around them, are not those of a plain run.".into()
        });
        failures.chain(marked).collect()
    }
}
