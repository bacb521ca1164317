//! The profiled command: starting it, passing on signals, and ending as it did.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, ExitCode, ExitStatus};

use gpufl_agent::Injection;
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{self, SigHandler, SigSet, Signal};
use nix::unistd::{self, Pid};

use super::sentinel::SignalSentinel;
use super::user::{Ids, User};
use crate::recording::signals::Signals;

pub struct Child {
    process: std::process::Child,
    sentinel: SignalSentinel,
}

impl Child {
    pub fn spawn(
        program: &Path,
        command: &[OsString],
        user: &User,
        signals: &Signals,
        sentinel: SignalSentinel,
        (soft, hard): (u64, u64),
        injection: &Injection,
    ) -> io::Result<Self> {
        let (ids, mask) = (user.ids.clone(), signals.mask_before);
        let mount_drivers = injection.mounter();
        let restore = move || {
            mount_drivers();
            setrlimit(Resource::RLIMIT_NOFILE, soft, hard)?;
            ids.iter().try_for_each(Ids::assume)?;
            Ok(mask.thread_set_mask()?)
        };
        let mut child = Command::new(program);
        child
            .arg0(&command[0])
            .args(&command[1..])
            .env_clear()
            .envs(&user.environment);
        // SAFETY: the closure only makes system calls, and allocates nothing.
        unsafe { child.pre_exec(restore) };
        child.spawn().map(|process| Self { process, sentinel })
    }

    /// Waits for the command to exit, or else until `give_up`.
    pub fn wait(
        &mut self,
        signals: &Signals,
        give_up: impl Fn() -> bool,
    ) -> io::Result<Option<ExitStatus>> {
        let pid = Pid::from_raw(self.process.id() as i32);
        loop {
            let status = self.process.try_wait()?;
            if status.is_some() || give_up() {
                return Ok(status);
            }
            let Some(info) = signals.next()? else {
                continue;
            };
            let shares_group = unistd::getpgid(Some(pid)) == Ok(unistd::getpgrp());
            match Signal::try_from(info.ssi_signo as i32)? {
                Signal::SIGCHLD => {}
                other if self.sentinel.also_got(other) && shares_group => {}
                _ if info.ssi_pid == self.process.id() => {}
                other => drop(signal::kill(pid, other)),
            }
        }
    }
}

/// Says why, and gives the status that a shell would.
pub fn not_started(program: &OsStr, error: &io::Error) -> ExitCode {
    crate::logging::say(&format!("cannot run {}: {error}", program.display()));
    ExitCode::from(if error.kind() == io::ErrorKind::NotFound {
        127
    } else {
        126
    })
}

/// Dies of the same signal, if one killed the command: shells and schedulers tell that from an exit.
pub fn exit_like(status: ExitStatus) -> ExitCode {
    if let Some(signal) = status
        .signal()
        .and_then(|number| Signal::try_from(number).ok())
    {
        // A core dump of ours would hide the command's, and hold its stacks.
        let _ = nix::sys::prctl::set_dumpable(false);
        // SAFETY: the default action runs no code of ours.
        let _ = unsafe { signal::signal(signal, SigHandler::SigDfl) };
        let _ = SigSet::from(signal)
            .thread_unblock()
            .and_then(|()| signal::raise(signal));
    }
    ExitCode::from(
        status
            .code()
            .or(status.signal().map(|number| 128 + number))
            .unwrap_or(1) as u8,
    )
}
