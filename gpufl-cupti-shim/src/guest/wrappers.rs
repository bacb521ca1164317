//! The CUPTI functions that the shim exports. Each steps aside, calls the real one, and takes note.

use std::ffi::c_void;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use cupti_sys::Library;
use cupti_sys::activity::{BufferCompleted, BufferRequested, Timestamp};
use cupti_sys::callback::Callback;
use cupti_sys::cupti::{NOT_INITIALIZED, SUCCESS};

use super::{BYPASS, Guest, bypass, with_guest};
use crate::{clock, cupti, guard, loaded, tracer};

macro_rules! wrappers {
    ($(fn $name:ident($($argument:ident: $type:ty),*) => $on_success:expr;)*) => {$(
        /// # Safety
        /// As for CUPTI's function of this name.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($argument: $type),*) -> u32 {
            static REAL: AtomicUsize = AtomicUsize::new(0);
            let Some(address) = guard::catch(|| real(stringify!($name), &REAL)).flatten() else {
                return NOT_INITIALIZED;
            };
            // SAFETY: the address is that of the function with this name and signature.
            let call = || unsafe {
                std::mem::transmute::<usize, unsafe extern "C" fn($($type),*) -> u32>(address)(
                    $($argument),*
                )
            };
            forward(call, $on_success)
        }
    )*};
}

wrappers! {
    fn cuptiSubscribe(handle: *mut *mut c_void, callback: Option<Callback>, data: *mut c_void)
        => |guest| guest.is_subscribed = true;
    fn cuptiSubscribe_v2(
        handle: *mut *mut c_void, callback: Option<Callback>, data: *mut c_void, params: *mut c_void
    ) => |guest| guest.is_subscribed = true;
    fn cuptiUnsubscribe(handle: *mut c_void) => |guest| guest.is_subscribed = false;
    // PyTorch's later sessions begin with these two, since it never unsubscribes.
    fn cuptiActivityRegisterTimestampCallback(timestamp: Option<Timestamp>)
        => |guest| guest.timestamp = timestamp;
    fn cuptiActivityRegisterCallbacks(
        requested: Option<BufferRequested>, completed: Option<BufferCompleted>
    ) => |guest| guest.buffers = requested.zip(completed);
    fn cuptiActivityEnable(kind: u32) => |guest| {
        guest.has_traced = true;
        guest.kinds.retain(|&enabled| enabled != kind);
        guest.kinds.push(kind);
    };
    fn cuptiActivityDisable(kind: u32) => |guest| guest.kinds.retain(|&enabled| enabled != kind);
    fn cuptiFinalize() => |guest| {
        (guest.has_finalized, guest.buffers, guest.timestamp) = (true, None, None);
    };
}

fn forward(call: impl FnOnce() -> u32, on_success: impl FnOnce(&mut Guest)) -> u32 {
    if BYPASS.get() || tracer::is_disowned() {
        return call();
    }
    bypass(|| {
        // The claim comes first, so that the shim's thread cannot start again in between.
        with_guest(|guest| guest.calls += 1);
        tracer::step_aside();
        restore();
    });
    let result = bypass(call).unwrap_or(NOT_INITIALIZED);
    guard::catch(|| {
        with_guest(|guest| {
            guest.calls -= 1;
            guest.last_call_ns = Some(clock::monotonic());
            if result == SUCCESS {
                on_success(guest);
            }
        });
    });
    result
}

/// Puts back the guest's callbacks, which it may have registered once for all its sessions.
fn restore() {
    let displaced = with_guest(|guest| {
        std::mem::take(&mut guest.is_displaced).then_some((guest.buffers, guest.timestamp))
    });
    let Some((client, (buffers, timestamp))) = cupti::client().zip(displaced) else {
        return;
    };
    // SAFETY: these are the functions that the guest gave to CUPTI, and it is calling CUPTI now.
    unsafe {
        if let Some((register, timestamp)) = client.api.register_timestamp.zip(timestamp) {
            register(timestamp);
        }
        if let Some((requested, completed)) = buffers {
            (client.api.register_buffers)(requested, completed);
        }
    }
}

/// The function that the caller would have reached without the shim.
///
/// `RTLD_NEXT` would miss it: Python loads its extensions, and so their CUPTI, with `RTLD_LOCAL`.
/// The program's own CUPTI comes before one that the shim loaded.
fn real(name: &str, cache: &AtomicUsize) -> Option<usize> {
    if let known @ 1.. = cache.load(Relaxed) {
        return Some(known);
    }
    let shim = loaded::base_of(real as *const () as usize);
    let ours = cupti::client()
        .filter(|client| client.is_ours)
        .and_then(|client| loaded::base_of(client.api.get_version as usize));
    let mut fallback = None;
    for library in loaded::paths()
        .iter()
        .filter_map(|path| Library::loaded(path))
    {
        let Some(address) = library.symbol(name).map(|symbol| symbol.as_ptr() as usize) else {
            continue;
        };
        match loaded::base_of(address) {
            base if base == shim => {}
            base if base == ours => fallback = Some(address),
            _ => {
                library.keep();
                cache.store(address, Relaxed);
                return Some(address);
            }
        }
    }
    fallback
}
