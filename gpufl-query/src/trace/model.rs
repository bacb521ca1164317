//! What a timeline shows.

use std::sync::Arc;

use crate::Sample;
use crate::math::intervals::Span;
use crate::source::ProcessRef;
use crate::steps::{LoopKind, Phase};

/// The steps and phases of the selected time, with the single events of some of it.
#[derive(Debug)]
pub struct Trace {
    /// The selected time that has events.
    pub span: Span,
    /// The instant that `--since +0s` stands for.
    pub recording_start: i64,
    /// Those with GPU work first, and those in order of rank.
    pub processes: Vec<Process>,
    /// The heaviest first.
    pub loops: Vec<Loop>,
    /// In order of start.
    pub events: Vec<Event>,
    /// In order of start.
    pub gaps: Vec<Gap>,
    /// The stacks and operations that events and gaps refer to, each with its sum over them.
    pub sites: Vec<Sample>,
}

/// A process that has selected events.
#[derive(Debug)]
pub struct Process {
    /// Which it is.
    pub process_ref: ProcessRef,
    /// Its rank in its job.
    pub rank: Option<String>,
    /// When it started.
    pub start: i64,
    /// The UUIDs of the GPUs that it used.
    pub devices: Vec<Arc<str>>,
    /// In order. It has none if it has no steady state.
    pub phases: Vec<(Span, Phase)>,
    /// The times for which the trace has all of its events and gaps.
    pub detailed: Vec<Span>,
}

/// One loop, with every process of a job that runs it.
#[derive(Debug)]
pub struct Loop {
    /// What a turn of it is.
    pub kind: LoopKind,
    /// By process, and then in order.
    pub steps: Vec<Step>,
    /// If above one, `steps` has only the longest of each run of this many, and those named below.
    pub stride: usize,
    /// The index in `steps` of a steady step of median length.
    pub typical: usize,
    /// Those of the longest steps and of the longest steady one, with the longest first.
    pub slowest: Vec<usize>,
}

/// One turn of a loop.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    /// An index into [`Trace::processes`].
    pub process: usize,
    /// Its place among the whole steps of that process, from zero.
    pub number: usize,
    /// Its time on the GPU.
    pub span: Span,
    /// The time in which a GPU ran its work.
    pub busy_ns: u64,
    /// The part of that in collectives. It is measured only in loops of several processes.
    pub collective_ns: u64,
    /// Its kernels and copies.
    pub operations: u64,
    /// The phase that it counts in.
    pub phase: Phase,
}

/// Something that a thread or a GPU did.
#[derive(Clone, Debug)]
pub struct Event {
    /// An index into [`Trace::processes`].
    pub process: usize,
    /// When it ran. A CPU sample lasts for its period.
    pub span: Span,
    /// The thread, which for GPU work is the one that launched it.
    pub tid: Option<u32>,
    /// An index into [`Trace::sites`]. That of a range has no stack, and its name as the operation.
    pub site: usize,
    /// The UUID of the GPU that ran it.
    pub device: Option<Arc<str>>,
    /// What it was.
    pub kind: EventKind,
}

/// What an event was.
#[derive(Clone, Copy, Debug)]
pub enum EventKind {
    /// A kernel, a copy or a graph on a GPU.
    Work {
        /// CUPTI's id of its stream.
        stream: u32,
        /// When its launch began.
        launched: Option<i64>,
        /// A kernel's grid and block.
        shape: Option<[[u32; 3]; 2]>,
        /// A copy's size.
        bytes: Option<u64>,
    },
    /// A call that blocked its thread on a GPU.
    Wait,
    /// An allocation, or a launch that has no GPU record.
    Call,
    /// A CPU sample.
    Sample,
    /// An NVTX range or mark.
    Range,
}

/// One stretch of a GPU's idle time.
#[derive(Debug)]
pub struct Gap {
    /// The process that it is charged to, as an index into [`Trace::processes`].
    pub process: usize,
    /// The GPU's UUID.
    pub device: Option<Arc<str>>,
    /// When it was.
    pub span: Span,
    /// Indices into [`Trace::sites`], whose operations are causes, each with its time. The
    /// greatest comes first.
    pub causes: Vec<(usize, u64)>,
}
