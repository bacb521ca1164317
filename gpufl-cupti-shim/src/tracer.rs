//! Decides when to trace, from the probes' semaphore, the control block and other profilers.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Mutex, OnceLock};
use std::thread::{self, Thread};
use std::time::Duration;

use gpufl_abi::control::Tracing;

use crate::cupti::kinds::IfBusy;
use crate::cupti::search::Environment;
use crate::cupti::session::{self, Failure, Session, Stacks};
use crate::governor::Governor;
use crate::guest::{self, Claim};
use crate::{
    clock, control, cupti, driver, engines, guard, nvtx, process, stacks, status, transport,
};

const POLL: Duration = Duration::from_millis(50);
pub const FLUSH_NS: u64 = 500 * clock::MILLISECOND;
const CONFLICT_RETRY_NS: u64 = clock::SECOND;

static TRACER: Mutex<Option<Tracer>> = Mutex::new(None);
static THREAD: OnceLock<Thread> = OnceLock::new();
static STARTED: AtomicBool = AtomicBool::new(false);
/// This is a fork of a process that had started CUDA. Here the thread is gone, and CUPTI hangs.
static DISOWNED: AtomicBool = AtomicBool::new(false);
static EXITING: AtomicBool = AtomicBool::new(false);
static FINISHED: AtomicBool = AtomicBool::new(false);

#[derive(Default)]
struct Tracer {
    environment: Environment,
    session: Option<Session>,
    is_tracing: bool,
    /// Whether tracing goes on only because the job is in a copy.
    is_stop_pending: bool,
    governor: Governor,
    /// Whether `cuInit` is known to be over. Until then only its own thread may call CUPTI.
    may_call_cupti: bool,
    /// Whether CUPTI was lent out by a pause, to a tool that may never unsubscribe.
    was_paused: bool,
    next_try_ns: u64,
    last_flush_ns: u64,
    flushed: u64,
}

/// Called by the driver inside `cuInit`, perhaps more than once. It always reports success.
#[unsafe(no_mangle)]
pub extern "C" fn InitializeInjection() -> i32 {
    if !STARTED.swap(true, SeqCst) {
        guard::catch(initialize);
    }
    1
}

fn initialize() {
    process::enter();
    driver::connect();
    let mut slot = guard::lock(&TRACER);
    let tracer = slot.insert(Tracer {
        environment: Environment::read(),
        ..Tracer::default()
    });
    match spawn() {
        Ok(thread) => _ = THREAD.set(thread),
        Err(error) => {
            let detail = format!("cannot start a thread: {error}. Raise the job's thread limit");
            return status::lock().set(Tracing::Failed, &detail);
        }
    }
    // Starting here, and not on the thread, is what catches the first launch.
    guest::bypass(|| tracer.reconcile(true));
    process::flush_at_exit();
}

/// Starts the thread with signals blocked, so that none meant for the program lands on it. Faults stay
/// open: CUPTI's threads inherit the mask, and a blocked fault kills a program before its handler runs.
fn spawn() -> std::io::Result<Thread> {
    let builder = thread::Builder::new().name("gpufl-shim".into());
    // SAFETY: the sets are plain data, and the calling thread gets its mask back.
    unsafe {
        let (mut all, mut before) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&mut all);
        for fault in [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE] {
            libc::sigdelset(&mut all, fault);
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let spawned = builder.stack_size(4 << 20).spawn(|| guest::bypass(run));
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        spawned.map(|handle| handle.thread().clone())
    }
}

fn run() {
    let with_tracer =
        |step: fn(&mut Tracer)| guard::catch(|| guard::lock(&TRACER).as_mut().map(step));
    let mut inbox = stacks::Inbox::open();
    while !EXITING.load(SeqCst) {
        guard::catch(|| stacks::learn(&mut inbox));
        stacks::flush();
        with_tracer(Tracer::poll);
        thread::park_timeout(POLL);
    }
    stacks::flush();
    with_tracer(Tracer::finish);
    FINISHED.store(true, SeqCst);
}

/// Has the thread make the last flush. The program may be exiting from a signal handler, with one
/// of CUPTI's locks held, so it does not flush itself and does not wait for ever.
pub fn finish() {
    if let Some(thread) = THREAD.get()
        && !is_disowned()
        && !EXITING.swap(true, SeqCst)
    {
        thread.unpark();
        guard::wait_for(|| FINISHED.load(SeqCst).then_some(()));
    }
}

/// Has the thread poll now.
pub fn wake() {
    THREAD.get().map(Thread::unpark);
}

/// Leaves CUPTI to a profiler in the program, which is about to call it.
pub fn step_aside() {
    if STARTED.load(SeqCst)
        && let Some(mut slot) = guard::lock_patiently(&TRACER)
        && let Some(tracer) = slot.as_mut()
    {
        let was_tracing = tracer.is_tracing;
        tracer.stop(IfBusy::Force);
        if was_tracing && !EXITING.load(SeqCst) {
            status::lock().set(Tracing::Conflict, &guest::conflict_detail());
        }
    }
}

/// Called in a forked child. One forked before `cuInit` may still start CUDA for itself.
pub fn disown() {
    DISOWNED.store(STARTED.load(SeqCst), SeqCst);
    session::disown();
}

pub fn is_disowned() -> bool {
    DISOWNED.load(SeqCst)
}

impl Tracer {
    fn poll(&mut self) {
        let request = control::requests().flush;
        self.reconcile(self.may_call_cupti);
        let is_needed = transport::listening() || self.session.is_some();
        if !self.may_call_cupti && is_needed && driver::is_initialized() {
            // The driver answers a little before `cuInit` returns, so CUPTI waits for the next poll.
            self.may_call_cupti = true;
            return;
        }
        let is_due = clock::monotonic() - self.last_flush_ns >= FLUSH_NS;
        let session = self
            .session
            .as_ref()
            .filter(|session| session.has_activity());
        if is_due || request != self.flushed || session.is_some_and(Session::is_crowded) {
            let mut was_put_off = false;
            if let Some(session) = session.filter(|_| self.may_call_cupti) {
                let is_asked = request != self.flushed;
                was_put_off = engines::when_safe(is_asked, || session.flush()).is_none();
                if is_asked {
                    engines::collect();
                }
            }
            if !was_put_off {
                self.last_flush_ns = clock::monotonic();
            }
            if transport::listening() {
                stacks::flush();
                nvtx::lock().flush();
                status::lock().send();
            }
            self.flushed = request;
            control::acknowledge_flush(request);
        }
        if let Some(session) = self.session.as_mut()
            && self.is_tracing
            && self.may_call_cupti
        {
            self.governor.poll(session);
            if !self.is_stop_pending {
                session.follow_engine();
                engines::poll();
            }
        }
        nvtx::lock().follow_agent();
        status::lock().follow_capture();
    }

    /// Brings CUPTI in line with what is wanted now.
    fn reconcile(&mut self, may_call_cupti: bool) {
        let set = |state, detail: &str| status::lock().set(state, detail);
        if self.session.is_some() && !may_call_cupti {
            return;
        }
        self.is_stop_pending = false;
        if process::opted_out() {
            self.stop(IfBusy::Force);
            set(
                Tracing::OptedOut,
                "GPUFL_OPT_OUT is set. Unset it to trace this process",
            );
        } else if control::requests().paused_until_ns > clock::wall() {
            if !self.stop(IfBusy::Wait) {
                return;
            }
            (self.was_paused, self.next_try_ns) = (true, 0);
            set(
                Tracing::Paused,
                "CUPTI is left to other tools. Run `gpufl resume` to take it back",
            );
        } else if let Some((session, error)) =
            self.session.as_ref().zip(cupti::calls::fatal_error())
        {
            // CUPTI has finalized itself, and any call would start it again.
            let failure = session.failure(&format!("CUPTI shut itself down after {error}"));
            (self.session, self.is_tracing) = (None, false);
            session::disown();
            set(failure.state, &failure.detail);
        } else if cupti::calls::fatal_error().is_some() {
            // The failure stands.
        } else if !transport::listening() {
            if !self.stop_by(Session::rest) {
                return;
            }
            self.next_try_ns = 0;
            self.governor = Governor::default();
            set(Tracing::Idle, "");
        } else if !self.is_tracing && may_call_cupti && clock::monotonic() >= self.next_try_ns {
            match self.start() {
                Ok(detail) => set(Tracing::Traced, &detail),
                Err(failure) => {
                    self.stop(IfBusy::Force);
                    // Another tool may leave, but a failure is tried again only for a new agent.
                    self.next_try_ns = match failure.state {
                        Tracing::Conflict => clock::monotonic() + CONFLICT_RETRY_NS,
                        _ => u64::MAX,
                    };
                    set(failure.state, &failure.detail);
                }
            }
        }
    }

    fn start(&mut self) -> Result<String, Failure> {
        let is_lent = match guest::claim() {
            Claim::None => self.was_paused,
            Claim::Subscription => true,
            Claim::Everything => {
                return Err(Failure {
                    state: Tracing::Conflict,
                    detail: guest::conflict_detail(),
                });
            }
        };
        if self.session.is_none() {
            let client = cupti::load(&self.environment).map_err(|detail| Failure {
                state: Tracing::NoCupti,
                detail,
            })?;
            self.session = Some(Session::new(client));
        }
        // Only callbacks can tell which work lies in the capture range.
        let stacks = match is_lent && !control::has_capture_range() {
            true => Stacks::IfPossible,
            false => Stacks::Required,
        };
        guest::displace();
        self.governor.restart(self.was_paused);
        let session = self.session.as_mut().expect("set above");
        let detail = session.start(stacks)?;
        self.was_paused &= !session.is_subscribed();
        self.is_tracing = true;
        // CUPTI registers its destructors as it starts, and the last flush must come before them.
        static ONCE: std::sync::Once = std::sync::Once::new();
        ONCE.call_once(process::flush_at_exit);
        Ok(detail)
    }

    /// Says whether it could.
    fn stop(&mut self, if_busy: IfBusy) -> bool {
        self.stop_by(|session| session.stop(if_busy))
    }

    fn stop_by(&mut self, stop: impl FnOnce(&mut Session) -> bool) -> bool {
        self.is_stop_pending = self.session.as_mut().is_some_and(|session| !stop(session));
        self.is_tracing &= self.is_stop_pending;
        !self.is_stop_pending
    }

    /// Tracing stays on: disabling it could deadlock, and would gain nothing now.
    fn finish(&mut self) {
        if let Some(session) = self.session.as_ref().filter(|_| self.is_tracing) {
            engines::when_safe(true, || session.flush_everything());
            engines::finish();
        }
        status::lock().exit();
        control::acknowledge_flush(control::requests().flush);
    }
}
