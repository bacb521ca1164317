//! Stores what holds the GPU memory of one process: at each peak, and at out-of-memory errors.

use std::collections::BTreeMap;
use std::rc::Rc;

use gpufl_abi::torch::AllocatorCall;
use gpufl_store::{Device, MemoryHolder, MemorySnapshot, Process, Stack};

use super::blocks::{self, Block, Blocks};
use super::ledger::{Ledger, Snapshot};
use super::shared::Shared;
use super::sites::Sites;

/// Between two flushes, this many out-of-memory errors are stored with their holders.
const MAX_ERRORS_WITH_HOLDERS: u32 = 16;

#[derive(Default)]
pub struct Memory {
    /// The calls that have not been applied yet.
    pub blocks: Blocks,
    /// This and `devices` are by CUDA's ordinal.
    ledgers: BTreeMap<u8, Ledger>,
    devices: BTreeMap<u8, Rc<Device>>,
    /// Whether the recorded time has begun.
    has_begun: bool,
    errors: u32,
}

impl Memory {
    pub fn add_device(&mut self, ordinal: u32, device: Rc<Device>) {
        if let Ok(ordinal) = ordinal.try_into() {
            self.devices.insert(ordinal, device);
        }
    }

    fn apply(&mut self, block: Block, process: &Process, shared: &mut Shared) {
        let Block {
            call,
            time,
            failed,
            stack,
        } = block;
        self.begin(time, shared);
        if !failed {
            self.block(&call, time, stack, process, shared);
        } else if let Some(stack) = stack.filter(|_| shared.recorded.contains(&time)) {
            self.out_of_memory(&call, time, &stack, process, shared);
        }
    }

    /// What is held as a delay ends is the first peak. A job that replays graphs may have no other.
    fn begin(&mut self, time: u64, shared: &Shared) {
        let start = shared.recorded.start;
        if !self.has_begun && time >= start {
            self.has_begun = true;
            (self.ledgers.values_mut()).for_each(|ledger| ledger.note_peak(start));
        }
    }

    /// Follows an allocation or a free, even before the recorded time, since the block may last.
    fn block(
        &mut self,
        call: &AllocatorCall,
        time: u64,
        stack: Option<Stack>,
        process: &Process,
        shared: &mut Shared,
    ) {
        let index = call.device as u8;
        let is_recorded = shared.recorded.contains(&time);
        if (self.ledgers.get(&index)).is_some_and(|ledger| !ledger.explains(call)) {
            self.store_peak(index, process, shared);
        }
        let ledger = (self.ledgers.entry(index)).or_insert_with(|| Ledger::new(call, time));
        // An interval that begins with a free was at its peak before that.
        if is_recorded && call.bytes < 0 && ledger.explains(call) {
            ledger.note_peak(time.saturating_sub(1));
        }
        ledger.apply(call, stack);
        if is_recorded {
            ledger.note_peak(time);
        }
    }

    fn out_of_memory(
        &mut self,
        call: &AllocatorCall,
        time: u64,
        stack: &Stack,
        process: &Process,
        shared: &mut Shared,
    ) {
        let index = call.device as u8;
        if (self.ledgers.get(&index)).is_some_and(|ledger| ledger.allocated() != call.allocated) {
            self.restart(index, call.allocated, process, shared);
        }
        self.errors += 1;
        let ledger = self.ledgers.get(&index);
        let row = MemorySnapshot {
            time: shared.epoch.timestamp(time),
            device_index: index.into(),
            allocated_bytes: call.allocated,
            reserved_bytes: call.reserved,
            requested_bytes: Some(call.bytes.max(0) as u64),
            interrupted: ledger.is_some_and(|ledger| ledger.interrupted),
            process,
            stack,
            device: self.devices.get(&index).map(Rc::as_ref),
        };
        let ledger = ledger.filter(|_| self.errors <= MAX_ERRORS_WITH_HOLDERS);
        store(&row, ledger.map(Ledger::present).as_ref(), shared);
    }

    fn restart(&mut self, index: u8, allocated: u64, process: &Process, shared: &mut Shared) {
        self.store_peak(index, process, shared);
        if let Some(ledger) = self.ledgers.get_mut(&index) {
            ledger.restart(allocated);
        }
    }

    fn store_peak(&mut self, index: u8, process: &Process, shared: &mut Shared) {
        let Some(ledger) = self.ledgers.get_mut(&index) else {
            return;
        };
        if let Some(peak) = ledger.take_peak() {
            let row = MemorySnapshot {
                time: shared.epoch.timestamp(peak.level.time),
                device_index: index.into(),
                allocated_bytes: peak.level.allocated,
                reserved_bytes: peak.level.reserved,
                requested_bytes: None,
                interrupted: ledger.interrupted,
                process,
                stack: &peak.level.stack,
                device: self.devices.get(&index).map(Rc::as_ref),
            };
            store(&row, Some(&peak), shared);
        }
    }

    /// Applies the calls that have waited long enough by `now`, and stores each GPU's peak in them.
    pub fn flush(&mut self, now: u64, sites: &Sites, process: &Process, shared: &mut Shared) {
        let time = now.saturating_sub(blocks::DELAY);
        while let Some(block) = self.blocks.pop_before(time, sites, &mut shared.stacks) {
            self.apply(block, process, shared);
        }
        self.begin(time.min(shared.now), shared);
        for index in Vec::from_iter(self.ledgers.keys().copied()) {
            self.store_peak(index, process, shared);
        }
        self.errors = 0;
    }

    pub fn bytes(&self) -> usize {
        self.blocks.bytes() + self.ledgers.values().map(Ledger::bytes).sum::<usize>()
    }

    /// Applies the waiting calls early, or else forgets the blocks of the GPU that has most. Returns
    /// how many it forgot.
    pub fn evict(&mut self, sites: &Sites, process: &Process, shared: &mut Shared) -> u64 {
        if self.blocks.bytes() * 4 > self.bytes() {
            self.flush(u64::MAX, sites, process, shared);
            return 0;
        }
        let largest = self.ledgers.iter().max_by_key(|(_, ledger)| ledger.bytes());
        let Some((&index, ledger)) = largest else {
            return 0;
        };
        let count = ledger.block_count();
        self.restart(index, ledger.allocated(), process, shared);
        count as u64
    }
}

fn store(row: &MemorySnapshot, snapshot: Option<&Snapshot>, shared: &mut Shared) {
    shared.writer.push(row);
    for (stack, bytes, estimated_bytes) in snapshot.iter().flat_map(|it| &it.holders) {
        shared.writer.push(&MemoryHolder {
            time: row.time,
            device_index: row.device_index,
            bytes: *bytes,
            estimated_bytes: *estimated_bytes,
            process: row.process,
            stack,
        });
    }
}
