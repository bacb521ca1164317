//! Stores what holds the GPU memory of one process: at each peak, and at out-of-memory errors.

use std::collections::BTreeMap;
use std::rc::Rc;

use gpufl_abi::call::{Call, Kind, flags::NO_STACK};
use gpufl_abi::ring::{Event, Source};
use gpufl_abi::torch::AllocatorCall;
use gpufl_store::{Device, MemoryHolder, MemorySnapshot, Process, Stack};

use super::ledger::{Ledger, Snapshot};
use super::rows::Rows;
use super::shared::Shared;
use crate::losses;

/// Between two flushes, this many out-of-memory errors are stored with their holders.
const MAX_ERRORS_WITH_HOLDERS: u32 = 16;
/// No GPU has as much. The bound keeps forged sizes within the store's integers.
const MAX_BYTES: u64 = 1 << 48;

#[derive(Default)]
pub struct Memory {
    /// This and `devices` are by CUDA's ordinal.
    ledgers: BTreeMap<u8, Ledger>,
    devices: BTreeMap<u8, Rc<Device>>,
    /// Whether a flush has come within the recorded time.
    has_begun: bool,
    errors: u32,
}

impl Memory {
    pub fn add_device(&mut self, ordinal: u32, device: Rc<Device>) {
        if let Ok(ordinal) = ordinal.try_into() {
            self.devices.insert(ordinal, device);
        }
    }

    /// Handles an event of the kind `Block` or `OutOfMemory`. `resolve` gives an event's stack.
    pub fn event(
        &mut self,
        event: &Event,
        resolve: impl FnOnce(&Event, &mut Rows, &mut Shared) -> Stack,
        rows: &mut Rows,
        shared: &mut Shared,
    ) {
        let (call, time): (AllocatorCall, _) = (bytemuck::cast(event.call), event.header.time_ns);
        if event.source != Source::Symbol as u8 || call.allocated.max(call.reserved) > MAX_BYTES {
            return rows.lose(losses::MALFORMED, 1);
        }
        // The other fields would be taken for those of a driver call.
        let kind = event.call.kind;
        let plain = Event {
            call: Call {
                kind,
                ..Call::default()
            },
            ..*event
        };
        if kind == Kind::Block as u8 {
            let has_stack = event.call.flags & NO_STACK == 0;
            let stack = has_stack.then(|| resolve(&plain, rows, shared));
            self.block(&call, time, stack, rows.process(), shared);
        } else if shared.recorded.contains(&time) {
            let stack = resolve(&plain, rows, shared);
            self.out_of_memory(&call, time, &stack, rows.process(), shared);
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

    /// Stores each GPU's peak since the last flush.
    pub fn flush(&mut self, process: &Process, shared: &mut Shared) {
        // A job that only replays graphs may allocate nothing after a delay.
        if !self.has_begun && shared.recorded.contains(&shared.now) {
            self.has_begun = true;
            (self.ledgers.values_mut()).for_each(|ledger| ledger.note_peak(shared.now));
        }
        for index in Vec::from_iter(self.ledgers.keys().copied()) {
            self.store_peak(index, process, shared);
        }
        self.errors = 0;
    }

    pub fn bytes(&self) -> usize {
        self.ledgers.values().map(Ledger::bytes).sum()
    }

    /// Forgets the blocks of the GPU that has most, and returns how many they were.
    pub fn evict(&mut self, process: &Process, shared: &mut Shared) -> u64 {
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
