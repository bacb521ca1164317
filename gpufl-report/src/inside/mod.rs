//! What happened inside kernels: stalls, divergence, coalescing and counters. These are fields of
//! the JSON report, so their names are fixed.

mod advice;
pub mod outline;
mod read;

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Serialize;

pub use self::read::read;
use crate::frames::SourceLine;

/// Each list has the greatest first.
#[derive(Clone, Debug, Default, Serialize)]
pub struct InsideKernels {
    /// Why an engine could not run.
    pub troubles: Vec<Trouble>,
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

#[derive(Clone, Debug, Serialize)]
pub struct Trouble {
    pub engine: String,
    pub detail: String,
}

#[derive(Clone, Debug, Serialize)]
pub struct Stalls {
    pub kernel: Arc<str>,
    pub source: Option<SourceLine>,
    pub samples: u64,
    pub reasons: Vec<Reason>,
    pub suggestion: String,
}

#[derive(Clone, Debug, Serialize)]
pub struct Reason {
    pub reason: Arc<str>,
    pub samples: u64,
}

#[derive(Clone, Debug, Serialize)]
pub struct Instructions {
    pub kernel: Arc<str>,
    pub source: Option<SourceLine>,
    pub instructions: u64,
    pub thread_instructions: u64,
    /// The mean share of a warp's lanes that were active.
    pub active_share: f64,
    pub sectors: u64,
    pub ideal_sectors: u64,
    pub excess_sectors: u64,
    pub divergence_suggestion: Option<String>,
    pub coalescing_suggestion: Option<String>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Counters {
    /// The kernel, or the range's path.
    pub name: Arc<str>,
    /// How many launches were measured.
    pub launches: u64,
    pub total_ns: u64,
    /// A `.sum` is the total of those launches. Any other is their mean, weighted by duration.
    pub metrics: BTreeMap<Arc<str>, f64>,
    pub suggestion: Option<String>,
}

impl InsideKernels {
    /// The kernels that ran patched or replayed.
    pub fn instrumented(&self) -> foldhash::HashSet<&str> {
        let patched = self.instructions.iter().map(|row| &*row.kernel);
        patched
            .chain(self.counters.iter().map(|row| &*row.name))
            .collect()
    }

    pub fn notes(&self) -> Vec<String> {
        let troubles = self.troubles.iter().map(|trouble| {
            format!(
                "--{} was off: {}.",
                trouble.engine.replace('_', "-"),
                trouble.detail
            )
        });
        let marked = (!self.instrumented().is_empty()).then(|| {
            "Kernels marked [instrumented] ran patched or replayed. Their durations, and the idle time and findings around them, are not those of a plain run.".into()
        });
        troubles.chain(marked).collect()
    }
}
