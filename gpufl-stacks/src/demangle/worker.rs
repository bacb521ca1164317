//! Runs a function on untrusted text in a child process, with a limit on its CPU time.
//!
//! `cpp_demangle` backtracks, so a name of 60 bytes can take it hours and gigabytes. It has no limit
//! on its work, and only a process can be stopped from outside.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::net::UnixStream;
use std::panic;
use std::time::{Duration, Instant};

use nix::libc;
use nix::sys::signal::{self, SigHandler, SigSet, Signal};
use nix::sys::wait::waitpid;
use nix::unistd::{self, ForkResult, Pid};

const CPU_LIMIT: Duration = Duration::from_millis(100);
/// For a child that neither runs nor answers.
const WALL_LIMIT: Duration = Duration::from_secs(10);
/// This many failures are allowed at once, and then one per [`FAILURE_INTERVAL`]. Past that, calls
/// are refused, so that a flood of bad names cannot keep the caller waiting.
const FAILURE_BURST: u32 = 16;
const FAILURE_INTERVAL: Duration = Duration::from_secs(5);

/// What the child computes. It must take no lock but the allocator's, since another thread may have
/// held it at the fork.
pub(super) type Job = fn(&[u8]) -> Vec<u8>;

pub(super) struct Worker {
    job: Job,
    child: Option<(Pid, UnixStream)>,
    /// When the failures so far will have been forgiven.
    forgiven_at: Option<Instant>,
}

impl Worker {
    pub const fn new(job: Job) -> Self {
        Self {
            job,
            child: None,
            forgiven_at: None,
        }
    }

    /// The job's result, or `None` if it took too long. The child starts at the first call, and
    /// ends when this process does.
    pub fn call(&mut self, request: &[u8], now: Instant) -> Option<Vec<u8>> {
        let forgiven_at = self.forgiven_at.map_or(now, |time| time.max(now));
        if forgiven_at > now + FAILURE_INTERVAL * (FAILURE_BURST - 1) {
            return None;
        }
        self.exchange(request)
            .inspect_err(|error| {
                tracing::debug!(%error, "the demangler gave up on a name");
                self.forgiven_at = Some(forgiven_at + FAILURE_INTERVAL);
                self.stop(error.kind() == io::ErrorKind::WouldBlock);
            })
            .ok()
    }

    fn exchange(&mut self, request: &[u8]) -> io::Result<Vec<u8>> {
        let (_, socket) = match &mut self.child {
            Some(child) => child,
            none => none.insert(spawn(self.job)?),
        };
        send(socket, request)?;
        receive(socket)
    }

    fn stop(&mut self, is_stuck: bool) {
        let Some((pid, socket)) = self.child.take() else {
            return;
        };
        // A child that has died may have been reaped elsewhere, and its pid given to another.
        if is_stuck {
            let _ = signal::kill(pid, Signal::SIGKILL);
        }
        let _ = socket.shutdown(Shutdown::Both);
        let _ = waitpid(pid, None);
    }
}

fn spawn(job: Job) -> io::Result<(Pid, UnixStream)> {
    let (ours, theirs) = UnixStream::pair()?;
    ours.set_read_timeout(Some(WALL_LIMIT))?;
    // SAFETY: the child makes system calls, allocates, which libc keeps working across a fork, and
    // runs a `Job`. It never returns into the caller's frames.
    match unsafe { unistd::fork() }? {
        ForkResult::Parent { child } => Ok((child, ours)),
        ForkResult::Child => {
            let _ = panic::catch_unwind(|| serve(&theirs, job));
            // SAFETY: this ends the process, and runs none of the parent's exit handlers.
            unsafe { libc::_exit(0) }
        }
    }
}

fn serve(socket: &UnixStream, job: Job) -> io::Result<()> {
    // The parent's handlers must not run here, as they would on a terminal's Ctrl-C.
    let mut blocked = SigSet::all();
    blocked.remove(Signal::SIGPROF);
    blocked.thread_set_mask()?;
    // SAFETY: the default action is no handler. Nothing here uses the parent's descriptors again,
    // and holding them would keep its probes attached and its pipes open. Descriptor 0 is then
    // owned by the new stream alone.
    let mut socket = unsafe {
        signal::signal(Signal::SIGPROF, SigHandler::SigDfl)?;
        if libc::dup2(socket.as_raw_fd(), 0) != 0
            || libc::syscall(libc::SYS_close_range, 1, u32::MAX, 0) != 0
        {
            return Err(io::Error::last_os_error());
        }
        UnixStream::from_raw_fd(0)
    };
    let _ = nix::sys::prctl::set_name(c"gpufl-demangle");
    loop {
        let request = receive(&mut socket)?;
        limit_cpu_time()?;
        send(&mut socket, &job(&request))?;
    }
}

/// `SIGPROF` ends the process once it has run for [`CPU_LIMIT`] more.
fn limit_cpu_time() -> io::Result<()> {
    let microseconds = |tv_usec| libc::timeval { tv_sec: 0, tv_usec };
    let timer = libc::itimerval {
        it_interval: microseconds(0),
        it_value: microseconds(CPU_LIMIT.subsec_micros().into()),
    };
    // SAFETY: `timer` outlives the call, and the old value is not asked for.
    let status =
        unsafe { libc::setitimer(libc::ITIMER_PROF, &raw const timer, std::ptr::null_mut()) };
    Ok(nix::Error::result(status).map(drop)?)
}

fn send(socket: &mut UnixStream, message: &[u8]) -> io::Result<()> {
    socket.write_all(&[&(message.len() as u32).to_ne_bytes(), message].concat())
}

fn receive(socket: &mut UnixStream) -> io::Result<Vec<u8>> {
    let mut len = [0; 4];
    socket.read_exact(&mut len)?;
    let mut message = vec![0; u32::from_ne_bytes(len) as usize];
    socket.read_exact(&mut message)?;
    Ok(message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn endless_jobs_are_stopped_and_a_flood_of_them_is_refused_for_a_while() {
        let mut worker = Worker::new(|request| {
            while std::hint::black_box(request).is_empty() {}
            request.to_vec()
        });
        let now = Instant::now();
        for _ in 0..FAILURE_BURST {
            assert_eq!(worker.call(b"fine", now).unwrap(), b"fine");
            assert_eq!(worker.call(b"", now), None);
        }
        assert_eq!(worker.call(b"fine", now), None);
        assert_eq!(
            worker.call(b"fine", now + FAILURE_INTERVAL).unwrap(),
            b"fine"
        );
    }
}
