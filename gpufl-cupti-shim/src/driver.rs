//! Questions for the driver that loaded the shim.

use std::ffi::c_void;
use std::path::Path;
use std::ptr::null_mut;
use std::sync::OnceLock;

use cupti_sys::Library;
use cupti_sys::driver::{self as sys, Driver, Events, SUCCESS};
use gpufl_abi::batch::Device;

use crate::clock;

static DRIVER: OnceLock<Option<Driver>> = OnceLock::new();
static EVENTS: OnceLock<Events> = OnceLock::new();
static GPUS: OnceLock<Vec<Gpu>> = OnceLock::new();

struct Gpu {
    limits: Device,
    model: [u8; 256],
}

/// Finds the driver's functions. It takes the loader's lock, so no callback may be the first.
pub fn connect() {
    DRIVER.get_or_init(|| {
        let library = Library::loaded(Path::new("libcuda.so.1"))?;
        // SAFETY: this is the CUDA driver, and it is kept.
        let driver = unsafe { Driver::resolve(&library) };
        // SAFETY: the same.
        let _ = unsafe { Events::resolve(&library) }.map(|events| EVENTS.set(events));
        library.keep();
        driver.ok()
    });
}

/// Whether the program has started CUDA already, and so without the shim.
pub fn has_started() -> bool {
    Library::loaded(Path::new("libcuda.so.1")).is_some() && {
        connect();
        count_devices().is_some()
    }
}

fn driver() -> Option<&'static Driver> {
    DRIVER.get()?.as_ref()
}

/// The newest CUDA version that the driver supports, such as 13000. It is safe inside `cuInit`.
pub fn version() -> Option<u32> {
    let mut version = 0;
    // SAFETY: `version` is writable.
    (unsafe { (driver()?.get_version)(&mut version) } == SUCCESS).then_some(version)
}

/// It needs no context, and waits for nothing.
pub fn count_devices() -> Option<i32> {
    let mut count = 0;
    // SAFETY: `count` is writable.
    (unsafe { (driver()?.device_count)(&mut count) } == SUCCESS).then_some(count)
}

/// Whether `cuInit` has succeeded. The first yes also learns what the GPUs are, so that neither a
/// buffer callback nor an exiting process has to ask.
pub fn is_initialized() -> bool {
    let Some(driver) = driver() else { return true };
    if GPUS.get().is_none() {
        let Some(count) = count_devices() else {
            return false;
        };
        // Not `get_or_init`: a callback that holds a driver lock must not wait for another thread.
        let _ = GPUS.set((0..count).map(|ordinal| query(driver, ordinal)).collect());
    }
    true
}

/// A GPU and its model. CUPTI's device ids are CUDA's ordinals, after `CUDA_VISIBLE_DEVICES`.
pub fn describe(id: u32) -> (Device, &'static [u8]) {
    is_initialized();
    let gpu = GPUS.get().and_then(|gpus| gpus.get(id as usize));
    let limits = gpu.map(|gpu| gpu.limits).unwrap_or_default();
    let model = gpu.map_or(&[][..], |gpu| gpufl_abi::text_field(&gpu.model));
    (Device { id, ..limits }, model)
}

fn query(driver: &Driver, ordinal: i32) -> Gpu {
    let (mut handle, mut uuid, mut memory_bytes, mut model) = (ordinal, [0; 16], 0, [0u8; 256]);
    // SAFETY: each output is writable, and of the size that the function expects or is told.
    unsafe {
        driver.device.map(|get| get(&mut handle, ordinal));
        // Only the second version tells MIG instances apart.
        let get_uuid = driver.device_uuid_v2.or(driver.device_uuid);
        get_uuid.map(|get| get(&mut uuid, handle));
        let (get_memory, get_name) = (driver.device_memory, driver.device_name);
        get_memory.map(|get| get(&mut memory_bytes, handle));
        get_name.map(|get| get(model.as_mut_ptr().cast(), model.len() as i32, handle));
    }
    let attribute = |attribute| {
        let mut value = 0;
        if let Some(get) = driver.device_attribute {
            // SAFETY: `value` is writable.
            unsafe { get(&mut value, attribute, handle) };
        }
        value
    };
    let limits = Device {
        uuid,
        memory_bytes,
        compute_major: attribute(sys::COMPUTE_MAJOR) as u16,
        compute_minor: attribute(sys::COMPUTE_MINOR) as u16,
        sm_count: attribute(sys::SM_COUNT),
        warp_size: attribute(sys::WARP_SIZE),
        max_threads_per_sm: attribute(sys::THREADS_PER_SM),
        max_blocks_per_sm: attribute(sys::BLOCKS_PER_SM),
        registers_per_sm: attribute(sys::REGISTERS_PER_SM),
        shared_bytes_per_sm: attribute(sys::SHARED_PER_SM),
        reserved_shared_bytes_per_block: attribute(sys::RESERVED_SHARED),
        driver_version: version().unwrap_or(0),
        ..Device::default()
    };
    Gpu { limits, model }
}

/// Whether the driver is new enough for [`is_busy`].
pub fn can_query_contexts() -> bool {
    EVENTS.get().is_some()
}

/// Whether a context still has work at `deadline_ns`, by the monotonic clock. A driver older than CUDA
/// 12.5 cannot tell, and says no. Asking breaks any stream capture that is open.
///
/// # Safety
/// The context must stay alive.
pub unsafe fn is_busy(context: *mut c_void, deadline_ns: u64) -> bool {
    let Some(api) = EVENTS.get() else {
        return false;
    };
    let (mut event, mut has_work) = (null_mut(), false);
    // SAFETY: each output is writable, and the event is used only between its making and its end.
    unsafe {
        if (api.push)(context) == SUCCESS {
            if (api.create)(&mut event, sys::EVENT_DISABLE_TIMING) == SUCCESS {
                has_work = (api.record_context)(context, event) == SUCCESS;
                while has_work && clock::monotonic() < deadline_ns {
                    has_work = (api.query)(event) == sys::NOT_READY;
                }
                has_work &= (api.query)(event) == sys::NOT_READY;
                (api.destroy)(event);
            }
            (api.pop)(&mut null_mut());
        }
    }
    has_work
}

/// Asks [`is_busy`] of each GPU's primary context.
pub fn is_any_primary_busy(deadline_ns: u64) -> bool {
    let Some((api, gpus)) = EVENTS.get().zip(GPUS.get()) else {
        return false;
    };
    // SAFETY: each output is writable, and the context is used only while it is retained.
    (0..gpus.len() as i32).any(|ordinal| unsafe {
        let (mut device, mut flags, mut is_active, mut context) = (0, 0, 0, null_mut());
        (api.device)(&mut device, ordinal);
        (api.primary_state)(device, &mut flags, &mut is_active);
        if is_active == 0 || (api.retain_primary)(&mut context, device) != SUCCESS {
            return false;
        }
        let has_work = is_busy(context, deadline_ns);
        (api.release_primary)(device);
        has_work
    })
}

/// Whether an address is ordinary host memory, which the driver knows nothing of.
pub fn is_pageable(address: u64) -> bool {
    let Some(get) = driver().and_then(|driver| driver.pointer_attributes) else {
        return false;
    };
    let mut memory_type = 0u32;
    let output = (&raw mut memory_type).cast();
    // SAFETY: there is one attribute, and one output of its size. The address is not followed.
    // The plural function is the one that does not fail on such memory.
    unsafe { get(1, &sys::POINTER_MEMORY_TYPE, &output, address) == SUCCESS && memory_type == 0 }
}

/// Appends a graph's nodes in the order that the driver clones them: those of a child graph come
/// just before the node that holds it.
///
/// # Safety
/// `graph` must be a live graph.
pub unsafe fn graph_nodes(graph: *mut c_void, out: &mut Vec<*mut c_void>) -> Option<()> {
    let driver = driver()?;
    let check = |result| (result == SUCCESS).then_some(());
    // SAFETY: the handles come from the live graph, and `nodes` has room for `count`.
    unsafe {
        let mut count = 0;
        check(driver.graph_nodes?(graph, null_mut(), &mut count))?;
        let mut nodes = vec![null_mut(); count];
        if count != 0 {
            check(driver.graph_nodes?(graph, nodes.as_mut_ptr(), &mut count))?;
        }
        for node in nodes.into_iter().take(count) {
            let (mut node_type, mut child) = (0, null_mut());
            check(driver.node_type?(node, &mut node_type))?;
            if node_type == sys::NODE_TYPE_GRAPH {
                check(driver.child_graph?(node, &mut child))?;
                graph_nodes(child, out)?;
            }
            out.push(node);
        }
    }
    Some(())
}
