//! NVTX: the ranges, marks and names that a program gives to its own work.
//!
//! With no agent, a range costs a look at the semaphore. Names are remembered all the same, since a
//! program registers them once.

mod api;
mod capture;
mod event;
mod names;
mod shared;
mod stack;
#[cfg(test)]
mod tests;

use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use cupti_sys::nvtx::{self as sys, CallbackTable, ExtensionModule, GetExportTable};

pub use capture::is_outside as outside_capture;
pub use shared::{Shared, finish, lock, lock_patiently};
pub use stack::{path_address, path_hash, thread_id, with_path};

use crate::{guard, process, transport};

static ABANDONED: AtomicBool = AtomicBool::new(false);

/// Switches NVTX off in a child that was forked while its lock was held.
pub fn abandon() {
    ABANDONED.store(true, Relaxed);
}

fn is_usable() -> bool {
    !ABANDONED.load(Relaxed)
}

#[inline]
fn is_recording() -> bool {
    transport::listening() && is_usable()
}

/// Called by each library that uses NVTX, since each has its own tables. It always reports success:
/// on failure NVTX would unload the shim.
///
/// # Safety
/// `get_export_table` must be NVTX's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn InitializeInjectionNvtx2(get_export_table: Option<GetExportTable>) -> i32 {
    // SAFETY: NVTX's tables give their sizes, and nothing past those is touched.
    guard::catch(|| unsafe {
        process::enter();
        let callbacks = get_export_table.filter(|_| !process::opted_out())?(sys::ETID_CALLBACKS);
        if *callbacks.cast::<usize>().as_ref()? < size_of::<CallbackTable>() {
            return None;
        }
        let get_module_table = (*callbacks.cast::<CallbackTable>()).get_module_table?;
        for (module, functions) in api::modules() {
            let (mut table, mut size) = (std::ptr::null(), 0);
            if get_module_table(module, &mut table, &mut size) == 0 || table.is_null() {
                continue;
            }
            for (id, function) in functions {
                if id < size as usize && !(*table.add(id)).is_null() {
                    (*table.add(id)).write(function);
                }
            }
        }
        Some(())
    });
    1
}

/// Called for each NVTX extension that a library uses. NCCL closes ranges through the payload
/// extension.
///
/// # Safety
/// `module` must be null or NVTX's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn InitializeInjectionNvtxExtension(module: *const c_void) -> i32 {
    // SAFETY: the module gives its own size and its segments', and nothing past those is touched.
    guard::catch(|| unsafe {
        process::enter();
        let module = module.cast::<ExtensionModule>().as_ref()?;
        let is_payload = usize::from(module.struct_size) >= size_of::<ExtensionModule>()
            && module.module_id == sys::PAYLOAD_MODULE
            && module.segments_count != 0;
        if !is_payload || process::opted_out() {
            return None;
        }
        let segment = module.segments.as_ref()?;
        for (id, function) in api::payload_extension() {
            if id < segment.slot_count && !segment.slots.is_null() {
                segment.slots.add(id).write(function);
            }
        }
        Some(())
    });
    1
}
