//! The report's types for GPU memory.

use std::sync::Arc;

use serde::Serialize;

use crate::frames::SourceLine;
use crate::source::ProcessRef;

/// What PyTorch's allocator held.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Memory {
    /// One for each process and GPU, highest first.
    pub peaks: Vec<MemorySnapshot>,
    /// One for each process, GPU and line, latest first.
    pub out_of_memory: Vec<OutOfMemory>,
    /// What is missing from these, and how to get it.
    pub notes: Vec<String>,
}

/// The out-of-memory errors of one line, whether or not the program caught them.
#[derive(Clone, Debug, Serialize)]
pub struct OutOfMemory {
    /// How many there were.
    pub count: u64,
    /// The size that the last one asked for.
    pub requested_bytes: u64,
    /// The allocator at that one.
    #[serde(flatten)]
    pub snapshot: MemorySnapshot,
}

/// The allocator of one process and GPU, at one time.
#[derive(Clone, Debug, Serialize)]
pub struct MemorySnapshot {
    /// Which process.
    #[serde(flatten)]
    pub process_ref: ProcessRef,
    /// The GPU's number in the process, as in `cuda:0`.
    pub device_index: u32,
    /// The GPU's UUID, if the process ran anything on it.
    pub device_uuid: Option<Arc<str>>,
    /// The size of the GPU's memory.
    pub device_bytes: Option<u64>,
    /// When, in RFC 3339.
    pub time: String,
    #[serde(skip)]
    pub(super) time_ns: i64,
    /// The size of all blocks in use.
    pub allocated_bytes: u64,
    /// What the allocator held from the driver.
    pub reserved_bytes: u64,
    /// The line that failed to allocate, or that allocated last before the peak.
    pub source: SourceLine,
    /// The module that this line ran in.
    pub module: Option<Arc<str>>,
    /// The blocks in use, by the line that allocated them. It is empty without `--memory`.
    pub lines: Vec<MemoryLine>,
    /// The same blocks by their innermost module. It is empty if none has a module.
    pub modules: Vec<MemoryModule>,
}

/// The size of some blocks.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Held {
    /// Their total size.
    pub bytes: u64,
    /// The part of it that a backward pass allocated, such as gradients.
    pub backward_bytes: u64,
    /// The part of it that is estimated from a sample of the small blocks.
    pub estimated_bytes: u64,
}

/// The blocks that one line allocated.
#[derive(Clone, Debug, Serialize)]
pub struct MemoryLine {
    /// The line.
    pub source: SourceLine,
    /// Their size.
    #[serde(flatten)]
    pub held: Held,
}

/// The blocks that were allocated in one module, and in none below it.
#[derive(Clone, Debug, Serialize)]
pub struct MemoryModule {
    /// The module. It is `None` for what was allocated outside any, as parameters are.
    pub path: Option<Arc<str>>,
    /// Their size.
    #[serde(flatten)]
    pub held: Held,
}
