//! CPU samples for the channel: a timer on a thread's own CPU time signals it, and it sends its stack.
//!
//! The program must not notice:
//!
//! - `SIGURG` is ignored by default, so one that outlives our handler does nothing. It is used only if
//!   the program has no handler of its own.
//! - The timer fires once, and only our handler sets it again. A handler that replaces ours gets at most
//!   one signal for each thread.
//! - From Linux 5.10, or 5.16 on arm64, such a timer signals a thread only as that returns to user space.
//!   So it never cuts a system call short.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ptr::{NonNull, null_mut};
use std::sync::OnceLock;

use gpufl_abi::ring::{Event, Source};
use nix::sys::signal::{SigSet, Signal};

use super::capture::{Capturer, Python};
use crate::channel::{self, Channel};
use crate::thread::ThreadStack;
use crate::{arch, clock, guard, nvtx};

/// Once its timer is set, only the signal handler touches it.
struct Sampler {
    timer: c_int,
    /// That of the channel.
    serial: u64,
    /// The thread's CPU time at which the next sample is due.
    due_ns: u64,
    ranges: u64,
    capturer: Box<Capturer>,
}

/// A thread's timer.
struct Timer {
    id: c_int,
    pid: u32,
    sampler: NonNull<Sampler>,
}

thread_local! {
    /// The last channel for which the thread was asked.
    static SERIAL: Cell<u64> = const { Cell::new(0) };
    static TIMER: Cell<Option<Timer>> = const { Cell::new(None) };
}

/// Samples the calling thread for as long as the channel is open.
#[inline(always)]
pub fn start(channel: Channel, stack: impl FnOnce() -> ThreadStack) {
    if SERIAL.replace(channel.serial) != channel.serial {
        let _ = TIMER.try_with(|timer| timer.set(Timer::start(channel.serial, stack())));
    }
}

impl Timer {
    #[cold]
    fn start(serial: u64, stack: ThreadStack) -> Option<Self> {
        let is_blocked = SigSet::thread_get_mask().ok()?.contains(Signal::SIGURG);
        (channel::sample_period_ns() != 0 && !is_blocked && has_handler()).then_some(())?;
        let mut sampler = Box::new(Sampler {
            timer: 0,
            serial,
            due_ns: clock::thread_cpu(),
            ranges: nvtx::path_address(),
            capturer: Capturer::new(stack),
        });
        // SAFETY: the event is plain data. glibc 2.28 has the wrappers of these calls in another library.
        unsafe {
            let mut event: libc::sigevent = std::mem::zeroed();
            (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_THREAD_ID, libc::SIGURG);
            event.sigev_notify_thread_id = sampler.capturer.tid as c_int;
            event.sigev_value.sival_ptr = (&raw mut *sampler).cast();
            let (clock, id) = (libc::CLOCK_THREAD_CPUTIME_ID, &raw mut sampler.timer);
            (libc::syscall(libc::SYS_timer_create, clock, &event, id) == 0).then_some(())?;
        }
        sampler.advance(1);
        Some(Self {
            id: sampler.timer,
            pid: std::process::id(),
            sampler: Box::leak(sampler).into(),
        })
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        // A forked child has none of its parent's timers, and may have given their ids to others.
        if self.pid == std::process::id() {
            // SAFETY: the timer is ours. Its last signal is handled as the call returns, unless blocked.
            unsafe { libc::syscall(libc::SYS_timer_delete, self.id) };
        }
        if SigSet::thread_get_mask().is_ok_and(|mask| !mask.contains(Signal::SIGURG)) {
            // SAFETY: it came from a box, and no signal can name it any more.
            drop(unsafe { Box::from_raw(self.sampler.as_ptr()) });
        }
    }
}

impl Sampler {
    fn advance(&mut self, samples: u64) {
        self.due_ns += samples * channel::sample_period_ns();
        let (seconds, rest) = (self.due_ns / clock::SECOND, self.due_ns % clock::SECOND);
        let once = [0, 0, seconds, rest];
        // SAFETY: those are the words of an `itimerspec`.
        unsafe {
            libc::syscall(
                libc::SYS_timer_settime,
                self.timer,
                libc::TIMER_ABSTIME,
                &once,
                null_mut::<u8>(),
            )
        };
    }

    fn sample(&mut self, context: &libc::ucontext_t) -> Option<()> {
        let channel = channel::current().filter(|it| it.serial == self.serial)?;
        let period_ns = channel::sample_period_ns();
        let missed = clock::thread_cpu()
            .saturating_sub(self.due_ns)
            .checked_div(period_ns)?;
        let mut event = Event {
            header: channel.header(self.capturer.tid),
            registers: arch::interrupted(context),
            source: Source::Sample as u8,
            ..Event::default()
        };
        event.call.ranges = self.ranges;
        event.call.args = [period_ns, missed, arch::link_register(context)];
        self.capturer.send(channel, &mut event, Python::Unknown);
        self.advance(missed + 1);
        Some(())
    }
}

extern "C" fn on_signal(_: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: Linux passes both. A timer's value is its sampler, and the signal is blocked meanwhile.
    unsafe {
        if (*info).si_code == libc::SI_TIMER {
            let errno = *libc::__errno_location();
            let sampler = &mut *(*info).si_value().sival_ptr.cast::<Sampler>();
            guard::catch(|| sampler.sample(&*context.cast()));
            *libc::__errno_location() = errno;
        }
    }
}

/// Installs the handler, unless the program has ever had one.
fn has_handler() -> bool {
    static WAS_FREE: OnceLock<bool> = OnceLock::new();
    let ours = on_signal as *const () as usize;
    // SAFETY: the actions are plain data, and the handler stays mapped.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGURG, null_mut(), &mut action);
        let current = action.sa_sigaction;
        let install = || {
            action.sa_sigaction = ours;
            action.sa_flags = libc::SA_SIGINFO | libc::SA_RESTART | libc::SA_ONSTACK;
            // A handler of the program's may never return, and would leave a record unfinished.
            libc::sigfillset(&mut action.sa_mask);
            current == libc::SIG_DFL && libc::sigaction(libc::SIGURG, &action, null_mut()) == 0
        };
        *WAS_FREE.get_or_init(install) && [ours, libc::SIG_DFL].contains(&current)
    }
}
