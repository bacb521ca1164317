//! Writing to the rings, within each process's share, and counting what does not fit.

use aya_ebpf::bindings::{
    BPF_NOEXIST, BPF_RB_AVAIL_DATA, BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP, BPF_RB_RING_SIZE,
};
use aya_ebpf::helpers::generated::bpf_probe_read_kernel;
use aya_ebpf::maps::RingBuf;
use gpufl_abi::maps::{BUDGET_PERIOD_NS, SentKey};
use gpufl_abi::mix;
use gpufl_abi::ring::{Blob, Content, Event, Header, Loss, LossKey, MAX_BLOB, PAGE_BYTES};
use gpufl_abi::torch::OperandsBlob;

use crate::maps::{ACTIVITY, CALLS, LOSSES, SENT, USAGE, config};
use crate::memory::{self, at_most, atomic_add, copy_user};

/// The results of [`send_blob`].
pub const SENT_OK: u32 = 0;
pub const NO_ROOM: u32 = 1;
pub const UNREADABLE: u32 = 2;

/// Each record that starts this close after a ring's first eighth wakes the agent. That is room for
/// several of the largest, so neither padding nor writers on other CPUs can step over it.
const WAKEUP_BYTES: u64 = 4 * MAX_BLOB as u64;

/// Counts lost events. When the map is full they go to process 0, which the agent has put there.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn count_loss(pid: u32, reason: u32, count: u64) -> u32 {
    let key = LossKey { pid, reason };
    let counter = LOSSES.get_ptr_mut(key).or_else(|| {
        let _ = LOSSES.insert(key, 0, BPF_NOEXIST.into());
        LOSSES
            .get_ptr_mut(key)
            .or_else(|| LOSSES.get_ptr_mut(LossKey { pid: 0, reason }))
    });
    if let Some(counter) = counter {
        // SAFETY: a preallocated map never frees a value.
        atomic_add(unsafe { &mut *counter }, count);
    }
    0
}

/// Whether a process may add `bytes` to a ring, and with which flags. Nothing is counted while the
/// ring is nearly empty. The agent polls, and is woken only as the ring passes an eighth.
#[inline(always)]
fn admit(ring: &RingBuf, loss: Loss, header: &Header, bytes: u64) -> Option<u64> {
    let (used, size) = (
        ring.query(BPF_RB_AVAIL_DATA.into()),
        ring.query(BPF_RB_RING_SIZE.into()),
    );
    if used < size / 8 {
        return Some(BPF_RB_NO_WAKEUP.into());
    }
    if used < size / 8 + WAKEUP_BYTES {
        return Some(BPF_RB_FORCE_WAKEUP.into());
    }
    // Copied stacks have a share of their own, so that they cannot use up that of the events.
    let is_page = header.content == Content::StackPage as u32;
    let key = LossKey {
        pid: header.pid,
        reason: if is_page { 0 } else { loss as u32 },
    };
    let period = header.time_ns / BUDGET_PERIOD_NS;
    // SAFETY: a preallocated map never frees a value.
    match USAGE.get_ptr_mut(key).map(|usage| unsafe { &mut *usage }) {
        Some([since, spent]) if *since == period => {
            // The last quarter is kept for those that send little.
            let share = config!(budget_bytes) >> if used > size / 4 * 3 { 4 } else { 0 };
            if used > size / 2 && *spent > share {
                return None;
            }
            atomic_add(spent, bytes);
        }
        _ => drop(USAGE.insert(key, [period, bytes], 0)),
    }
    Some(BPF_RB_NO_WAKEUP.into())
}

/// Sends an event, or counts it as lost. One with a copied stack wakes the agent, which can then
/// teach the stack before many more copies arrive.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn send_event(event: *const Event, wake: u32) -> u32 {
    let Some(event) = memory::checked(event) else {
        return 0;
    };
    let sent = admit(
        &CALLS,
        Loss::CallRingFull,
        &event.header,
        size_of::<Event>() as u64,
    )
    .map(|flags| {
        if wake != 0 {
            BPF_RB_FORCE_WAKEUP.into()
        } else {
            flags
        }
    })
    .is_some_and(|flags| CALLS.output::<Event>(event, flags).is_ok());
    if !sent {
        count_loss(event.header.pid, Loss::CallRingFull as u32, 1);
    }
    0
}

/// Sends an operator's operands, with the process's count of losses, or adds to that count.
#[inline(always)]
pub fn send_operands(record: &mut OperandsBlob) {
    let (pid, reason) = (record.blob.header.pid, Loss::CallRingFull as u32);
    // SAFETY: the value is read at once, and a preallocated map never frees one.
    let refused = unsafe { LOSSES.get(LossKey { pid, reason }) };
    record.operands.refused = refused.map_or(0, |count| *count as u32);
    let bytes = size_of::<OperandsBlob>() as u64;
    let sent = admit(&CALLS, Loss::CallRingFull, &record.blob.header, bytes)
        .is_some_and(|flags| CALLS.output::<OperandsBlob>(&*record, flags).is_ok());
    if !sent {
        count_loss(pid, reason, 1);
    }
}

#[inline(always)]
fn send_sized<const ROOM: usize>(ring: &RingBuf, blob: &Blob, from: u64, flags: u64) -> u32 {
    let Some(mut record) = ring.reserve_bytes(size_of::<Blob>() + ROOM, 0) else {
        return NO_ROOM;
    };
    let len = at_most::<ROOM>(blob.len as usize);
    // SAFETY: the record is aligned, and has room for the blob and `ROOM` bytes.
    let copied = unsafe {
        memory::assign(&mut *record.as_mut_ptr().cast::<Blob>(), blob);
        let to = record.as_mut_ptr().add(size_of::<Blob>());
        // These are in the kernel's memory. Everything else is in the process.
        if blob.header.content == Content::PythonStack as u32
            || blob.header.content == Content::Modules as u32
            || blob.header.content == Content::ReturnAddress as u32
        {
            bpf_probe_read_kernel(to.cast(), len as u32, from as *const _) == 0
        } else {
            copy_user(to, from, len)
        }
    };
    if copied {
        record.submit(flags);
        SENT_OK
    } else {
        record.discard(BPF_RB_NO_WAKEUP.into());
        UNREADABLE
    }
}

/// A reservation's size must be a constant, so blobs come in a few sizes.
#[inline(always)]
fn send_to(ring: &RingBuf, loss: Loss, blob: &Blob, from: u64) -> u32 {
    let Some(flags) = admit(ring, loss, &blob.header, blob.len.into()) else {
        return NO_ROOM;
    };
    match blob.len as usize {
        0..=8 => send_sized::<8>(ring, blob, from, flags),
        9..=256 => send_sized::<256>(ring, blob, from, flags),
        257..=1024 => send_sized::<1024>(ring, blob, from, flags),
        1025..=PAGE_BYTES => send_sized::<PAGE_BYTES>(ring, blob, from, flags),
        4097..=16384 => send_sized::<16384>(ring, blob, from, flags),
        _ => send_sized::<MAX_BLOB>(ring, blob, from, flags),
    }
}

/// Sends `blob.len` bytes at `from`, which is at most [`MAX_BLOB`], to the call ring.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn send_blob(blob: *const Blob, from: u64) -> u32 {
    memory::checked(blob).map_or(NO_ROOM, |blob| {
        send_to(&CALLS, Loss::CallRingFull, blob, from)
    })
}

/// As [`send_blob`], to the activity ring.
#[inline(always)]
pub fn send_batch(blob: &Blob, from: u64) -> u32 {
    send_to(&ACTIVITY, Loss::ActivityRingFull, blob, from)
}

/// Whether copied stacks must leave the rest of the call ring to events, which are far smaller.
#[inline(always)]
pub fn crowded() -> bool {
    CALLS.query(BPF_RB_AVAIL_DATA.into()) > CALLS.query(BPF_RB_RING_SIZE.into()) / 4 * 3
}

#[inline(always)]
fn sent_key(header: &Header, content: Content, key: u64) -> SentKey {
    // A process that the agent does not know yet has no generation. Its pid stands in, for about a
    // second at a time, because a pid can pass to another program.
    let key = match header.generation {
        0 => mix(mix(key, header.pid.into()), header.time_ns >> 30),
        _ => key,
    };
    SentKey {
        generation: header.generation,
        content: content as u32,
        key,
    }
}

/// Whether the agent has a blob already.
#[inline(always)]
pub fn was_sent(header: &Header, content: Content, key: u64) -> bool {
    SENT.get_ptr(sent_key(header, content, key)).is_some()
}

/// Remembers that the agent has a blob.
#[inline(always)]
pub fn mark_sent(header: &Header, content: Content, key: u64) {
    let _ = SENT.insert(sent_key(header, content, key), 0, 0);
}
