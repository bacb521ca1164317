//! Tells a signal that was sent to us alone from one that the command has had too.
//!
//! A terminal, `timeout`, systemd and Slurm signal a whole process group or control group. Passing
//! such a signal on would deliver it twice, and many jobs abandon their checkpoint at the second.
//! The kernel does not say whom a signal was for, so an idle process stands beside the command with
//! every signal blocked, and `/proc` shows which it has had.

use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use gpufl_agent::procfs;
use nix::sys::signal::{SigSet, Signal};

/// How long the sender may take to reach the next process.
const DELIVERY_DELAY: Duration = Duration::from_millis(50);

/// That idle process, which is a `cat`. If it cannot be started, every signal is passed on.
pub struct SignalSentinel {
    process: Option<Child>,
    /// The signals that it has received and that have not been asked about yet, as a mask.
    signals: u64,
}

impl SignalSentinel {
    pub fn start() -> Self {
        let mut command = Command::new("/bin/cat");
        // It ends when its input closes, even if we are killed.
        command
            .env_clear()
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        // SAFETY: the closure makes one system call, and allocates nothing.
        unsafe { command.pre_exec(|| Ok(SigSet::all().thread_set_mask()?)) };
        Self {
            process: command.spawn().ok(),
            signals: 0,
        }
    }

    pub fn also_got(&mut self, signal: Signal) -> bool {
        std::thread::sleep(DELIVERY_DELAY);
        let pending = self
            .process
            .as_ref()
            .and_then(|process| procfs::status_mask(process.id(), "ShdPnd"));
        if let Some(pending @ 1..) = pending {
            // A blocked signal stays pending for ever, so a new process is needed to see the next.
            let signals = self.signals | pending;
            *self = Self::start();
            self.signals = signals;
        }
        let bit = 1 << (signal as i32 - 1);
        let got = self.signals & bit != 0;
        self.signals &= !bit;
        got
    }
}

impl Drop for SignalSentinel {
    fn drop(&mut self) {
        if let Some(process) = &mut self.process {
            let _ = process.kill().and_then(|()| process.wait());
        }
    }
}
