//! Holds the calls of PyTorch's allocator for a moment, so that a block that a backward pass
//! allocates can stand under its forward line.
//!
//! Only a launch says which autograd node its thread is evaluating. But an operator allocates its
//! output and then launches the kernel that fills it, so a block belongs to its thread's next launch.

use std::collections::{BTreeMap, VecDeque};

use gpufl_abi::call::{Call, Kind, flags::NO_STACK};
use gpufl_abi::ring::{Event, Source};
use gpufl_abi::torch::AllocatorCall;
use gpufl_store::Stack;

use super::launches::Site;
use super::sites::Sites;
use super::stacks::Stacks;
use crate::clock::{MILLISECOND, SECOND};

/// By this long after a call, the launches that followed it have arrived in the shim's batches.
pub const DELAY: u64 = SECOND;
/// A launch that comes later than this after an allocation is taken for another operator's.
const MAX_LAUNCH_LAG: u64 = 100 * MILLISECOND;
/// No GPU has as much. The bound keeps forged sizes within the store's integers.
const MAX_BYTES: u64 = 1 << 48;
const EVALUATE_NODE: &str = "torch::autograd::Engine::evaluate_function";
const LAUNCH_BYTES: usize = 48;

/// One call of the allocator.
pub struct Block {
    pub call: AllocatorCall,
    pub time: u64,
    /// Whether it found no memory.
    pub failed: bool,
    pub stack: Option<Stack>,
}

struct Waiting {
    call: AllocatorCall,
    time: u64,
    failed: bool,
    /// Frees and most small blocks have none. The number is as `Launch::own_bytes`.
    site: Option<Box<(Site, u32)>>,
}

impl Waiting {
    fn bytes(&self) -> usize {
        let site = self.site.as_deref();
        size_of::<Self>() + site.map_or(0, |site| size_of_val(site) + site.1 as usize)
    }
}

#[derive(Default)]
pub struct Blocks {
    /// In the allocator's own order.
    waiting: VecDeque<Waiting>,
    waiting_bytes: usize,
    /// Whether any block has come, as none does without `--memory`.
    is_in_use: bool,
    /// The autograd node of each recent launch, or zero, by thread and time.
    launches: BTreeMap<(u32, u64), u32>,
}

impl Blocks {
    /// Takes an event of the kind `Block` or `OutOfMemory`. Returns `None` if it is malformed.
    pub fn add(
        &mut self,
        event: &Event,
        resolve: impl FnOnce(&Event) -> (Site, u32),
    ) -> Option<()> {
        let (call, kind): (AllocatorCall, _) = (bytemuck::cast(event.call), event.call.kind);
        // A program may well ask for more than there is.
        let failed = kind == Kind::OutOfMemory as u8;
        let is_plausible = call.allocated.max(call.reserved) <= MAX_BYTES
            && (failed || call.bytes.unsigned_abs() <= MAX_BYTES);
        (event.source == Source::Symbol as u8 && is_plausible).then_some(())?;
        // The other fields would be taken for those of a driver call.
        let plain = Event {
            call: Call {
                kind,
                ..Call::default()
            },
            ..*event
        };
        let waiting = Waiting {
            call,
            time: event.header.time_ns,
            failed,
            site: (event.call.flags & NO_STACK == 0).then(|| resolve(&plain).into()),
        };
        self.is_in_use |= !waiting.failed;
        self.waiting_bytes += waiting.bytes();
        self.waiting.push_back(waiting);
        Some(())
    }

    pub fn note_launch(&mut self, site: &Site) {
        if self.is_in_use {
            self.launches
                .insert((site.tid, site.time), site.autograd_node);
        }
    }

    /// The oldest call, if it was made before `time`.
    pub fn pop_before(&mut self, time: u64, sites: &Sites, stacks: &mut Stacks) -> Option<Block> {
        let Some(waiting) = self.waiting.pop_front_if(|first| first.time < time) else {
            self.launches.retain(|&(_, launched), _| launched >= time);
            return None;
        };
        self.waiting_bytes -= waiting.bytes();
        let stack = waiting.site.map(|boxed| {
            let (mut site, _) = *boxed;
            let node = self.node_of(&site).filter(|_| !waiting.failed);
            site.autograd_node = node.unwrap_or(0);
            node.and_then(|_| sites.under_forward(&site, stacks))
                .unwrap_or(site)
                .stack
        });
        Some(Block {
            call: waiting.call,
            time: waiting.time,
            failed: waiting.failed,
            stack,
        })
    }

    fn node_of(&self, site: &Site) -> Option<u32> {
        let soon = (site.tid, site.time)..(site.tid, site.time + MAX_LAUNCH_LAG);
        let node = *self.launches.range(soon).next()?.1;
        let mut frames = site.stack.frames().iter();
        (node != 0 && frames.any(|frame| &*frame.function == EVALUATE_NODE)).then_some(node)
    }

    pub fn bytes(&self) -> usize {
        self.waiting_bytes + self.launches.len() * LAUNCH_BYTES
    }
}
