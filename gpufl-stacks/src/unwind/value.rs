//! Register values that remember where they came from.

use gpufl_abi::maps::SLOT_FRAME_POINTER;

use crate::{Check, End, MAX_FRAMES, Missing, Registers};

/// A frame needs its return address and at most two values for its CFA.
const MAX_CHECKS: usize = 3 * MAX_FRAMES;
/// An address further than this above the stack pointer is not on the same stack.
const MAX_STACK_BYTES: u64 = 256 << 20;

/// What a register holds, in symbolic form. No variant depends on the stack's address, so the
/// checks hold for the same calls on any thread. An input is read only when its value is needed, so
/// the checks are few.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Value {
    Unknown,
    Constant(u64),
    /// The initial stack pointer plus this.
    Stack(u64),
    /// What a slot holds, plus `addend`.
    Input {
        slot: u32,
        addend: u64,
    },
}

impl Value {
    pub fn slot(slot: u32) -> Self {
        Self::Input { slot, addend: 0 }
    }

    pub fn plus(self, more: u64) -> Self {
        match self {
            Self::Unknown => Self::Unknown,
            Self::Constant(value) => Self::Constant(value.wrapping_add(more)),
            Self::Stack(offset) => Self::Stack(offset.wrapping_add(more)),
            Self::Input { slot, addend } => Self::Input {
                slot,
                addend: addend.wrapping_add(more),
            },
        }
    }
}

/// Reads the inputs of one unwinding, and notes each as a check.
pub(super) struct Inputs<'a> {
    pub registers: Registers,
    pub memory: &'a mut dyn FnMut(u32) -> Option<u64>,
    pub checks: Vec<Check>,
    pub missing: Option<Missing>,
}

impl Inputs<'_> {
    /// `value` as a number, such as a return address.
    pub fn number(&mut self, value: Value) -> Result<u64, End> {
        match value {
            Value::Constant(number) => Ok(number),
            Value::Input { slot, addend } => Ok(self.read(slot, false)?.wrapping_add(addend)),
            Value::Unknown | Value::Stack(_) => Err(End::Failed),
        }
    }

    /// `value` as an address on the stack: its offset from the initial stack pointer.
    pub fn stack_offset(&mut self, value: Value) -> Result<u32, End> {
        let offset = match value {
            Value::Stack(offset) => offset,
            Value::Input { slot, addend } => self.read(slot, true)?.wrapping_add(addend),
            Value::Unknown | Value::Constant(_) => return Err(End::Failed),
        };
        (offset < MAX_STACK_BYTES)
            .then_some(offset as u32)
            .ok_or(End::Failed)
    }

    fn read(&mut self, slot: u32, relative: bool) -> Result<u64, End> {
        let same = |check: &&Check| check.slot == slot && check.relative == relative;
        if let Some(check) = self.checks.iter().rfind(same) {
            return Ok(check.expected);
        }
        let value = match slot {
            SLOT_FRAME_POINTER => Some(self.registers.bp),
            _ => (self.memory)(slot),
        };
        let Some(value) = value else {
            self.missing.get_or_insert(Missing::Slot(slot));
            return Err(End::Truncated);
        };
        if self.checks.len() >= MAX_CHECKS {
            return Err(End::Truncated);
        }
        let value = value & gpufl_abi::address_mask();
        let expected = value.wrapping_sub(if relative { self.registers.sp } else { 0 });
        self.checks.push(Check {
            slot,
            expected,
            relative,
        });
        Ok(expected)
    }
}
