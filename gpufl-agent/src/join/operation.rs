//! One thing that a GPU ran: a kernel, a copy or a memset.

use std::rc::Rc;

use gpufl_abi::batch::{self, Execution};
use gpufl_store::Device;

use super::catalog::KernelName;
use crate::clock::SECOND;

/// A record that claims to end this far in the future has an invalid timestamp.
const MAX_FUTURE: u64 = 60 * SECOND;

#[derive(Clone)]
pub enum Work {
    Kernel(batch::Kernel, Rc<KernelName>),
    Transfer(batch::Transfer, Option<Rc<Device>>),
}

#[derive(Clone)]
pub struct Operation {
    pub work: Work,
    pub device: Rc<Device>,
    /// What to add to its times to get the agent's clock.
    pub clock_offset: i64,
}

impl Operation {
    pub fn execution(&self) -> &Execution {
        match &self.work {
            Work::Kernel(kernel, _) => &kernel.execution,
            Work::Transfer(transfer, _) => &transfer.execution,
        }
    }

    pub fn is_kernel(&self) -> bool {
        matches!(self.work, Work::Kernel(..))
    }

    /// Whether it ran in the body of a conditional graph node. CUPTI gives those no correlation id.
    pub fn is_conditional(&self) -> bool {
        self.execution().correlation == 0 && self.execution().graph_node != 0
    }

    /// Its start by our clock and its duration, if its times make sense.
    pub fn span(&self, now: u64) -> Option<(u64, u64)> {
        let Execution {
            start_ns, end_ns, ..
        } = *self.execution();
        let duration = end_ns.checked_sub(start_ns).filter(|_| start_ns != 0)?;
        let start = start_ns.checked_add_signed(self.clock_offset)?;
        (start.checked_add(duration)? < now + MAX_FUTURE).then_some((start, duration))
    }
}
