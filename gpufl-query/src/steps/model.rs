//! Loops, their steps, and the phases of a process.

use gpufl_store::ProcessId;
use regex::Regex;
use serde::Serialize;

use crate::frames::SourceLine;
use crate::launches::Activity;
use crate::math::intervals::Span;
use crate::math::sums::total;
use crate::source::Origin;

/// What the user says occurs once in each step.
#[derive(Clone, Debug)]
pub enum Marker {
    /// An NVTX range of this name.
    Range(String),
    /// A kernel that matches.
    Kernel(Regex),
}

/// What one turn of a loop is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum LoopKind {
    /// A step with a backward pass or an optimizer.
    Training,
    /// A step that runs a model forward only.
    Inference,
    /// A prefill and its decode steps.
    Request,
    /// The start of a request, up to its first token.
    Prefill,
    /// Each later token.
    Decode,
    /// A step of any other program.
    Other,
}

impl LoopKind {
    /// What one turn of a loop is called.
    pub fn noun(self) -> &'static str {
        match self {
            Self::Training => "training step",
            Self::Inference => "inference step",
            Self::Request => "request",
            Self::Prefill => "prefill",
            Self::Decode => "decode step",
            Self::Other => "step",
        }
    }

    /// Whether a turn begins with its first launch, since the time before it is a wait for a request.
    pub(crate) fn is_timed_alone(self) -> bool {
        matches!(self, Self::Request | Self::Prefill)
    }
}

/// What a process is doing for a stretch of time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// The time before the first step, and the steps that warm up.
    StartUp,
    /// Compiling and tuning, at any time.
    Compiling,
    /// The usual steps, with the slow ones that recur.
    Steady,
    /// A step that something held up once.
    Stall,
    /// Time between loops, and steps that were not seen whole.
    Other,
    /// The time after the last step.
    Exit,
}

/// One turn of a loop.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    /// On the GPU: from the end of the step before it to the end of its own work. A request, a
    /// prefill, and a step with none before it begin with their first launch.
    pub span: Span,
    /// The time in which a GPU ran its work.
    pub busy_ns: u64,
    pub operations: u64,
    pub phase: Phase,
}

/// Where some time went.
#[derive(Clone, Debug)]
pub struct Cause {
    /// Whether the GPU was idle, and not running this line's work.
    pub is_idle: bool,
    pub activity: Option<Activity>,
    pub line: SourceLine,
    /// The heaviest stack. On the GPU, it has its operation too.
    pub origin: Origin,
    /// Whether CPU samples found the thread there. If not, that is the launch which ended the gaps.
    pub is_sampled: bool,
    /// In a slow step, this is the time beyond what a usual step spends there.
    pub ns: u64,
}

/// A step that took much longer than the usual one.
#[derive(Clone, Debug)]
pub struct SlowStep {
    /// An index into [`Loop::steps`].
    pub index: usize,
    /// Its time beyond the usual step's.
    pub excess_ns: u64,
    /// Whether other steps are slow for the same reason. It is then a part of the steady state.
    pub recurs: bool,
    /// The greatest first.
    pub causes: Vec<Cause>,
}

/// One loop of one process.
#[derive(Debug)]
pub struct Loop {
    pub process: ProcessId,
    pub kind: LoopKind,
    /// The NVTX range that marks its steps.
    pub range: Option<String>,
    /// The user's innermost function that holds the whole step, at the line with the most work.
    pub line: SourceLine,
    /// The whole steps, in order. There is at least one.
    pub steps: Vec<Step>,
    /// In order.
    pub slow: Vec<SlowStep>,
    /// Whether the process was traced in windows, so that these are only the steps that fitted in one.
    pub is_sampled: bool,
    /// Whether each step begins with its first launch, since the time before that is a wait for a request.
    pub is_apart: bool,
    /// Whether it only launches kernels from one line, which says little about what a unit of work is.
    pub is_bare: bool,
}

impl Loop {
    /// The steps of the steady state.
    pub fn steady(&self) -> impl Iterator<Item = &Step> + Clone {
        self.steps.iter().filter(|step| step.phase == Phase::Steady)
    }

    /// The steady steps, or all of them if none is.
    pub fn usual(&self) -> impl Iterator<Item = &Step> + Clone {
        let has_steady = self.steady().next().is_some();
        (self.steps.iter()).filter(move |step| !has_steady || step.phase == Phase::Steady)
    }

    /// The time that its steps would take if all were usual ones. Compiling does not make it heavy.
    pub fn weight_ns(&self) -> u64 {
        let usual_ns = total(self.usual().map(|step| step.span.ns()));
        (usual_ns / self.usual().count() as u64).saturating_mul(self.steps.len() as u64)
    }

    /// The time of all its steps.
    pub fn total_ns(&self) -> u64 {
        total(self.steps.iter().map(|step| step.span.ns()))
    }
}

/// A stretch of one process's time.
#[derive(Clone, Debug)]
pub struct Stretch {
    pub process: ProcessId,
    pub phase: Phase,
    pub span: Span,
    /// What its long gaps went to, with the greatest first. The steady state has none.
    pub causes: Vec<Cause>,
}
