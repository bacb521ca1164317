//! Where PyTorch's recent autograd nodes were made, so that backward work can stand under its
//! forward line. [`gpufl_abi::call::Autograd`] describes their ids.

use std::collections::{BTreeMap, VecDeque};

use gpufl_store::Stack;

/// Enough for the micro-batches that a pipeline keeps in flight.
const MAX_BYTES: usize = 16 << 20;
const ENTRY_BYTES: usize = 96;
/// How many nodes in a row may launch nothing, as views do. A longer run means that calls were missed.
const MAX_SILENT: u32 = 64;

struct Entry {
    stack: Stack,
    window: u32,
}

#[derive(Default)]
pub struct Forward {
    /// The first call after each node was made, by the node's id.
    calls: BTreeMap<u32, Entry>,
    /// Those ids and their bytes, oldest first.
    order: VecDeque<(u32, usize)>,
    bytes: usize,
}

impl Forward {
    /// `own_bytes` is the size of a stack that was built for this call.
    pub fn add(&mut self, node: u32, stack: Stack, window: u32, own_bytes: u32) {
        self.calls.insert(node, Entry { stack, window });
        let bytes = ENTRY_BYTES + own_bytes as usize;
        self.order.push_back((node, bytes));
        self.bytes += bytes;
        while self.bytes > MAX_BYTES
            && let Some((oldest, bytes)) = self.order.pop_front()
        {
            self.calls.remove(&oldest);
            self.bytes -= bytes;
        }
    }

    /// The stacks of the calls before and after `node` was made. Both are the same if its own operator
    /// made a call. Ids come round again, so only calls of the same window count.
    pub fn around(&self, node: u32, window: u32) -> Option<[&Stack; 2]> {
        let earlier = node.checked_sub(MAX_SILENT)?..=node;
        let earlier = self.calls.range(earlier).next_back()?.1;
        let later = self
            .calls
            .range(node..=node.checked_add(MAX_SILENT)?)
            .next()?
            .1;
        (earlier.window == window && later.window == window)
            .then_some([&earlier.stack, &later.stack])
    }
}
