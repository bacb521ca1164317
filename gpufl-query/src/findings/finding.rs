//! The kinds of finding, with their thresholds.

use std::collections::BTreeSet;

use gpufl_store::ProcessId;
use serde::Serialize;

use crate::frames::SourceLine;

/// A pattern that wastes GPU time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum FindingKind {
    /// Kernels end sooner than the host can launch the next.
    LaunchBound,
    /// A loop waits for the GPU, which empties its queue.
    WaitInLoop,
    /// Large copies go through pageable memory.
    PageableCopies,
    /// The GPU waits for each batch of input.
    StarvedInput,
    /// The GPU waits for other host code.
    SlowHostCode,
    /// A kernel runs alone with fewer blocks than half the SMs.
    SmallGrid,
    /// The other ranks wait for one in their collectives.
    Straggler,
    /// The GPU's clocks were held down while it worked.
    Throttling,
    /// Matrix products run in fp32, on a GPU that has tensor cores.
    NoTensorCores,
    /// cuDNN converts tensors between NCHW and NHWC around convolutions.
    LayoutTransposes,
    /// A data loader stops its workers and starts new ones.
    LoaderRestarts,
    /// A compiler runs again after the first steps.
    Compiling,
    /// Something, such as a checkpoint, holds up a few steps.
    Stall,
}

impl FindingKind {
    /// The share of a job's time that must be at stake.
    fn least_share(self) -> f64 {
        use FindingKind::*;
        match self {
            WaitInLoop | PageableCopies | StarvedInput | LayoutTransposes | LoaderRestarts => 0.05,
            Compiling | Stall => 0.05,
            SlowHostCode | SmallGrid | Straggler | Throttling | NoTensorCores => 0.10,
            LaunchBound => 0.15,
        }
    }

    fn title(self) -> &'static str {
        match self {
            Self::LaunchBound => "Launch-bound loop",
            Self::WaitInLoop => "Wait in a hot loop",
            Self::PageableCopies => "Pageable copies",
            Self::StarvedInput => "Starved input pipeline",
            Self::SlowHostCode => "Slow host code between launches",
            Self::SmallGrid => "Grid too small for the GPU",
            Self::Straggler => "Straggling rank",
            Self::Throttling => "Throttling",
            Self::NoTensorCores => "Matrix products without tensor cores",
            Self::LayoutTransposes => "Layout transposes around convolutions",
            Self::LoaderRestarts => "Loader workers restart",
            Self::Compiling => "Compiling and tuning",
            Self::Stall => "Stall",
        }
    }
}

/// Something that is worth changing.
#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    /// Which pattern it is.
    pub kind: FindingKind,
    /// The pattern's name, for people.
    pub title: &'static str,
    /// The most GPU time that fixing it could win.
    pub at_stake_ns: u64,
    /// The same, as a share of the running time of the processes concerned.
    pub share: f64,
    /// That share of a mean step. A one-off cost has none, and nor has a program without steps.
    pub per_step_ns: Option<u64>,
    /// Whether it would cost no more if the job ran for longer.
    pub one_off: bool,
    /// The steps at which a stall, a restart or a new round of compiling began, counted from zero.
    pub steps: Vec<usize>,
    /// The line at which it shows.
    pub source: Option<SourceLine>,
    /// What was measured.
    pub evidence: String,
    /// How to fix it, and where.
    pub advice: String,
}

/// What a rule has found, before it is weighed against the rest.
#[derive(Debug)]
pub(super) struct Candidate {
    pub kind: FindingKind,
    pub title: &'static str,
    pub at_stake_ns: u64,
    /// The time that it is a part of.
    pub whole_ns: u64,
    pub least_share: f64,
    pub processes: BTreeSet<ProcessId>,
    pub one_off: bool,
    pub steps: Vec<usize>,
    pub source: Option<SourceLine>,
    pub evidence: String,
    pub advice: String,
}

impl Candidate {
    /// One with no line and no text yet.
    pub fn new(kind: FindingKind, at_stake_ns: u64, whole_ns: u64) -> Self {
        Self {
            kind,
            title: kind.title(),
            at_stake_ns,
            whole_ns,
            least_share: kind.least_share(),
            processes: BTreeSet::new(),
            one_off: false,
            steps: Vec::new(),
            source: None,
            evidence: String::new(),
            advice: String::new(),
        }
    }

    /// Whether this alone is enough to report, and is at the line of `other`.
    pub fn explains(&self, other: &Self) -> bool {
        self.source == other.source && self.is_significant_in(self.whole_ns)
    }

    pub fn is_significant_in(&self, whole_ns: u64) -> bool {
        /// Less than this is not worth anyone's time, whatever its share.
        const MIN_AT_STAKE_NS: u64 = 5_000_000;
        self.at_stake_ns >= MIN_AT_STAKE_NS
            && crate::units::share(self.at_stake_ns, whole_ns) >= self.least_share
    }
}
