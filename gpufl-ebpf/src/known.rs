//! Recognizes a native stack that the agent has taught. [`gpufl_abi::maps`] describes the tree.

use gpufl_abi::maps::{
    EdgeKey, GROUP_CHECKS, MAX_CHECK_GROUPS, MAX_TREE_DEPTH, SLOT_FRAME_POINTER,
};

use crate::maps::{CHECK_GROUPS, EDGES};
use crate::scratch::Scratch;
use crate::{arch, memory};

const MISMATCH: u32 = u32::MAX;

/// The id of the event's stack, or zero.
///
/// A failed read is no fault here: the slot may lie past the end of this stack, and one that is
/// only absent is found again when the stack is copied.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn find_known_stack(scratch: *mut Scratch) -> u32 {
    let Some(scratch) = memory::checked_mut(scratch) else {
        return 0;
    };
    let fault = scratch.fault;
    let id = descend(scratch).map_or(0, |(id, group)| {
        if check_chain(scratch, group) != 0 {
            id
        } else {
            0
        }
    });
    scratch.fault = fault;
    id
}

/// The only stack that this one can be, and its first group.
#[inline(always)]
fn descend(scratch: &Scratch) -> Option<(u32, u32)> {
    let registers = &scratch.event.registers;
    let mut key = EdgeKey {
        generation: scratch.event.header.generation,
        node: 0,
        value: registers.ip,
    };
    for _ in 0..MAX_TREE_DEPTH {
        // SAFETY: the value is copied at once, and a preallocated map never frees one.
        let edge = *unsafe { EDGES.get(key) }?;
        if edge.group != 0 {
            return Some((edge.target, edge.group));
        }
        let value = match edge.slot {
            SLOT_FRAME_POINTER => registers.fp,
            slot => memory::user(registers.sp + u64::from(slot))?,
        };
        key.node = edge.target;
        key.value =
            arch::without_signature(value).wrapping_sub(registers.sp * u64::from(edge.relative));
    }
    None
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn check_chain(scratch: *mut Scratch, mut group: u32) -> u32 {
    for _ in 0..MAX_CHECK_GROUPS {
        group = check_group(scratch, group);
        match group {
            0 => return 1,
            MISMATCH => break,
            _ => {}
        }
    }
    0
}

/// The index of the next group, or [`MISMATCH`].
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn check_group(scratch: *mut Scratch, index: u32) -> u32 {
    let (Some(scratch), Some(group)) = (memory::checked_mut(scratch), CHECK_GROUPS.get(index))
    else {
        return MISMATCH;
    };
    let sp = scratch.event.registers.sp;
    let differs = |check: usize, value: u64| {
        let base = sp * u64::from(group.relative >> check & 1);
        arch::without_signature(value).wrapping_sub(base) != group.expected[check]
    };
    if group.offset == SLOT_FRAME_POINTER {
        return if differs(0, scratch.event.registers.fp) {
            MISMATCH
        } else {
            group.next
        };
    }
    if scratch
        .load(sp + u64::from(group.offset), group.len.into())
        .is_none()
    {
        return MISMATCH;
    }
    for check in 0..GROUP_CHECKS {
        if check >= group.count.into() {
            break;
        }
        if differs(check, scratch.word(group.at[check])) {
            return MISMATCH;
        }
    }
    group.next
}
