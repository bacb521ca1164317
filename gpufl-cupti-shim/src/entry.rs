//! Where the driver, NVTX or the Python package starts the shim, and where a fork meets it.

use std::cell::Cell;
use std::env;
use std::ffi::{CStr, c_char, c_void};
use std::mem::ManuallyDrop;
use std::sync::MutexGuard;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use cupti_sys::nvtx::GetExportTable;

use crate::{
    channel, clock, control, driver, guard, losses, nvml, nvtx, process, stacks, status, thread,
    transport, worker, wrappers,
};

/// A block of the Python package names its recorder to its children here. With eBPF the name is empty.
const CHANNEL_VARIABLE: &str = "GPUFL_CHANNEL";

static ENTERED: AtomicBool = AtomicBool::new(false);
static HAS_STARTED_CUDA: AtomicBool = AtomicBool::new(false);

/// Called by the driver inside `cuInit`, perhaps more than once. It always reports success.
#[unsafe(no_mangle)]
pub extern "C" fn InitializeInjection() -> i32 {
    guard::catch(|| start(true));
    1
}

fn start(is_in_cuinit: bool) {
    if !HAS_STARTED_CUDA.swap(true, SeqCst) {
        if enter() && env::var_os(CHANNEL_VARIABLE).is_some_and(|it| it.is_empty()) {
            // The recorder attaches its probes only now that the shim is loaded. It may have ended.
            let until_ns = clock::monotonic() + clock::SECOND;
            let is_over = || transport::listening() || clock::monotonic() > until_ns;
            guard::wait_for(|| is_over().then_some(()));
        }
        driver::connect();
        worker::start(wrappers::intercept_lookups, is_in_cuinit);
    }
}

/// Called by a program that has started `gpufl record --invited` for itself, with the line that it
/// printed. It returns null, or why the process cannot be recorded.
///
/// # Safety
/// `address` must be a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpufl_invite(address: *const c_char) -> *const c_char {
    // SAFETY: by the caller's promise.
    let address = unsafe { CStr::from_ptr(address) }.to_bytes().trim_ascii();
    let failed = Err(c"the shim failed. Set GPUFL_SHIM_DEBUG=1 to see why");
    let outcome = guard::catch(|| invite(address)).unwrap_or(failed);
    outcome.err().map_or(std::ptr::null(), CStr::as_ptr)
}

fn invite(address: &[u8]) -> Result<(), &'static CStr> {
    if process::is_disowned() {
        return Err(c"this process was forked after CUDA had started. Use the spawn start method");
    }
    if !enter() {
        return Err(c"GPUFL_OPT_OUT is set. Unset it to record this process");
    }
    if !address.is_empty() {
        if channel::is_open() {
            return Err(c"this process is being recorded already. End that recording first");
        }
        control::set_channel(address);
        channel::follow();
    }
    if driver::has_started() {
        start(false);
    }
    worker::meet_recorder();
    Ok(())
}

/// Called by a thread of that program, which then waits for the recorder to end.
#[unsafe(no_mangle)]
pub extern "C" fn gpufl_await_end() {
    guard::catch(crate::session::excuse_this_thread);
}

/// Whether ranges reach anybody.
#[unsafe(no_mangle)]
pub extern "C" fn gpufl_is_heard() -> bool {
    has_entered() && transport::listening()
}

/// As `nvtxRangePushA`.
///
/// # Safety
/// `name` must be a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpufl_range_push(name: *const c_char) {
    if has_entered() {
        // SAFETY: by the caller's promise.
        unsafe { nvtx::push_text(name) };
    }
}

/// As `nvtxRangePop`.
#[unsafe(no_mangle)]
pub extern "C" fn gpufl_range_pop() {
    if has_entered() {
        nvtx::pop_text();
    }
}

fn has_entered() -> bool {
    (ENTERED.load(SeqCst) || guard::catch(enter).is_some()) && !process::opted_out()
}

/// Called by each library that uses NVTX, since each has its own tables. It always reports success:
/// on failure NVTX would unload the shim.
///
/// # Safety
/// `get_export_table` must be NVTX's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn InitializeInjectionNvtx2(get_export_table: Option<GetExportTable>) -> i32 {
    // SAFETY: by the caller's promise.
    guard::catch(|| enter().then(|| unsafe { nvtx::install(get_export_table?) }));
    1
}

/// Called for each NVTX extension that a library uses.
///
/// # Safety
/// `module` must be null or NVTX's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn InitializeInjectionNvtxExtension(module: *const c_void) -> i32 {
    // SAFETY: by the caller's promise.
    guard::catch(|| enter().then(|| unsafe { nvtx::install_extension(module) }));
    1
}

/// AddressSanitizer ends a program in which any library is loaded before its own, as a preloaded shim is.
/// It fears for the functions that it replaces, and the shim defines none of those.
#[unsafe(no_mangle)]
pub extern "C" fn __asan_default_options() -> *const c_char {
    c"verify_asan_link_order=0".as_ptr()
}

/// Passes the call on. Without eBPF, nothing else tells of a library's end.
///
/// # Safety
/// As for the C library's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlclose(handle: *mut c_void) -> i32 {
    // SAFETY: the next function of this name is the C library's, or another wrapper of it.
    unsafe {
        let next: Option<unsafe extern "C" fn(*mut c_void) -> i32> =
            std::mem::transmute(libc::dlsym(libc::RTLD_NEXT, c"dlclose".as_ptr()));
        next.map_or(0, |next| stacks::while_unloading(|| next(handle)))
    }
}

/// Prepares for work, and says whether the process may be traced.
fn enter() -> bool {
    process::read_environment();
    if !ENTERED.swap(true, SeqCst) {
        // This library has its own copy of std, so the hook is not the program's.
        if !cfg!(test) {
            std::panic::set_hook(Box::new(|panic| process::debug(format_args!("{panic}"))));
        }
        // SAFETY: the handlers stay mapped, since the library is never unloaded.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
        worker::finish_at_exit();
        if let Some(address) = env::var_os(CHANNEL_VARIABLE).filter(|_| !control::has_channel()) {
            control::set_channel(address.as_encoded_bytes());
        }
    }
    channel::follow();
    !process::opted_out()
}

/// The locks that a forked child may need, in the order that they are always taken in.
type ForkLocks = (
    Option<MutexGuard<'static, ()>>,
    MutexGuard<'static, nvtx::Shared>,
    MutexGuard<'static, status::Status>,
);

thread_local! {
    static HELD: Cell<Option<ManuallyDrop<ForkLocks>>> = const { Cell::new(None) };
}

extern "C" fn before_fork() {
    // A signal handler may fork while its own thread holds a lock, so this wait must end.
    let nvml = nvml::lock_for_fork();
    let locks =
        nvtx::lock_with_timeout().and_then(|nvtx| Some((nvml, nvtx, status::lock_with_timeout()?)));
    HELD.set(locks.map(ManuallyDrop::new));
}

extern "C" fn in_parent() {
    drop(HELD.take().map(ManuallyDrop::into_inner));
}

/// Leaves to the parent everything that happened before the fork.
extern "C" fn in_child() {
    guard::catch(|| {
        // A child that is forked before `cuInit` may still start CUDA for itself.
        if HAS_STARTED_CUDA.load(SeqCst) {
            process::disown();
        }
        thread::forget_id();
        channel::forget();
        losses::forget();
        match HELD.take().map(ManuallyDrop::into_inner) {
            Some((_, mut nvtx, mut status)) => {
                nvtx.disown();
                nvtx::forget_ranges();
                status.reset();
            }
            None => nvtx::abandon(),
        }
    });
}
