//! NCCL's calls, from the payloads of its ranges.
//!
//! Each function pushes a range. A collective's payload comes with the push, and that of a new
//! communicator with the pop. Schema ids are constants of NCCL's. Before release 2.25 the same ids had
//! shorter payloads with no communicator, so a payload's size says whether it can be read.

use std::cell::Cell;

use cupti_sys::nvtx::PayloadData;
use gpufl_abi::nccl::{Collective, Operation};

use super::shared;
use crate::communicators::{self, Place};
use crate::{clock, cupti, process, thread};

pub const DOMAIN: &[u8] = b"NCCL";
const FIRST_SCHEMA: u64 = 1 << 24;

/// What a payload says. Each begins with the communicator's hash.
enum Payload {
    /// The last field is the peer of a send or a receive.
    Call(u64, Operation, u64, u32),
    Created(u64, Option<Place>, u32),
    Closed(u64, Place),
}

/// What to do as a range is popped.
#[derive(Clone, Copy)]
enum OnPop {
    Nothing,
    /// Send the thread's calls, which were launched from this time on.
    Send(u64),
    Close(u64, Place),
    /// Note a communicator that was made from another, unless the pop's payload does.
    Derive,
}

#[derive(Clone, Copy)]
struct Thread {
    open_ranges: u32,
    /// It is for the innermost of this many ranges.
    on_pop: (u32, OnPop),
    open_groups: u32,
    /// The calls since the last launch, with the bytes that they receive apart.
    calls: Option<(Collective, u64)>,
}

thread_local! {
    static THREAD: Cell<Thread> = const {
        Cell::new(Thread { open_ranges: 0, on_pop: (0, OnPop::Nothing), open_groups: 0, calls: None })
    };
}

/// # Safety
/// `data` must be null, or what NVTX's header asks of the program.
unsafe fn read(data: *const PayloadData) -> Option<Payload> {
    // SAFETY: by the caller's promise, and the payload is read only within its size.
    let (schema, size, words) = unsafe {
        let data = (!data.is_null()).then(|| data.read_unaligned())?;
        (!data.payload.is_null()).then_some(())?;
        let mut words = [0u64; 3];
        let len = data.size.min(size_of_val(&words));
        std::ptr::copy_nonoverlapping(data.payload.cast::<u8>(), words.as_mut_ptr().cast(), len);
        (data.schema.checked_sub(FIRST_SCHEMA)?, data.size, words)
    };
    let [id, second, third] = words;
    let call = |operation, least| (least, Payload::Call(id, operation, second, third as u32));
    let place = |word: u64| ((word >> 32) as u32, word as u32);
    let (least_size, payload) = match schema {
        4 => call(Operation::AllGather, 16),
        5 => call(Operation::AllReduce, 24),
        6 => call(Operation::Broadcast, 24),
        7 => call(Operation::ReduceScatter, 24),
        8 => call(Operation::Reduce, 24),
        9 => call(Operation::Send, 24),
        10 => call(Operation::Recv, 24),
        16 => call(Operation::AllToAll, 16),
        17 => call(Operation::Gather, 24),
        18 => call(Operation::Scatter, 24),
        // The three forms of `ncclCommInitRank`, then `ncclCommInitAll` and `ncclCommGrow`.
        0 | 11 | 12 => (24, Payload::Created(id, Some(place(second)), 1)),
        1 => (
            16,
            Payload::Created(id, Some((0, second as u32)), second as u32),
        ),
        20 => (32, Payload::Created(id, Some(place(third)), 1)),
        // `ncclCommSplit` gives the rank and the size of the parent, not of the new one.
        13 => (40, Payload::Created(id, None, 1)),
        // Destroy, abort and revoke.
        2 | 3 | 19 => (24, Payload::Closed(id, place(second))),
        _ => return None,
    };
    (size >= least_size).then_some(payload)
}

/// # Safety
/// As for [`read`].
pub unsafe fn push(name: &[u8], data: *const PayloadData) {
    // A forked child cannot use its parent's communicators, and their lock may be taken for good.
    if process::is_disowned() {
        return;
    }
    let mut thread = THREAD.get();
    thread.open_ranges = thread.open_ranges.wrapping_add(1);
    let launch = |thread: &Thread| match thread.open_groups {
        0 => OnPop::Send(clock::now()),
        _ => OnPop::Nothing,
    };
    // SAFETY: by the caller's promise.
    let on_pop = match (unsafe { read(data) }, name) {
        (Some(Payload::Call(id @ 1.., operation, bytes, peer)), _) => {
            thread.add_call(id, operation, bytes, peer);
            launch(&thread)
        }
        // Destroying waits for the communicator's work, so it can hang as a collective does.
        (Some(Payload::Closed(id, place)), _) => OnPop::Close(id, place),
        (_, b"ncclGroupStart") => {
            thread.open_groups = thread.open_groups.saturating_add(1);
            OnPop::Nothing
        }
        (_, b"ncclGroupEnd" | b"ncclGroupSimulateEnd") => {
            thread.open_groups = thread.open_groups.saturating_sub(1);
            launch(&thread)
        }
        (_, b"ncclCommSplit" | b"ncclCommShrink") => OnPop::Derive,
        _ => OnPop::Nothing,
    };
    if !matches!(on_pop, OnPop::Nothing) {
        thread.on_pop = (thread.open_ranges, on_pop);
    }
    THREAD.set(thread);
}

/// # Safety
/// As for [`read`].
pub unsafe fn pop(data: *const PayloadData) {
    if process::is_disowned() {
        return;
    }
    let mut thread = THREAD.get();
    let on_pop = match thread.on_pop.0 == thread.open_ranges {
        true => std::mem::replace(&mut thread.on_pop.1, OnPop::Nothing),
        false => OnPop::Nothing,
    };
    thread.open_ranges = thread.open_ranges.wrapping_sub(1);
    let calls = thread.calls.take_if(|_| matches!(on_pop, OnPop::Send(_)));
    THREAD.set(thread);
    // SAFETY: by the caller's promise.
    match (unsafe { read(data) }, on_pop) {
        (Some(Payload::Created(id, place, count)), _) => {
            communicators::lock().create(id, place, count)
        }
        (Some(Payload::Closed(id, place)), _) | (_, OnPop::Close(id, place)) => {
            communicators::close(id, place)
        }
        (_, OnPop::Derive) => communicators::lock().create(0, None, 1),
        (_, OnPop::Send(start_ns)) => {
            if let Some((calls, received)) = calls.filter(|_| cupti::is_attached()) {
                shared::add_record(&Collective {
                    start_ns,
                    end_ns: clock::now(),
                    bytes: calls.bytes.max(received),
                    thread: thread::id(),
                    ..calls
                });
            }
        }
        (_, OnPop::Nothing) => {}
    }
}

impl Thread {
    /// NCCL launches one kernel for a whole group, so the calls of a group are summed.
    fn add_call(&mut self, id: u64, operation: Operation, bytes: u64, peer: u32) {
        let (sequence, is_own_rank) = (communicators::lock().count(id, operation, bytes))
            .map_or((0, false), |it| {
                (it.collectives, it.ranks != 0 && it.rank == peer)
            });
        let first = Collective {
            communicator: id,
            operation: operation as u8,
            ..Collective::default()
        };
        let (calls, received) = self.calls.get_or_insert((first, 0));
        calls.calls = calls.calls.saturating_add(1);
        if calls.communicator != id {
            calls.communicator = 0;
        }
        let is_point_to_point = operation.is_point_to_point();
        calls.operation = match Operation::from_raw(calls.operation) {
            Some(earlier) if earlier == operation => operation,
            Some(it) if it.is_point_to_point() && is_point_to_point => Operation::SendRecv,
            _ => Operation::Group,
        } as u8;
        if !is_point_to_point {
            calls.sequence = sequence;
        }
        let sum = match operation {
            // What a rank sends to itself crosses no link.
            _ if is_point_to_point && is_own_rank => return,
            Operation::Recv => received,
            _ => &mut calls.bytes,
        };
        *sum = sum.saturating_add(bytes);
    }
}
