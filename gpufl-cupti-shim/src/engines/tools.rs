//! What every engine is given: functions, settings, and words for what goes wrong.

use std::ffi::{CStr, c_char, c_void};
use std::path::Path;
use std::ptr::{null, null_mut};

use cupti_sys::Library;
use cupti_sys::cupti::{INSUFFICIENT_PRIVILEGES, SUCCESS, Version};
use cupti_sys::engines::common::{self as sys, Common, Contexts};
use gpufl_abi::engine::EngineSettings;

use super::filter::Filter;
use crate::cupti::{Client, install_advice};
use crate::{control, driver, process};

/// The error is for people: the cause, and the fix.
pub type Outcome<T = ()> = Result<T, String>;

/// Calls a function of CUPTI's with a parameter block, and gives the block back. It is unsafe:
/// pointers in the fields must be what the function documents.
macro_rules! call {
    ($tools:expr, $function:expr, $block:ident { $($field:ident $(: $value:expr)?),* $(,)? }) => {{
        #[allow(clippy::needless_update)]
        let mut block = $block { $($field $(: $value)?,)* ..Default::default() };
        $tools.check(concat!("CUPTI's ", stringify!($block), " call"), ($function)(&mut block)).map(|()| block)
    }};
}
pub(super) use call;

pub struct Tools {
    pub client: &'static Client,
    pub common: Common,
    contexts: Contexts,
    pub settings: EngineSettings,
    pub filter: Filter,
}

fn too_old(client: &Client, why: &str) -> String {
    let advice = install_advice(driver::version().map(|version| version / 1000));
    format!("{} is too old: {why}. {advice}", client.title)
}

/// The functions that `resolve` finds in CUPTI.
///
/// # Safety
/// `resolve` must be that of a table of CUPTI's functions.
pub unsafe fn functions<T>(
    client: &Client,
    resolve: unsafe fn(&Library) -> Result<T, &'static str>,
) -> Outcome<T> {
    let library = Library::loaded(&client.path).ok_or("CUPTI is no longer loaded")?;
    // SAFETY: by the caller's promise, and the client keeps its library loaded.
    unsafe { resolve(&library) }.map_err(|symbol| too_old(client, &format!("it has no {symbol}")))
}

impl Tools {
    pub fn new(client: &'static Client) -> Outcome<Self> {
        let settings = control::engine_settings();
        let cuda =
            Library::loaded(Path::new("libcuda.so.1")).ok_or("libcuda.so.1 is not loaded")?;
        // SAFETY: each table is resolved in its own library, and the shim keeps both loaded.
        let (common, contexts) = unsafe {
            (
                functions(client, Common::resolve)?,
                Contexts::resolve(&cuda),
            )
        };
        Ok(Self {
            client,
            common,
            contexts: contexts
                .map_err(|symbol| format!("the driver has no {symbol}. Install a newer one"))?,
            filter: Filter::new(gpufl_abi::text_field(&settings.kernel))?,
            settings,
        })
    }

    pub fn require(&self, version: Version, release: &str) -> Outcome {
        match self.client.version < version {
            true => Err(too_old(
                self.client,
                &format!("this needs CUDA {release} or later"),
            )),
            false => Ok(()),
        }
    }

    pub fn check(&self, what: &str, result: u32) -> Outcome {
        let advice = match result {
            SUCCESS => return Ok(()),
            INSUFFICIENT_PRIVILEGES | sys::VIRTUAL_GPU_PRIVILEGES => {
                "Counters are restricted to administrators. Give the job CAP_SYS_ADMIN, or load the nvidia module with NVreg_RestrictProfilingToAdminUsers=0"
            }
            sys::HARDWARE_BUSY | sys::INVALID_OPERATION => {
                "Another profiler or context may hold this GPU's counters. Stop it; for DCGM, run `dcgmi profile --pause`"
            }
            sys::NOT_SUPPORTED | sys::VIRTUAL_GPU | sys::UNKNOWN_CHIP => {
                "This CUPTI cannot do it on this GPU. It needs compute capability 7.5 or later, and a CUPTI that is newer than the GPU"
            }
            sys::OUT_OF_MEMORY => "CUPTI ran out of room. Leave more of the GPU's memory free",
            _ => {
                "Check that no other profiler uses the GPU, and that CUPTI and its libnvperf libraries suit the driver"
            }
        };
        let cause = format!("{what} gave {}", self.client.api.describe(result));
        process::debug(format_args!("{cause}"));
        Err(format!("{cause}. {advice}"))
    }

    /// Readies the profiler API, and names the GPU's chip.
    pub fn chip(&self, context: Context) -> Outcome<*const c_char> {
        use sys::{ChipName, Initialize};
        // SAFETY: the blocks hold no pointers of ours.
        unsafe {
            call!(self, self.common.initialize, Initialize {})?;
            Ok(call!(
                self,
                self.common.chip_name,
                ChipName {
                    device: context.device as usize
                }
            )?
            .name)
        }
    }

    /// The mangled name of a kernel, or nothing. A callback's own `symbolName` can be invalid.
    ///
    /// # Safety
    /// `function` must be a handle that is being launched.
    pub unsafe fn kernel_name(&self, function: *mut c_void) -> &[u8] {
        // The runtime launches a `CUkernel` in place of a `CUfunction`.
        let getters = [self.contexts.function_name, self.contexts.kernel_name];
        let name = getters.into_iter().flatten().find_map(|get| {
            let mut name = null();
            // SAFETY: the driver checks the handle's type, and its names last as long as the kernel.
            unsafe {
                (!function.is_null() && get(&mut name, function) == SUCCESS).then(|| text(name))
            }
        });
        name.unwrap_or_default()
    }

    /// Waits for the calling thread's context. An error in it is the program's to find.
    pub fn synchronize(&self) {
        // SAFETY: the call takes no pointer.
        unsafe { (self.contexts.synchronize)() };
    }

    /// Does `work` with `context` current on this thread, which may be the shim's own.
    pub fn inside<T>(&self, context: Context, work: impl FnOnce() -> T) -> T {
        // SAFETY: an engine is closed before its context is destroyed.
        let pushed = unsafe { (self.contexts.push)(context.handle()) } == SUCCESS;
        let result = work();
        if pushed {
            // SAFETY: the output is writable.
            unsafe { (self.contexts.pop)(&mut null_mut()) };
        }
        result
    }
}

/// The bytes of a C string.
///
/// # Safety
/// `pointer` must be null, or a C string that lasts for `'a`.
pub unsafe fn text<'a>(pointer: *const c_char) -> &'a [u8] {
    if pointer.is_null() {
        &[]
    } else {
        // SAFETY: by the caller's promise.
        unsafe { CStr::from_ptr(pointer) }.to_bytes()
    }
}

/// A CUDA context.
#[derive(Clone, Copy)]
pub struct Context {
    handle: usize,
    pub device: u32,
}

impl Context {
    pub fn new(tools: &Tools, handle: *mut c_void) -> Outcome<Self> {
        let mut device = 0;
        // SAFETY: the handle comes from a callback, and `device` is writable.
        tools.check("cuptiGetDeviceId", unsafe {
            (tools.common.device_id)(handle, &mut device)
        })?;
        Ok(Self {
            handle: handle.expose_provenance(),
            device,
        })
    }

    pub fn handle(self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.handle)
    }
}
