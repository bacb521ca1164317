//! Blocks signals, and reads them from a signalfd.

use std::os::fd::AsFd;
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd, siginfo};

const POLL_INTERVAL: Duration = Duration::from_millis(20);
const STOPPING: [Signal; 3] = [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP];
/// Schedulers use these to ask a job for a checkpoint.
const FOR_CHILD: [Signal; 5] = [
    Signal::SIGQUIT,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
    Signal::SIGALRM,
    Signal::SIGWINCH,
];

/// Make it before any thread, so that all of them block the signals.
pub struct Signals {
    queue: SignalFd,
    pub mask_before: SigSet,
}

impl Signals {
    pub fn block_for_stopping() -> nix::Result<Self> {
        Self::block(STOPPING.into_iter().collect())
    }

    /// Also blocks the signals that are passed on to the command, and `SIGCHLD`.
    pub fn block_for_child() -> nix::Result<Self> {
        Self::block(
            STOPPING
                .into_iter()
                .chain(FOR_CHILD)
                .chain([Signal::SIGCHLD])
                .collect(),
        )
    }

    fn block(mut signals: SigSet) -> nix::Result<Self> {
        // A blocked signal is queued even when it is ignored, which would undo `nohup`.
        let ignored = gpufl_agent::procfs::status_mask(std::process::id(), "SigIgn");
        if ignored.unwrap_or(0) >> (Signal::SIGHUP as i32 - 1) & 1 != 0 {
            signals.remove(Signal::SIGHUP);
        }
        let mask_before = signals.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        Ok(Self {
            queue: SignalFd::with_flags(&signals, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?,
            mask_before,
        })
    }

    /// Waits briefly for a signal.
    pub fn next(&self) -> nix::Result<Option<siginfo>> {
        self.next_within(POLL_INTERVAL)
    }

    pub fn next_within(&self, timeout: Duration) -> nix::Result<Option<siginfo>> {
        let timeout = PollTimeout::try_from(timeout).unwrap_or(PollTimeout::MAX);
        match poll(
            &mut [PollFd::new(self.queue.as_fd(), PollFlags::POLLIN)],
            timeout,
        ) {
            Ok(_) | Err(Errno::EINTR) => self.queue.read_signal(),
            Err(error) => Err(error),
        }
    }
}
