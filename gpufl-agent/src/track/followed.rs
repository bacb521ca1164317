//! What is kept only for a process that is being profiled.

use std::sync::Arc;

use foldhash::HashSet;
use gpufl_stacks::python::Interpreter;

use super::attach::ProcessProbes;
use super::kernel_names::KernelNames;
use super::known::KnownStacks;
use super::throttle::Throttle;

pub struct Followed {
    pub probes: ProcessProbes,
    pub known: KnownStacks,
    /// The generation before, which events in the ring may still name.
    pub previous: Option<KnownStacks>,
    pub blob_bytes: usize,
    /// When an unknown stack key may next make the shim forget its stacks.
    pub next_forget: u64,
    pub interpreter: Option<Arc<Interpreter>>,
    /// Whether the search for an interpreter is over.
    pub python_searched: bool,
    pub sampled: bool,
    /// Whether its metadata was read from the process itself, and not inherited.
    pub metadata_read: bool,
    /// The threads whose inner id has been sent. It is `None` in our own PID namespace.
    pub translated: Option<HashSet<u32>>,
    pub kernel_names: KernelNames,
    pub throttle: Throttle,
}

impl Followed {
    pub fn new(known: KnownStacks, now: u64) -> Self {
        Self {
            probes: ProcessProbes::new(now),
            known,
            previous: None,
            blob_bytes: 0,
            next_forget: 0,
            interpreter: None,
            python_searched: false,
            sampled: false,
            metadata_read: false,
            translated: None,
            kernel_names: KernelNames::default(),
            throttle: Throttle::new(now),
        }
    }
}
