//! Child processes, waiting and tools.

pub mod mock;
pub mod recording;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use clap::Parser;
use gpufl_sinks::{SinkArgs, Sinks, SinksConfig};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

pub const ARGUMENTS: &str = "GPUFL_TEST_ARGUMENTS";
/// How long to wait for what should come at once. It only bounds a failing test.
pub const LONG: Duration = Duration::from_secs(120);

pub fn scratch() -> tempfile::TempDir {
    tempfile::tempdir_in("/dev/shm")
        .or_else(|_| tempfile::tempdir())
        .unwrap()
}

#[track_caller]
pub fn wait_for<T>(mut found: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = found() {
            return found;
        }
        assert!(start.elapsed() < LONG, "it never happened");
        std::thread::sleep(Duration::from_millis(20));
    }
}

#[track_caller]
pub fn wait_until(mut holds: impl FnMut() -> bool) {
    wait_for(|| holds().then_some(()));
}

/// A port that refuses connections until a server binds it. It stays reserved, so that the system
/// gives it to nobody else meanwhile.
pub fn free_port() -> u16 {
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.set_reuseaddr(true).unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let port = socket.local_addr().unwrap().port();
    std::mem::forget(socket);
    port
}

pub fn config(flags: &str) -> Result<SinksConfig, gpufl_sinks::Error> {
    #[derive(Parser)]
    struct Flags {
        #[command(flatten)]
        sinks: SinkArgs,
    }
    Flags::parse_from(["gpufl"].into_iter().chain(flags.split(' ')))
        .sinks
        .resolve(SinksConfig::default())
}

/// Starts sinks in this process, as an agent does.
pub fn start(store: &Path, flags: &str) -> Sinks {
    Sinks::start(store, &config(flags).unwrap()).unwrap()
}

/// `gpufl` with these arguments, in `directory`, with an empty environment.
pub fn gpufl(directory: &Path, arguments: &str) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", "command", "--ignored", "--nocapture"]);
    command
        .env_clear()
        .env(ARGUMENTS, arguments)
        .current_dir(directory);
    command
}

/// Runs it, checks whether it succeeds, and gives its stderr.
#[track_caller]
pub fn expect(success: bool, command: &mut Command) -> String {
    let output = command.output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
    let plain: Vec<_> = stderr
        .lines()
        .filter(|line| !line.contains(" TRACE ") && !line.contains(" DEBUG "))
        .collect();
    assert_eq!(output.status.success(), success, "{}", plain.join("\n"));
    stderr
}

/// A child that is killed when this is dropped.
pub struct Process {
    child: Child,
    log: tempfile::NamedTempFile,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let log = tempfile::NamedTempFile::new().unwrap();
        let append = || File::options().append(true).open(&log).unwrap();
        let child = command
            .stdin(Stdio::null())
            .stdout(append())
            .stderr(append())
            .spawn()
            .unwrap();
        Self { child, log }
    }

    /// Its stdout and stderr so far.
    pub fn output(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.log).unwrap()).into()
    }

    /// The address that it says it listens on.
    pub fn address(&mut self) -> String {
        wait_for(|| {
            assert!(
                self.child.try_wait().unwrap().is_none(),
                "{}",
                self.output()
            );
            Some(
                self.output()
                    .split_once("Listening on ")?
                    .1
                    .split_once('\n')?
                    .0
                    .to_owned(),
            )
        })
    }

    pub fn terminate(mut self) {
        kill(Pid::from_raw(self.child.id() as i32), Signal::SIGTERM).unwrap();
        assert!(self.child.wait().unwrap().success(), "{}", self.output());
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub fn source(relative: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(relative)
}

/// A program that `cargo xtask setup` installs. Without it the test is skipped, loudly, or fails in CI.
pub fn tool(relative: &str) -> Option<Command> {
    let path = source("../target/tools").join(relative);
    if !path.exists() {
        let reason = format!("{} is missing: run `cargo xtask setup`\n", path.display());
        assert!(std::env::var_os("CI").is_none(), "{reason}");
        std::io::Write::write_all(
            &mut std::io::stderr(),
            format!("SKIPPED: {reason}").as_bytes(),
        )
        .unwrap();
        return None;
    }
    let mut command = Command::new(path);
    command.env_clear();
    Some(command)
}

/// Makes `ca.pem`, and `server` and `client` as `.pem` and `.key`, in `directory`.
pub fn certificates(directory: &Path) {
    let signed = "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1";
    for (name, extra) in [("ca", ""), ("server", signed), ("client", signed)] {
        let arguments = format!(
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN={name} \
             -keyout {name}.key -out {name}.pem {extra}"
        );
        expect(
            true,
            Command::new("openssl")
                .args(arguments.split_whitespace())
                .current_dir(directory),
        );
    }
}
