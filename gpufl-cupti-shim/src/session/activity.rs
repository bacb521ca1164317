//! Turns CUPTI's activity records into ours.

use std::ffi::{CStr, c_void};
use std::sync::atomic::Ordering::Relaxed;

use cupti_sys::activity as sys;
use cupti_sys::cupti::{MAX_LIMIT_REACHED, SUCCESS};
use gpufl_abi::batch::{Direction, DropReason, Execution, Kernel, Memory, Transfer};

use super::pace::Pace;
use super::shared::{self, Shared};
use crate::batch::{Batch, Full};
use crate::cupti::Client;
use crate::{driver, guard, guest, losses, stacks, transport};

/// # Safety
/// The three outputs must be writable.
pub unsafe extern "C" fn requested(buffer: *mut *mut u8, size: *mut usize, records: *mut usize) {
    let lend = || shared::current().and_then(|it| it.buffers.lend(it.flushes_promptly()));
    let lent = guard::catch(lend).flatten();
    // SAFETY: by the caller's promise.
    unsafe {
        (*buffer, *size) = lent.unwrap_or((std::ptr::null_mut(), 0));
        *records = 0;
    }
}

/// # Safety
/// The buffer must come from CUPTI, with `valid` bytes of records.
pub unsafe extern "C" fn completed(
    context: *mut c_void,
    stream: u32,
    buffer: *mut u8,
    size: usize,
    valid: usize,
) {
    // SAFETY: the buffer goes to whoever allocated it, once.
    guard::catch(|| unsafe {
        if let Some(shared) = shared::current().filter(|it| it.buffers.is_lent(buffer)) {
            let mut pace = shared.buffers.pace();
            guard::catch(|| send(&shared, buffer, valid, &mut pace));
            shared.buffers.take_back(buffer, valid, pace);
        } else if !buffer.is_null()
            && let Some(owner) = guest::buffer_owner()
        {
            owner(context, stream, buffer, size, valid);
        }
    });
}

/// # Safety
/// CUPTI must have filled `valid` bytes of `buffer`, and be done with it.
unsafe fn send(shared: &Shared, buffer: *mut u8, valid: usize, pace: &mut Pace) {
    if valid == 0 {
        return;
    }
    // Calls go ahead of their records.
    stacks::flush();
    let (mut batch, mut count) = (Batch::new(), 0);
    // SAFETY: by the caller's promise, and each record has the layout of its kind.
    unsafe {
        for record in records(shared.client, buffer, valid) {
            let Some(record) = record else {
                losses::count(DropReason::BufferUnreadable, 1);
                break;
            };
            let Some((mut ran, bytes)) = execution(record) else {
                continue;
            };
            ran.correlation = shared.correlations.of_record(ran.correlation);
            count += 1;
            pace.note(bytes, ran.end_ns.saturating_sub(ran.start_ns));
            if ran.end_ns == 0 && shared.buffers.is_forced() {
                shared.has_lost_track.store(true, Relaxed);
            }
            if (shared.window.as_ref()).is_none_or(|it| it.keeps(&ran)) && transport::listening() {
                batch.add(|batch| write(batch, record, ran));
            }
        }
    }
    shared.records.fetch_add(count, Relaxed);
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

macro_rules! copy {
    ($record:ident) => {
        Transfer {
            bytes: $record.bytes,
            direction: direction($record.copy_kind) as u8,
            source: memory($record.src_kind) as u8,
            destination: memory($record.dst_kind) as u8,
            ..Transfer::default()
        }
    };
}

/// Also gives the least size of such a record.
///
/// # Safety
/// `record` must point to a whole record.
unsafe fn execution(record: *const sys::Record) -> Option<(Execution, usize)> {
    // Every kind of record has these fields under the same names.
    macro_rules! read {
        ($layout:ident) => {{
            // SAFETY: the kind says which layout the record begins with.
            let record = unsafe { &*record.cast::<sys::$layout>() };
            let execution = Execution {
                start_ns: record.start,
                end_ns: record.end,
                graph_node: record.graph_node_id,
                correlation: record.correlation_id,
                device: record.device_id,
                stream: record.stream_id,
                graph: record.graph_id,
            };
            Some((execution, size_of_val(record)))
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
    execution: Execution,
) -> Result<(), Full> {
    // SAFETY: the kind says which layout the record begins with.
    let transfer = unsafe {
        match (*record).kind {
            sys::KIND_KERNEL | sys::KIND_CONCURRENT_KERNEL => {
                return write_kernel(batch, &*record.cast(), execution);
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
                    bytes: record.bytes,
                    direction: Direction::Memset as u8,
                    destination: memory(record.memory_kind.try_into().unwrap_or(0)) as u8,
                    ..Transfer::default()
                }
            }
            _ => return Ok(()),
        }
    };
    announce(batch, execution.device)?;
    batch.event(
        &Transfer {
            execution,
            ..transfer
        },
        b"",
    )
}

/// # Safety
/// The record's name must be null or a C string.
unsafe fn write_kernel(
    batch: &mut Batch,
    record: &sys::Kernel,
    execution: Execution,
) -> Result<(), Full> {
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
        execution,
        name,
        grid: [record.grid_x, record.grid_y, record.grid_z],
        block: [record.block_x, record.block_y, record.block_z],
        registers: record.registers_per_thread.into(),
        static_shared_bytes: record.static_shared_memory,
        dynamic_shared_bytes: record.dynamic_shared_memory,
        local_bytes: record.local_memory_per_thread,
        shared_config_bytes: record.shared_memory_executed,
    };
    batch.event(&kernel, b"")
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
