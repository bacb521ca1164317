//! The blocks that PyTorch's allocator has in use on one GPU, and which stacks allocated them.
//!
//! Each call repeats the allocator's own total, so the total is always exact. What the known blocks
//! do not explain was allocated unseen. If the total does not follow from the last one, a call was
//! missed, and any known block may have been freed. They are then all forgotten.

use foldhash::HashMap;
use gpufl_abi::torch::AllocatorCall;
use gpufl_store::{ALLOCATION_NOT_SEEN, Frame, FrameKind, SMALL_BLOCKS, Stack, StackId};

const BLOCK_BYTES: usize = 2 * size_of::<(u64, Block)>();

/// What some blocks add up to.
#[derive(Clone, Copy, Default)]
struct Sums {
    /// The size of the large ones.
    exact: u64,
    /// The bytes that the small ones with a stack stand for.
    sampled: u64,
}

struct Block {
    bytes: u64,
    stack: Option<StackId>,
    /// What it adds to that stack.
    sums: Sums,
}

struct Holder {
    stack: Stack,
    now: Sums,
    /// Its sums at the peak with this number, kept at its first change after that peak. So a new
    /// peak, which most allocations of a forward pass are, takes no copy of all holders.
    saved: (u64, Sums),
}

/// The allocator's totals at one time.
#[derive(Clone)]
pub struct Level {
    pub time: u64,
    pub allocated: u64,
    pub reserved: u64,
    /// The last stack that allocated.
    pub stack: Stack,
    /// The size of all known blocks.
    known: u64,
}

/// A level, and how it divides.
pub struct Snapshot {
    pub level: Level,
    /// Each stack, its bytes, and how many of those are estimated.
    pub holders: Vec<(Stack, u64, u64)>,
}

pub struct Ledger {
    /// By address.
    blocks: HashMap<u64, Block>,
    holders: HashMap<StackId, Holder>,
    stack_bytes: usize,
    level: Level,
    peak: Option<Level>,
    peak_number: u64,
    /// Whether blocks were ever forgotten.
    pub interrupted: bool,
}

fn marker(name: &str) -> Stack {
    Stack::new([Frame::new(FrameKind::Marker, name)])
}

fn bytes_of(stack: &Stack) -> usize {
    2 * size_of::<Holder>() + size_of_val(stack.frames())
}

/// The allocator's total before a call.
fn total_before(call: &AllocatorCall) -> u64 {
    call.allocated.saturating_sub_signed(call.bytes)
}

impl Ledger {
    /// The state just before `first`.
    pub fn new(first: &AllocatorCall, time: u64) -> Self {
        Self {
            blocks: HashMap::default(),
            holders: HashMap::default(),
            stack_bytes: 0,
            level: Level {
                time,
                allocated: total_before(first),
                reserved: first.reserved,
                stack: marker(ALLOCATION_NOT_SEEN),
                known: 0,
            },
            peak: None,
            peak_number: 0,
            interrupted: false,
        }
    }

    /// Whether `call` can be the next after those that were applied.
    pub fn explains(&self, call: &AllocatorCall) -> bool {
        let size = call.bytes.unsigned_abs();
        let fits = match self.blocks.get(&call.address) {
            Some(block) => call.bytes < 0 && block.bytes == size,
            None => call.bytes >= 0 || size <= self.level.allocated - self.level.known,
        };
        fits && self.level.allocated.checked_add_signed(call.bytes) == Some(call.allocated)
    }

    pub fn allocated(&self) -> u64 {
        self.level.allocated
    }

    /// Forgets every block and the peak, and starts again from this total.
    pub fn restart(&mut self, allocated: u64) {
        (self.blocks, self.holders, self.stack_bytes) = Default::default();
        (self.level.allocated, self.level.known) = (allocated, 0);
        (self.peak, self.interrupted) = (None, true);
    }

    /// Applies an allocation or a free, restarting first if it is not explained.
    pub fn apply(&mut self, call: &AllocatorCall, stack: Option<Stack>) {
        if !self.explains(call) {
            self.restart(total_before(call));
        }
        let bytes = call.bytes.unsigned_abs();
        if call.bytes > 0 && bytes <= call.allocated {
            self.allocate(call, stack);
        } else if let Some(block) = self.blocks.remove(&call.address) {
            self.level.known -= bytes;
            if let Some(sums) = block.stack.and_then(|stack| self.change(stack)) {
                sums.exact -= block.sums.exact;
                sums.sampled -= block.sums.sampled;
            }
        }
        (self.level.allocated, self.level.reserved) = (call.allocated, call.reserved);
    }

    fn allocate(&mut self, call: &AllocatorCall, stack: Option<Stack>) {
        let mut block = Block {
            bytes: call.bytes.unsigned_abs(),
            stack: stack.as_ref().map(Stack::id),
            sums: Sums::default(),
        };
        match call.sampling_bytes() {
            weight if block.bytes < weight => block.sums.sampled = weight,
            _ => block.sums.exact = block.bytes,
        }
        if let Some(stack) = stack {
            self.holders.entry(stack.id()).or_insert_with(|| {
                self.stack_bytes += bytes_of(&stack);
                Holder {
                    stack: stack.clone(),
                    now: Sums::default(),
                    saved: Default::default(),
                }
            });
            if let Some(sums) = self.change(stack.id()) {
                sums.exact += block.sums.exact;
                sums.sampled += block.sums.sampled;
            }
            self.level.stack = stack;
        }
        self.level.known += block.bytes;
        self.blocks.insert(call.address, block);
    }

    fn change(&mut self, stack: StackId) -> Option<&mut Sums> {
        let holder = self.holders.get_mut(&stack)?;
        if holder.saved.0 != self.peak_number {
            holder.saved = (self.peak_number, holder.now);
        }
        Some(&mut holder.now)
    }

    /// Makes the present state the peak, if it is higher.
    pub fn note_peak(&mut self, time: u64) {
        if (self.peak.as_ref()).is_none_or(|peak| self.level.allocated > peak.allocated) {
            self.level.time = time;
            self.peak = Some(self.level.clone());
            self.peak_number += 1;
        }
    }

    /// The highest state that was noted since the last call.
    pub fn take_peak(&mut self) -> Option<Snapshot> {
        let peak = self.peak.take().map(|level| {
            self.snapshot(level, |holder| match holder.saved {
                (number, sums) if number == self.peak_number => sums,
                _ => holder.now,
            })
        });
        self.holders.retain(|_, holder| {
            let holds = holder.now.exact > 0 || holder.now.sampled > 0;
            self.stack_bytes -= if holds { 0 } else { bytes_of(&holder.stack) };
            holds
        });
        peak
    }

    pub fn present(&self) -> Snapshot {
        self.snapshot(self.level.clone(), |holder| holder.now)
    }

    fn snapshot(&self, level: Level, sums: impl Fn(&Holder) -> Sums) -> Snapshot {
        let all = || self.holders.values().map(|it| (&it.stack, sums(it)));
        let small = level.known - all().map(|(_, sums)| sums.exact).sum::<u64>();
        // The samples may stand for more than there is. They are scaled down, but never up.
        let sampled = all().map(|(_, sums)| sums.sampled).sum::<u64>().max(small);
        let mut unsampled = small;
        let mut holders = Vec::from_iter(all().map(|(stack, sums)| {
            let scaled = u128::from(sums.sampled) * u128::from(small);
            let estimated = (scaled / u128::from(sampled.max(1))) as u64;
            unsampled -= estimated;
            (stack.clone(), sums.exact + estimated, estimated)
        }));
        holders.push((marker(SMALL_BLOCKS), unsampled, 0));
        holders.push((
            marker(ALLOCATION_NOT_SEEN),
            level.allocated - level.known,
            0,
        ));
        holders.retain(|(_, bytes, _)| *bytes > 0);
        holders.sort_by_key(|(stack, ..)| stack.id());
        Snapshot { level, holders }
    }

    pub fn block_count(&self) -> usize {
        self.blocks.len()
    }

    pub fn bytes(&self) -> usize {
        self.blocks.len() * BLOCK_BYTES + self.stack_bytes
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;

    use super::*;

    const MIB: i64 = 1 << 20;

    fn by_name(snapshot: &Snapshot) -> BTreeMap<String, u64> {
        let name = |stack: &Stack| stack.frames()[0].function.to_string();
        (snapshot.holders.iter().map(|it| (name(&it.0), it.1))).collect()
    }

    proptest! {
        /// Each step frees a slot that is in use, or else fills it.
        #[test]
        fn the_peak_is_as_a_copy_at_each_step_would_give(
            steps in prop::collection::vec((0..12u64, 1..9i64, "[a-d]", 0..20), 1..200),
        ) {
            let mut ledger = Ledger::new(&AllocatorCall::default(), 0);
            let (mut live, mut allocated) = (BTreeMap::<u64, (String, i64)>::new(), 0u64);
            let mut expected: Option<(u64, BTreeMap<String, u64>)> = None;
            for (address, size, name, flush) in steps {
                let (bytes, stack) = match live.remove(&address) {
                    Some((_, bytes)) => (-bytes, None),
                    None => {
                        live.insert(address, (name.clone(), size * MIB));
                        (size * MIB, Some(marker(&name)))
                    }
                };
                allocated = allocated.wrapping_add_signed(bytes);
                let call = AllocatorCall { address, bytes, allocated, ..Default::default() };
                ledger.apply(&call, stack);
                ledger.note_peak(0);
                if expected.as_ref().is_none_or(|(peak, _)| allocated > *peak) {
                    let mut sums = BTreeMap::new();
                    for (name, bytes) in live.values() {
                        *sums.entry(name.clone()).or_default() += *bytes as u64;
                    }
                    expected = Some((allocated, sums));
                }
                if flush == 0 {
                    let peak = ledger.take_peak().map(|it| (it.level.allocated, by_name(&it)));
                    prop_assert_eq!(peak, expected.take());
                }
            }
            prop_assert!(!ledger.interrupted);
        }

        #[test]
        fn holders_add_up_to_the_total_whatever_a_process_says(
            calls in prop::collection::vec(
                (
                    0..4u64,
                    prop_oneof![-3..4i64, (-3..4i64).prop_map(|n| n * MIB), any::<i64>()],
                    prop::option::weighted(0.2, any::<u64>()),
                    prop::option::of("[ab]"),
                ),
                1..60,
            ),
        ) {
            let mut ledger = Ledger::new(&AllocatorCall::default(), 0);
            for (address, bytes, forged, name) in calls {
                let allocated = forged.unwrap_or(ledger.allocated().wrapping_add_signed(bytes));
                let call = AllocatorCall { address, bytes, allocated, ..Default::default() };
                ledger.apply(&call, name.as_deref().map(marker));
                ledger.note_peak(0);
                prop_assert_eq!(by_name(&ledger.present()).values().sum::<u64>(), allocated);
            }
            let peak = ledger.take_peak().unwrap();
            prop_assert_eq!(by_name(&peak).values().sum::<u64>(), peak.level.allocated);
        }
    }
}
