//! The kinds of finding, with their thresholds and their advice.

use serde::Serialize;

use crate::frames::SourceLine;
use crate::units::share;

/// Less than this is not worth anyone's time, whatever its share.
const MIN_AT_STAKE_NS: u64 = 5_000_000;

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
}

impl FindingKind {
    /// The share of a job's time that must be at stake.
    fn least_share(self) -> f64 {
        match self {
            Self::WaitInLoop | Self::PageableCopies | Self::StarvedInput => 0.05,
            Self::SlowHostCode | Self::SmallGrid | Self::Straggler | Self::Throttling => 0.10,
            Self::LaunchBound => 0.15,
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
        }
    }

    fn advice(self) -> &'static str {
        match self {
            Self::LaunchBound => {
                "Launch fewer, larger kernels: capture the loop in a CUDA graph, fuse it (torch.compile), or raise the batch size."
            }
            Self::WaitInLoop => {
                "Keep the value on the GPU and read it every so many steps. In PyTorch, .item(), .cpu(), print and `if tensor` all wait."
            }
            Self::PageableCopies => {
                "Copy through pinned memory (pin_memory=True and non_blocking=True, or cudaMallocHost), on a stream of its own."
            }
            Self::StarvedInput => {
                "Prepare the next batch while the GPU works: add loader workers, prefetch, or move preprocessing to the GPU."
            }
            Self::SlowHostCode => {
                "Speed up the host code that runs before this line, or move it to another thread. The gpu-idle flame graph shows it."
            }
            Self::SmallGrid => {
                "Split the work over more blocks, batch several launches into one, or run them on several streams."
            }
            Self::Straggler => {
                "Even out the work, or check this rank's GPU, CPU and input. `gpufl diff` with --a-match and --b-match compares it with the rest."
            }
            Self::Throttling => {
                "Check the cooling and the power limit (nvidia-smi -q -d PERFORMANCE,POWER,TEMPERATURE)."
            }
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
    /// The line to change.
    pub source: Option<SourceLine>,
    /// What was measured.
    pub evidence: String,
    /// How to fix it.
    pub advice: &'static str,
}

impl Finding {
    /// A finding, if enough of `whole_ns` is at stake.
    pub(super) fn if_significant(
        kind: FindingKind,
        at_stake_ns: u64,
        whole_ns: u64,
        source: Option<SourceLine>,
        evidence: String,
    ) -> Option<Self> {
        let share = share(at_stake_ns, whole_ns).min(1.0);
        let (title, advice) = (kind.title(), kind.advice());
        (at_stake_ns >= MIN_AT_STAKE_NS && share >= kind.least_share()).then_some(Self {
            kind,
            title,
            at_stake_ns,
            share,
            source,
            evidence,
            advice,
        })
    }
}
