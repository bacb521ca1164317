//! NVTX: the ranges, marks and names that a program gives to its own work.
//!
//! Names and open ranges are followed even with no agent, since one may come while they hold.

mod api;
mod event;
mod names;
mod nccl;
mod shared;
mod stack;
#[cfg(test)]
mod tests;
mod xla;

use std::ffi::c_void;

use cupti_sys::nvtx::{self as sys, CallbackTable, ExtensionModule, GetExportTable};

pub use api::{pop_text, push_text};
pub use shared::{Shared, abandon, finish, lock, lock_with_timeout};
pub use stack::{forget_ranges, path_address, path_hash, refresh, with_path};

/// Fills the tables of one copy of NVTX.
///
/// # Safety
/// `get_export_table` must be NVTX's.
pub unsafe fn install(get_export_table: GetExportTable) -> Option<()> {
    // SAFETY: NVTX's tables give their sizes, and nothing past those is touched.
    unsafe {
        let callbacks = get_export_table(sys::ETID_CALLBACKS);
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
    }
}

/// Fills the table of the payload extension, through which NCCL closes ranges.
///
/// # Safety
/// `module` must be null or NVTX's.
pub unsafe fn install_extension(module: *const c_void) -> Option<()> {
    // SAFETY: the module gives its own size and its segments', and nothing past those is touched.
    unsafe {
        let module = module.cast::<ExtensionModule>().as_ref()?;
        let is_payload = usize::from(module.struct_size) >= size_of::<ExtensionModule>()
            && module.module_id == sys::PAYLOAD_MODULE
            && module.segments_count != 0;
        if !is_payload {
            return None;
        }
        let segment = module.segments.as_ref()?;
        for (id, function) in api::payload_extension() {
            if id < segment.slot_count && !segment.slots.is_null() {
                segment.slots.add(id).write(function);
            }
        }
        Some(())
    }
}
