//! Turns CUPTI's activity records into ours.

use std::ffi::CStr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use cupti_sys::activity as sys;
use cupti_sys::cupti::{MAX_LIMIT_REACHED, SUCCESS};
use gpufl_abi::batch::{
    Direction, DropReason, Execution, Kernel, Memory, StacklessKernel, Transfer,
};

use super::Client;
use super::overwritten::Overwritten;
use super::switches::Switches;
use crate::batch::{Batch, Full};
use crate::governor::gate::Verdict;
use crate::governor::sieve::Sieve;
use crate::{clock, driver, losses, transport};

/// Kernels that started before this are left out: an older CUPTI goes on recording them between
/// agents, when their launches are not seen.
static WANTED_FROM_NS: AtomicU64 = AtomicU64::new(0);

pub fn skip_kernels_before(time_ns: u64) {
    WANTED_FROM_NS.store(time_ns, Relaxed);
}

/// Sends a buffer's records. `lent_ns` says when CUPTI got it.
///
/// # Safety
/// CUPTI must have filled `valid` bytes of `buffer`, and be done with it.
pub unsafe fn send(client: &Client, buffer: *mut u8, valid: usize, lent_ns: u64) {
    if valid == 0 || !transport::listening() {
        return;
    }
    let (mut batch, mut sieve) = (Batch::new(), Sieve::new());
    // SAFETY: by the caller's promise, and each record has the layout of its kind.
    unsafe {
        let overwritten = Switches::for_buffer(lent_ns).map(|switches| {
            let switch = |id| {
                let (time_ns, to) = switches.first_after(id)?;
                Some((clock::from_monotonic(time_ns), to))
            };
            let sound = records(client, buffer, valid).flatten();
            Overwritten::new(switch, sound.filter_map(|record| execution(record)))
        });
        for record in records(client, buffer, valid) {
            let Some(record) = record else {
                losses::count(DropReason::BufferUnreadable, 1);
                break;
            };
            let ran = execution(record);
            if overwritten
                .as_ref()
                .zip(ran)
                .is_some_and(|(nodes, ran)| nodes.includes(&ran))
            {
                clear_end(record);
            }
            let is_transfer = matches!(
                (*record).kind,
                sys::KIND_MEMCPY | sys::KIND_PEER_COPY | sys::KIND_MEMSET
            );
            let verdict = ran.map_or(Verdict::EXACT, |ran| sieve.judge(&ran, is_transfer));
            if verdict != Verdict::Skipped {
                batch.add(|batch| write(batch, record, verdict));
            }
        }
    }
    batch.send();
}

/// The last item is `None` if the buffer cannot be read to its end.
///
/// # Safety
/// As for [`send`].
unsafe fn records(
    client: &Client,
    buffer: *mut u8,
    valid: usize,
) -> impl Iterator<Item = Option<*mut sys::Record>> {
    let (mut record, mut is_broken) = (std::ptr::null_mut(), false);
    std::iter::from_fn(move || {
        if is_broken {
            return None;
        }
        // SAFETY: `record` is null or the last record given.
        let result = unsafe { (client.api.next_record)(buffer, valid, &mut record) };
        is_broken = result != SUCCESS || record.is_null();
        (result != MAX_LIMIT_REACHED).then_some((!is_broken).then_some(record))
    })
}

/// Leaves a record with no valid times.
///
/// # Safety
/// `record` must point to a whole record, which is ours.
unsafe fn clear_end(record: *mut sys::Record) {
    // SAFETY: the kind says which layout the record begins with.
    unsafe {
        match (*record).kind {
            sys::KIND_KERNEL | sys::KIND_CONCURRENT_KERNEL => {
                (*record.cast::<sys::Kernel>()).end = 0
            }
            sys::KIND_MEMCPY => (*record.cast::<sys::Memcpy>()).end = 0,
            sys::KIND_PEER_COPY => (*record.cast::<sys::PeerCopy>()).end = 0,
            sys::KIND_MEMSET => (*record.cast::<sys::Memset>()).end = 0,
            _ => {}
        }
    }
}

/// The fields that every kind of record has under the same names.
macro_rules! execution {
    ($record:ident) => {
        Execution {
            start_ns: $record.start,
            end_ns: $record.end,
            graph_node: $record.graph_node_id,
            correlation: $record.correlation_id,
            device: $record.device_id,
            stream: $record.stream_id,
            graph: $record.graph_id,
        }
    };
}

macro_rules! copy {
    ($record:ident) => {
        Transfer {
            execution: execution!($record),
            bytes: $record.bytes,
            direction: direction($record.copy_kind) as u8,
            source: memory($record.src_kind) as u8,
            destination: memory($record.dst_kind) as u8,
            ..Transfer::default()
        }
    };
}

/// # Safety
/// `record` must point to a whole record.
unsafe fn execution(record: *const sys::Record) -> Option<Execution> {
    macro_rules! read {
        ($layout:ident) => {{
            // SAFETY: the kind says which layout the record begins with.
            let record = unsafe { &*record.cast::<sys::$layout>() };
            Some(execution!(record))
        }};
    }
    // SAFETY: by the caller's promise.
    match unsafe { (*record).kind } {
        sys::KIND_KERNEL | sys::KIND_CONCURRENT_KERNEL => read!(Kernel),
        sys::KIND_MEMCPY => read!(Memcpy),
        sys::KIND_PEER_COPY => read!(PeerCopy),
        sys::KIND_MEMSET => read!(Memset),
        _ => None,
    }
}

/// # Safety
/// `record` must point to a whole record.
unsafe fn write(
    batch: &mut Batch,
    record: *const sys::Record,
    verdict: Verdict,
) -> Result<(), Full> {
    // SAFETY: the kind says which layout the record begins with.
    let transfer = unsafe {
        match (*record).kind {
            sys::KIND_KERNEL | sys::KIND_CONCURRENT_KERNEL => {
                return write_kernel(batch, &*record.cast(), verdict);
            }
            sys::KIND_MEMCPY => {
                let record = &*record.cast::<sys::Memcpy>();
                Transfer {
                    peer_device: record.device_id,
                    ..copy!(record)
                }
            }
            sys::KIND_PEER_COPY => {
                let record = &*record.cast::<sys::PeerCopy>();
                let is_source = record.device_id == record.src_device_id;
                let peer_device =
                    [record.src_device_id, record.dst_device_id][usize::from(is_source)];
                announce(batch, peer_device)?;
                Transfer {
                    peer_device,
                    direction: Direction::Peer as u8,
                    ..copy!(record)
                }
            }
            sys::KIND_MEMSET => {
                let record = &*record.cast::<sys::Memset>();
                Transfer {
                    execution: execution!(record),
                    bytes: record.bytes,
                    direction: Direction::Memset as u8,
                    destination: memory(record.memory_kind.try_into().unwrap_or(0)) as u8,
                    ..Transfer::default()
                }
            }
            _ => return Ok(()),
        }
    };
    announce(batch, transfer.execution.device)?;
    batch.event(&transfer, b"")
}

/// # Safety
/// The record's name must be null or a C string.
unsafe fn write_kernel(
    batch: &mut Batch,
    record: &sys::Kernel,
    verdict: Verdict,
) -> Result<(), Full> {
    if (1..WANTED_FROM_NS.load(Relaxed)).contains(&record.start) {
        return Ok(());
    }
    announce(batch, record.device_id)?;
    // A kernel's records share one string, and its address spares us reading a long name each time.
    let name = match record.name.addr() {
        0 => 0,
        key => batch.name(key as u64, || {
            // SAFETY: by the caller's promise.
            unsafe { CStr::from_ptr(record.name) }.to_bytes()
        })?,
    };
    let kernel = Kernel {
        execution: execution!(record),
        name,
        grid: [record.grid_x, record.grid_y, record.grid_z],
        block: [record.block_x, record.block_y, record.block_z],
        registers: record.registers_per_thread.into(),
        static_shared_bytes: record.static_shared_memory,
        dynamic_shared_bytes: record.dynamic_shared_memory,
        local_bytes: record.local_memory_per_thread,
        shared_config_bytes: record.shared_memory_executed,
    };
    match verdict {
        Verdict::Stackless => batch.event(&StacklessKernel { kernel }, b""),
        _ => batch.event(&kernel, b""),
    }
}

fn announce(batch: &mut Batch, device: u32) -> Result<(), Full> {
    batch.device(device, || driver::describe(device))
}

fn direction(kind: u8) -> Direction {
    match kind {
        sys::COPY_HTOD | sys::COPY_HTOA => Direction::HostToDevice,
        sys::COPY_DTOH | sys::COPY_ATOH => Direction::DeviceToHost,
        sys::COPY_DTOD | sys::COPY_ATOA | sys::COPY_ATOD | sys::COPY_DTOA => {
            Direction::DeviceToDevice
        }
        sys::COPY_HTOH => Direction::HostToHost,
        sys::COPY_PTOP => Direction::Peer,
        _ => Direction::Unknown,
    }
}

fn memory(kind: u8) -> Memory {
    match kind {
        sys::MEMORY_PAGEABLE => Memory::Pageable,
        sys::MEMORY_PINNED => Memory::Pinned,
        sys::MEMORY_DEVICE | sys::MEMORY_DEVICE_STATIC => Memory::Device,
        sys::MEMORY_ARRAY => Memory::Array,
        sys::MEMORY_MANAGED | sys::MEMORY_MANAGED_STATIC => Memory::Managed,
        _ => Memory::Unknown,
    }
}
