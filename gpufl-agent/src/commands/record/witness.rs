//! Tells a signal that was sent to us alone from one that the command has had too.
//!
//! `timeout`, systemd and Slurm signal a whole process group or control group. Passing such a signal
//! on would deliver it twice, and many jobs abandon their checkpoint at the second. The kernel does
//! not say whom a signal was for, so an idle process stands beside the command, and dies if it gets one.

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{SigSet, Signal};

/// How long the sender may take to reach the next process.
const PATIENCE: Duration = Duration::from_millis(100);

/// It ends when its input closes, as we exit. Without `cat` there is none, and every signal is passed on.
pub struct Witness(Option<Child>);

impl Witness {
    pub fn start() -> Self {
        let mut command = Command::new("/bin/cat");
        command
            .env_clear()
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        let prepare = || {
            Ok(setrlimit(Resource::RLIMIT_CORE, 0, 0)
                .and_then(|()| SigSet::empty().thread_set_mask())?)
        };
        // SAFETY: the closure only makes system calls, and allocates nothing.
        unsafe { command.pre_exec(prepare) };
        Self(command.spawn().ok())
    }

    pub fn also_got(&mut self, signal: Signal) -> bool {
        let start = Instant::now();
        while let Some(child) = self.0.as_mut().filter(|_| start.elapsed() < PATIENCE) {
            if let Ok(Some(status)) = child.try_wait() {
                *self = Self::start();
                return status.signal() == Some(signal as i32);
            }
            std::thread::sleep(PATIENCE / 50);
        }
        false
    }
}
