//! The function that an engine's record is about.

use std::rc::Rc;

use gpufl_abi::engine::Instruction;
use gpufl_store::Device;

use crate::join::batch::Batch;
use crate::join::catalog::KernelName;
use crate::join::shared::Shared;

/// A function on one GPU.
#[derive(Clone)]
pub struct Function {
    pub device: u32,
    pub name: Rc<KernelName>,
}

impl Function {
    pub fn bytes(&self) -> usize {
        size_of::<Self>() + self.name.mangled.len() + self.name.readable.len()
    }
}

impl Ord for Function {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        (self.device, &self.name.mangled).cmp(&(other.device, &other.name.mangled))
    }
}

impl PartialOrd for Function {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Function {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Function {}

/// A function, and the time in which an engine observed it, by the agent's clock.
pub struct Observed {
    pub function: Function,
    pub device: Rc<Device>,
    pub start: u64,
    pub end: u64,
}

impl Observed {
    pub fn new(instruction: &Instruction, batch: &mut Batch, shared: &mut Shared) -> Option<Self> {
        let end = batch.time(instruction.end_ns);
        Some(Self {
            function: Function {
                device: instruction.device,
                name: batch.kernel_name(instruction.function, &mut shared.catalog)?,
            },
            device: batch.device(instruction.device)?,
            start: batch.time(instruction.start_ns).min(end),
            end,
        })
    }

    /// The part of its time that is being recorded, as a start and a duration.
    pub fn recorded(&self, shared: &Shared) -> Option<(u64, u64)> {
        let start = self.start.max(shared.recorded.start);
        Some((start, self.end.min(shared.recorded.end).checked_sub(start)?))
    }
}
