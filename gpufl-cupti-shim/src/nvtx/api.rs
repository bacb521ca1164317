//! The functions that go into NVTX's tables.
//!
//! `FORM` says what a function's last pointer is: see [`event::read`]. Every one of them is unsafe
//! in the same way: its pointers must be what NVTX's header asks of the program.

use std::ffi::{CStr, c_void};

use cupti_sys::nvtx::{
    self as sys, NO_PUSH_POP_TRACKING, PayloadData, ResourceAttributes, SchemaAttributes,
};
use gpufl_abi::batch::{RangeKind, Resource};

use super::event::{self, ATTRIBUTES as EX, PAYLOAD_DATA};
use super::names::Handle;
use super::shared::{self, Opened, is_usable};
use super::{nccl, stack, xla};
use crate::guard::catch;
use crate::{cupti, transport};

const A: i32 = sys::MESSAGE_ASCII;
const W: i32 = sys::MESSAGE_UNICODE;

type Pointer = *const c_void;
/// Pairs of a slot's id and a function's address.
type Slots = Vec<(usize, usize)>;

macro_rules! slots {
    ($($id:ident => $function:expr,)*) => {
        vec![$((sys::$id, $function as *const () as usize)),*]
    };
}

/// Slots that are left out, such as the one that destroys a domain, become no-ops.
pub fn modules() -> [(u32, Slots); 4] {
    let core = slots! {
        CORE_MARK_EX => mark::<EX>,
        CORE_MARK_A => mark::<A>,
        CORE_MARK_W => mark::<W>,
        CORE_RANGE_START_EX => start::<EX>,
        CORE_RANGE_START_A => start::<A>,
        CORE_RANGE_START_W => start::<W>,
        CORE_RANGE_END => end,
        CORE_RANGE_PUSH_EX => push::<EX>,
        CORE_RANGE_PUSH_A => push::<A>,
        CORE_RANGE_PUSH_W => push::<W>,
        CORE_RANGE_POP => pop,
        CORE_NAME_CATEGORY_A => name_category::<A>,
        CORE_NAME_CATEGORY_W => name_category::<W>,
        CORE_NAME_OS_THREAD_A => name_number::<A, { sys::RESOURCE_THREAD }>,
        CORE_NAME_OS_THREAD_W => name_number::<W, { sys::RESOURCE_THREAD }>,
    };
    let core2 = slots! {
        CORE2_MARK_EX => domain_mark::<EX>,
        CORE2_RANGE_START_EX => domain_start::<EX>,
        CORE2_RANGE_END => domain_end,
        CORE2_RANGE_PUSH_EX => domain_push::<EX>,
        CORE2_RANGE_POP => domain_pop,
        CORE2_RESOURCE_CREATE => create_resource,
        CORE2_NAME_CATEGORY_A => domain_name_category::<A>,
        CORE2_NAME_CATEGORY_W => domain_name_category::<W>,
        CORE2_REGISTER_STRING_A => register_string::<A>,
        CORE2_REGISTER_STRING_W => register_string::<W>,
        CORE2_CREATE_A => create_domain::<A>,
        CORE2_CREATE_W => create_domain::<W>,
    };
    let cuda = slots! {
        CUDA_DEVICE_A => name_number::<A, { sys::RESOURCE_CUDA_DEVICE }>,
        CUDA_DEVICE_W => name_number::<W, { sys::RESOURCE_CUDA_DEVICE }>,
        CUDA_CONTEXT_A => name_handle::<A, { sys::RESOURCE_CUDA_CONTEXT }>,
        CUDA_CONTEXT_W => name_handle::<W, { sys::RESOURCE_CUDA_CONTEXT }>,
        CUDA_STREAM_A => name_handle::<A, { sys::RESOURCE_CUDA_STREAM }>,
        CUDA_STREAM_W => name_handle::<W, { sys::RESOURCE_CUDA_STREAM }>,
        CUDA_EVENT_A => name_handle::<A, { sys::RESOURCE_CUDA_EVENT }>,
        CUDA_EVENT_W => name_handle::<W, { sys::RESOURCE_CUDA_EVENT }>,
    };
    let cudart = slots! {
        CUDART_DEVICE_A => name_number::<A, { sys::RESOURCE_CUDA_DEVICE }>,
        CUDART_DEVICE_W => name_number::<W, { sys::RESOURCE_CUDA_DEVICE }>,
        CUDART_STREAM_A => name_handle::<A, { sys::RESOURCE_CUDA_STREAM }>,
        CUDART_STREAM_W => name_handle::<W, { sys::RESOURCE_CUDA_STREAM }>,
        CUDART_EVENT_A => name_handle::<A, { sys::RESOURCE_CUDA_EVENT }>,
        CUDART_EVENT_W => name_handle::<W, { sys::RESOURCE_CUDA_EVENT }>,
    };
    [
        (sys::MODULE_CORE, core),
        (sys::MODULE_CORE2, core2),
        (sys::MODULE_CUDA, cuda),
        (sys::MODULE_CUDART, cudart),
    ]
}

/// Most take the same arguments as their plain forms and then more, which C lets a callee ignore.
pub fn payload_extension() -> Slots {
    slots! {
        EXT_SCHEMA_REGISTER => register_schema,
        EXT_MARK_PAYLOAD => domain_mark::<PAYLOAD_DATA>,
        EXT_RANGE_PUSH_PAYLOAD => domain_push::<PAYLOAD_DATA>,
        EXT_RANGE_POP_PAYLOAD => pop_payload,
        EXT_RANGE_START_PAYLOAD => domain_start::<PAYLOAD_DATA>,
        EXT_RANGE_END_PAYLOAD => domain_end,
    }
}

pub unsafe extern "C" fn domain_mark<const FORM: i32>(domain: Handle, argument: Pointer) {
    if transport::listening() && is_usable() {
        catch(|| {
            // SAFETY: see the module's contract.
            let event = unsafe { event::read(FORM, argument) };
            Opened::new(RangeKind::Mark, domain, &event).close(&event.name);
        });
    }
}

pub unsafe extern "C" fn domain_start<const FORM: i32>(domain: Handle, argument: Pointer) -> u64 {
    let start = || {
        // SAFETY: see the module's contract.
        let event = unsafe { event::read(FORM, argument) };
        let id = shared::start(domain, &event)?;
        stack::start(id, domain, &event.name);
        Some(id)
    };
    // Zero is the id of a range that is not recorded.
    is_usable().then(|| catch(start)?).flatten().unwrap_or(0)
}

pub extern "C" fn end(id: u64) {
    if id != 0 && is_usable() {
        catch(|| shared::end(id, stack::end(id)));
    }
}

/// Like [`domain_pop`], it returns what NVTX does with no tool, so the shim changes nothing.
pub unsafe extern "C" fn domain_push<const FORM: i32>(domain: Handle, argument: Pointer) -> i32 {
    if is_usable() {
        // SAFETY: see the module's contract.
        catch(|| unsafe {
            let event = event::read(FORM, argument);
            stack::push(domain, &event);
            if domain.text() == nccl::DOMAIN {
                nccl::push(&event.name, event.data);
            }
        });
    }
    NO_PUSH_POP_TRACKING
}

pub unsafe fn push_text(name: *const std::ffi::c_char) {
    // SAFETY: see the module's contract.
    unsafe { domain_push::<A>(Handle::DEFAULT, name.cast()) };
}

pub fn pop_text() {
    domain_pop(Handle::DEFAULT);
}

pub extern "C" fn domain_pop(domain: Handle) -> i32 {
    // SAFETY: there is no payload.
    unsafe { pop_payload(domain, std::ptr::null(), 0) }
}

pub unsafe extern "C" fn pop_payload(
    domain: Handle,
    data: *const PayloadData,
    count: usize,
) -> i32 {
    if is_usable() {
        catch(|| {
            if domain.text() == nccl::DOMAIN {
                // SAFETY: see the module's contract.
                unsafe { nccl::pop(if count == 0 { std::ptr::null() } else { data }) };
            }
            stack::pop(domain);
        });
    }
    NO_PUSH_POP_TRACKING
}

/// Runs `change` on the shared state with a name from the program, with or without an agent.
unsafe fn with_name<T: Default>(
    form: i32,
    name: Pointer,
    change: impl FnOnce(&mut shared::Shared, &[u8]) -> T,
) -> T {
    let run = || {
        // SAFETY: see the module's contract.
        let name = unsafe { event::text(form, name) };
        change(&mut shared::lock(), &name)
    };
    is_usable()
        .then(|| catch(run))
        .flatten()
        .unwrap_or_default()
}

unsafe fn name_resource(domain: Handle, kind: i32, id: u64, form: i32, name: Pointer) {
    let number = u64::from(id as u32);
    let key = match kind {
        sys::RESOURCE_THREAD => (Resource::Thread, number),
        sys::RESOURCE_CUDA_DEVICE | sys::RESOURCE_CUDART_DEVICE => (Resource::Device, number),
        sys::RESOURCE_CUDA_CONTEXT => (Resource::Context, id),
        sys::RESOURCE_CUDA_EVENT | sys::RESOURCE_CUDART_EVENT => (Resource::Event, id),
        sys::RESOURCE_CUDA_STREAM | sys::RESOURCE_CUDART_STREAM => {
            // SAFETY: the program is naming the stream, so it is alive.
            let stream = unsafe { cupti::stream_id(id as *mut c_void) };
            stream.map_or((Resource::Other, id), |id| (Resource::Stream, id.into()))
        }
        _ => (Resource::Other, id),
    };
    // SAFETY: see the module's contract.
    unsafe {
        with_name(form, name, |shared, name| {
            shared.name_resource(key, domain, name)
        })
    };
}

/// Declares functions that only pass their arguments on.
macro_rules! adapters {
    ($(fn $name:ident$(<$(const $constant:ident),*>)?($($argument:ident: $type:ty),*)
       $(-> $result:ty)? $body:block)*) => {$(
        #[allow(unused_unsafe, reason = "some of the bodies are safe")]
        pub unsafe extern "C" fn $name$(<$(const $constant: i32),*>)?($($argument: $type),*)
        $(-> $result)? {
            // SAFETY: see the module's contract.
            unsafe { $body }
        }
    )*};
}

adapters! {
    fn mark<const FORM>(argument: Pointer) { domain_mark::<FORM>(Handle::DEFAULT, argument) }
    fn start<const FORM>(argument: Pointer) -> u64 {
        domain_start::<FORM>(Handle::DEFAULT, argument)
    }
    fn push<const FORM>(argument: Pointer) -> i32 { domain_push::<FORM>(Handle::DEFAULT, argument) }
    fn pop() -> i32 { domain_pop(Handle::DEFAULT) }
    fn domain_end(_domain: Handle, id: u64) { end(id) }
    fn create_domain<const FORM>(name: Pointer) -> Handle {
        with_name(FORM, name, |shared, name| shared.names.register(name))
    }
    fn register_string<const FORM>(domain: Handle, text: Pointer) -> Handle {
        with_name(FORM, text, |shared, start| match domain.text() {
            xla::DOMAIN if FORM == A && !text.is_null() => {
                let kept = xla::shorten(CStr::from_ptr(text.cast()).to_bytes());
                shared.names.register(&kept[..kept.len().min(event::MAX_NAME)])
            }
            _ => shared.names.register(start),
        })
    }
    // Zero says that the schema is not known.
    fn register_schema(domain: Handle, attributes: *const SchemaAttributes) -> u64 {
        let id = || (domain.text() == xla::DOMAIN).then(|| xla::schema_id(attributes))?;
        catch(id).flatten().unwrap_or(0)
    }
    fn name_category<const FORM>(category: u32, name: Pointer) {
        domain_name_category::<FORM>(Handle::DEFAULT, category, name)
    }
    fn domain_name_category<const FORM>(domain: Handle, category: u32, name: Pointer) {
        with_name(FORM, name, |shared, name| shared.name_category(domain, category, name))
    }
    fn name_number<const FORM, const KIND>(id: u32, name: Pointer) {
        name_resource(Handle::DEFAULT, KIND, id.into(), FORM, name)
    }
    fn name_handle<const FORM, const KIND>(id: u64, name: Pointer) {
        name_resource(Handle::DEFAULT, KIND, id, FORM, name)
    }
    // A name outlives its resource in a recording, so there is no handle to give.
    fn create_resource(domain: Handle, attributes: Pointer) -> Pointer {
        let ResourceAttributes { identifier_type, identifier, message_type, message, .. } =
            event::read_sized(attributes);
        if !message.is_null() {
            name_resource(domain, identifier_type, identifier, message_type, message);
        }
        std::ptr::null()
    }
}
