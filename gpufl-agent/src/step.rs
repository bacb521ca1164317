//! What tracking hands on. Once it has been inspected, nothing in it needs the process or the kernel any
//! more, so a test can make it up.

use std::sync::Arc;

use foldhash::HashMap;
use gpufl_abi::ring::{Blob, Content, Event};
use gpufl_abi::torch::Operands;
use gpufl_stacks::python::Interpreter;
use gpufl_stacks::{End, Frame};
use gpufl_store::{Labels, ProcessId};

use crate::clock::Epoch;
use crate::metrics::Reading;

/// One program run by one process. A reused pid gets a new key, and so does an exec.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ProcessKey(pub u64);

#[derive(Clone, Debug)]
pub struct Identity {
    pub id: ProcessId,
    pub pid: u32,
    pub name: String,
    pub start: u64,
    pub labels: Labels,
}

/// Where a process's Python objects can be read.
#[derive(Clone, Debug)]
pub struct Memory {
    pub pid: u32,
    pub task: u32,
    pub is_live: bool,
    pub python: Arc<Interpreter>,
    pub generation: u32,
}

/// An unwound stack.
#[derive(Debug)]
pub struct NativeStack {
    /// It is never reused. Zero stands for a stack that will not come again.
    pub id: u64,
    /// Leaf first.
    pub frames: Vec<Frame>,
    pub end: End,
}

impl NativeStack {
    /// A stack that is used once, and not cached.
    pub fn uncached(frames: Vec<Frame>, end: End) -> Arc<Self> {
        Arc::new(Self { id: 0, frames, end })
    }
}

#[derive(Debug)]
pub enum Item {
    /// It comes before anything else about the process.
    Started(Box<Identity>),
    Python(Arc<Interpreter>),
    /// A thread's id in the process's own PID namespace, and in ours.
    Thread {
        inner: u32,
        outer: u32,
    },
    /// The process could have launched in this time, and had no probes yet.
    Unattached {
        since: u64,
        until: u64,
    },
    /// Why the process has no GPU times, unless its shim says otherwise.
    Untraced {
        since: u64,
        state: &'static str,
        detail: String,
    },
    /// From now on, updates of its graphs are seen also while its shim does not trace.
    GraphsWatched,
    Blob(Blob, Box<[u8]>),
    Event {
        event: Event,
        native: Option<Arc<NativeStack>>,
        kernel_name: Option<Arc<str>>,
    },
    /// Where a thread stands that has stopped calling NCCL. It has no native stack if it was running.
    Snapshot {
        event: Box<Event>,
        native: Option<Arc<NativeStack>>,
    },
    /// A thread has entered one of PyTorch's matrix operators.
    Operands {
        tid: u32,
        time: u64,
        operands: Operands,
    },
    Batch {
        time: u64,
        bytes: Box<[u8]>,
    },
    Lost {
        reason: &'static str,
        count: u64,
    },
    /// Nothing more follows about the process.
    Ended {
        time: u64,
    },
}

impl Item {
    pub fn has_modules(&self) -> bool {
        matches!(self, Self::Blob(blob, _) if blob.header.content == Content::Modules as u32)
    }

    /// About how much memory it holds.
    pub fn bytes(&self) -> usize {
        size_of::<Self>()
            + match self {
                Self::Blob(_, bytes) | Self::Batch { bytes, .. } => bytes.len(),
                Self::Event {
                    native: Some(native),
                    ..
                }
                | Self::Snapshot {
                    native: Some(native),
                    ..
                } if native.id == 0 => size_of_val(&native.frames[..]),
                _ => 0,
            }
    }
}

/// One round of capture, tracked. Its times are by [`crate::clock::now`].
#[derive(Debug, Default)]
pub struct Step {
    pub now: u64,
    /// No event from before this time can follow. Timeouts go by it, and not by `now`.
    pub watermark: u64,
    /// Whether many later steps are waiting.
    pub behind: bool,
    pub epoch: Epoch,
    /// When the recording was told to stop.
    pub until: Option<u64>,
    pub items: Vec<(ProcessKey, Item)>,
    /// Of the Python processes that have items, until the step is inspected.
    pub memories: HashMap<ProcessKey, Memory>,
    /// Losses that belong to no process.
    pub losses: Vec<(&'static str, u64)>,
    pub readings: Vec<Reading>,
}

impl Step {
    /// About how much memory it holds.
    pub fn bytes(&self) -> usize {
        let items = self.items.iter().map(|(_, item)| item.bytes());
        size_of::<Self>() + items.sum::<usize>()
    }
}
