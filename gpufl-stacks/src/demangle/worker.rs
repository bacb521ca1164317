//! Demangles untrusted names in a child process, with no capabilities and a limit on its CPU time.
//!
//! `cpp_demangle` backtracks, so a name of 60 bytes can take it hours and gigabytes. It has no limit
//! on its work, and only a process can be stopped from outside. The child is a fresh run of this
//! program, so it holds none of the parent's memory.

use std::io::{self, Read, Write};
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use nix::libc;
use nix::sys::prctl;
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{self, SigHandler, SigSet, Signal};

use super::print::demangle_cpp;

/// The only variable that the child has. It makes the program serve in place of running `main`.
const VARIABLE: &str = "GPUFL_DEMANGLE_WORKER";
const CPU_LIMIT: Duration = Duration::from_millis(100);
/// For a child that neither runs nor answers.
const WALL_LIMIT: Duration = Duration::from_secs(10);
/// A rate limit: this many failures are allowed at once, and then one per [`FAILURE_INTERVAL`].
/// Past that, calls are refused, so that a flood of bad names cannot keep the caller waiting.
const FAILURE_BURST: u32 = 16;
const FAILURE_INTERVAL: Duration = Duration::from_secs(5);

/// The loader calls this before `main`, so every program that links this crate can be the child.
#[used]
// SAFETY: the section holds pointers to C functions, which may ignore their arguments.
#[unsafe(link_section = ".init_array")]
static ENTRY: extern "C" fn() = serve_if_child;

pub(super) struct Worker {
    child: Option<(Child, UnixStream)>,
    /// When the failures so far will no longer count against the rate limit.
    failures_expire_at: Option<Instant>,
}

impl Worker {
    pub const fn new() -> Self {
        Self {
            child: None,
            failures_expire_at: None,
        }
    }

    /// The answer, or `None` if it took too long. The child starts at the first call, and
    /// ends when this process does.
    pub fn call(&mut self, request: &[u8], now: Instant) -> Option<Vec<u8>> {
        let failures_expire_at = self.failures_expire_at.map_or(now, |time| time.max(now));
        if failures_expire_at > now + FAILURE_INTERVAL * (FAILURE_BURST - 1) {
            return None;
        }
        self.exchange(request)
            .inspect_err(|error| {
                tracing::debug!(%error, "the demangler gave up on a name");
                self.failures_expire_at = Some(failures_expire_at + FAILURE_INTERVAL);
                self.stop(error.kind() == io::ErrorKind::WouldBlock);
            })
            .ok()
    }

    fn exchange(&mut self, request: &[u8]) -> io::Result<Vec<u8>> {
        let (_, socket) = match &mut self.child {
            Some(child) => child,
            none => none.insert(spawn()?),
        };
        send(socket, request)?;
        receive(socket)
    }

    fn stop(&mut self, is_stuck: bool) {
        let Some((mut child, socket)) = self.child.take() else {
            return;
        };
        // A child that has died may have been reaped elsewhere, and its pid given to another.
        if is_stuck {
            let _ = child.kill();
        }
        let _ = socket.shutdown(std::net::Shutdown::Both);
        let _ = child.wait();
    }
}

fn spawn() -> io::Result<(Child, UnixStream)> {
    let (ours, theirs) = UnixStream::pair()?;
    ours.set_read_timeout(Some(WALL_LIMIT))?;
    let child = Command::new("/proc/self/exe")
        .arg0("gpufl-demangle")
        .env_clear()
        .env(VARIABLE, "1")
        // A terminal's Ctrl-C must not end it while the parent still has names to write.
        .process_group(0)
        .stdin(OwnedFd::from(theirs))
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()?;
    Ok((child, ours))
}

extern "C" fn serve_if_child() {
    if std::env::var_os(VARIABLE).is_some() {
        let _ = confine().and_then(|()| serve());
        std::process::exit(0);
    }
}

/// Leaves the process its socket, no capabilities, and no way to open a file or gain privileges.
fn confine() -> io::Result<()> {
    const LINUX_CAPABILITY_VERSION_3: u32 = 0x2008_0522;
    const THIS_THREAD: u32 = 0;
    let mut header = [LINUX_CAPABILITY_VERSION_3, THIS_THREAD];
    // The effective, permitted and inheritable sets, each in two halves.
    let no_capabilities = [[0u32; 3]; 2];
    // SAFETY: both arrays have the layout of the kernel's structs, and outlive the call. Nothing in
    // this process uses an inherited descriptor above 2, and the default action is no handler.
    unsafe {
        nix::Error::result(libc::syscall(
            libc::SYS_capset,
            &raw mut header,
            &raw const no_capabilities,
        ))?;
        nix::Error::result(libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0))?;
        signal::signal(Signal::SIGPROF, SigHandler::SigDfl)?;
    }
    // A service manager signals the whole control group, and the parent then still needs names.
    let mut blocked = SigSet::all();
    blocked.remove(Signal::SIGPROF);
    blocked.thread_set_mask()?;
    prctl::set_no_new_privs()?;
    prctl::set_name(c"gpufl-demangle")?;
    Ok(setrlimit(Resource::RLIMIT_NOFILE, 0, 0)?)
}

fn serve() -> io::Result<()> {
    // SAFETY: the parent made descriptor 0 a socket, and nothing else here uses it.
    let mut socket = unsafe { UnixStream::from_raw_fd(0) };
    loop {
        let request = receive(&mut socket)?;
        limit_cpu_time()?;
        send(&mut socket, &demangle_cpp(&request))?;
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

    const FINE: &[u8] = b"\0_Z1fv";

    #[test]
    fn endless_names_are_stopped_and_a_flood_of_them_is_refused_for_a_while() {
        let endless = format!("\0_Z1f{}", "1aIL".repeat(24));
        let (mut worker, now) = (Worker::new(), Instant::now());
        for _ in 0..FAILURE_BURST {
            assert_eq!(worker.call(FINE, now).unwrap(), b"f()");
            assert_eq!(worker.call(endless.as_bytes(), now), None);
        }
        assert_eq!(worker.call(FINE, now), None);
        assert_eq!(worker.call(FINE, now + FAILURE_INTERVAL).unwrap(), b"f()");
    }

    #[test]
    fn the_child_has_nothing_of_its_parents() {
        let mut worker = Worker::new();
        worker.call(FINE, Instant::now()).unwrap();
        let pid = worker.child.as_ref().unwrap().0.id();
        let read = |name| std::fs::read_to_string(format!("/proc/{pid}/{name}")).unwrap();
        assert_eq!(read("environ"), format!("{VARIABLE}=1\0"));
        let status = read("status");
        for field in ["CapPrm:\t0000000000000000", "NoNewPrivs:\t1"] {
            assert!(status.contains(field), "{status}");
        }
        assert_eq!(
            std::fs::read_dir(format!("/proc/{pid}/fd"))
                .unwrap()
                .count(),
            3
        );
    }
}
