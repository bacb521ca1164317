//! The shim's own thread, which drives the tracer, and how the program's threads reach it.

use std::ffi::OsString;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Mutex, OnceLock};
use std::thread::{self, Thread};
use std::time::Duration;

use gpufl_abi::control::Tracing;

use crate::tracer::{Hooks, POLL_NS, Tracer};
use crate::{
    backward, channel, clock, guard, guest, heartbeat, last_thread, nvtx, process, stacks, status,
};

static TRACER: Mutex<Option<Tracer>> = Mutex::new(None);
static THREAD: OnceLock<Thread> = OnceLock::new();
static EXITING: AtomicBool = AtomicBool::new(false);
static FINISHED: AtomicBool = AtomicBool::new(false);

/// The thread spends at most one part in this many on looking at the process's mappings.
const THRIFT: u64 = 500;

/// Called once, inside `cuInit` or after it. `on_load` is called once the shim may have loaded CUPTI.
pub fn start(on_load: fn(), is_in_cuinit: bool) {
    meet_recorder();
    let mut slot = guard::lock(&TRACER);
    let tracer = slot.insert(Tracer::new(Hooks {
        on_load,
        on_start: finish_at_exit,
    }));
    match spawn() {
        Ok(thread) => _ = THREAD.set(thread),
        Err(error) => {
            let detail = format!("cannot start a thread: {error}. Raise the job's thread limit");
            return status::lock().set(Tracing::Failed, &detail);
        }
    }
    // Starting here, and not on the thread, is what catches the first launch.
    match is_in_cuinit {
        true => _ = guest::bypass(|| tracer.start_in_cuinit()),
        false => {
            status::lock().set(Tracing::Idle, "");
            on_load();
        }
    }
    finish_at_exit();
}

/// Readies the calling thread for a channel that has just opened.
pub fn meet_recorder() {
    follow_libraries(&mut None);
    stacks::sample_this_thread();
}

/// Does for the channel what an agent does as a process loads a library.
fn follow_libraries(seen: &mut Option<u64>) {
    let changes = channel::current().and_then(|it| stacks::send_new_mappings(it, THRIFT));
    if changes.is_some() && std::mem::replace(seen, changes) != changes {
        stacks::find_python();
        backward::hook();
    }
}

/// Starts the thread with signals blocked, so that none meant for the program lands on it. Faults stay
/// open: CUPTI's threads inherit the mask, and a blocked fault kills a program before its handler runs.
fn spawn() -> std::io::Result<Thread> {
    let builder = thread::Builder::new().name("gpufl-shim".into());
    let starter = crate::thread::id();
    let run = move || guest::bypass(|| run(starter));
    // SAFETY: the sets are plain data, and the calling thread gets its mask back.
    unsafe {
        let (mut all, mut before) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&mut all);
        for fault in [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE] {
            libc::sigdelset(&mut all, fault);
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let spawned = builder.stack_size(4 << 20).spawn(run);
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        spawned.map(|handle| handle.thread().clone())
    }
}

fn run(starter: u32) {
    let mut inbox = stacks::Inbox::open();
    // The thread that started the shim is the program's whatever signals it blocks. It may still be in `cuInit`.
    let (mut survivors, mut libraries) = (vec![starter.to_string().into()], None);
    while !EXITING.load(SeqCst) && guard::catch(|| is_last(&mut survivors)) != Some(true) {
        guard::catch(|| {
            channel::follow();
            follow_libraries(&mut libraries);
            heartbeat::start_if_needed();
        });
        stacks::flush();
        let rest_ns = guard::catch(|| guard::lock(&TRACER).as_mut().map(Tracer::poll));
        let due_ns = clock::monotonic() + rest_ns.flatten().unwrap_or(POLL_NS);
        // A wake-up before then is only for new stacks.
        while let Some(rest_ns) = due_ns.checked_sub(clock::monotonic())
            && !EXITING.load(SeqCst)
        {
            thread::park_timeout(Duration::from_nanos(rest_ns));
            guard::catch(|| stacks::learn(&mut inbox));
        }
    }
    stacks::flush();
    guard::catch(heartbeat::finish);
    guard::catch(|| guard::lock(&TRACER).take().map(Tracer::finish));
    FINISHED.store(true, SeqCst);
    if !EXITING.load(SeqCst) {
        // The program's exit handlers will run on this thread.
        // SAFETY: all zeros is the empty set.
        unsafe {
            libc::pthread_sigmask(libc::SIG_SETMASK, &std::mem::zeroed(), std::ptr::null_mut())
        };
    }
}

/// Whether this is the only thread left, in which case the process exits as it returns.
///
/// CUPTI's threads end with the session. `survivors` are known to be the program's: at first the thread that
/// started the shim, and later those that outlived a session. No session is ended until one of them has gone.
fn is_last(survivors: &mut Vec<OsString>) -> bool {
    let Some(mut threads) = last_thread::helper_threads() else {
        return false;
    };
    if survivors.is_empty() || survivors.iter().any(|it| !threads.contains(it)) {
        let step_aside = |tracer: &mut Tracer| tracer.step_aside(Tracing::Idle, "");
        guard::lock(&TRACER).as_mut().map(step_aside);
        threads = last_thread::helper_threads().unwrap_or_default();
        survivors.clone_from(&threads);
    }
    threads.len() == 1
}

/// Arranges for the last flush to come before the destructors of all that has started by now.
///
/// The program may be exiting from a signal handler, with one of CUPTI's locks held. So the flush is left
/// to the thread, and is not awaited for ever.
pub fn finish_at_exit() {
    extern "C" fn on_exit() {
        guard::catch(|| {
            nvtx::finish();
            let Some(thread) = THREAD.get().filter(|_| !process::is_disowned()) else {
                return;
            };
            crate::communicators::note_exit();
            if !EXITING.swap(true, SeqCst) {
                thread.unpark();
                guard::wait_for(|| FINISHED.load(SeqCst).then_some(()));
            }
        });
    }
    // SAFETY: the handler stays mapped, and may run any number of times.
    unsafe { libc::atexit(on_exit) };
}

/// Leaves CUPTI to a profiler in the program, as that profiler left it, and says whether it could.
pub fn step_aside() -> bool {
    // The lock also keeps the guest's other threads out until its settings are whole. One of them may
    // hold it for longer than one timeout.
    let slot = (0..3).find_map(|_| guard::lock_with_timeout(&TRACER));
    slot.is_some_and(|mut slot| {
        slot.as_mut()
            .is_none_or(|tracer| tracer.step_aside(Tracing::Conflict, &guest::conflict_detail()))
            .then(guest::restore)
            .is_some()
    })
}
