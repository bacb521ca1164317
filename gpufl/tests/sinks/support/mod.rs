//! Child processes, waiting and tools.

pub mod mock;
pub mod recording;
pub mod seaweed;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use gpufl_sinks::{SinkKind, Sinks, SinksConfig};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

/// How long to wait for what should come at once. It only bounds a failing test.
pub const TIMEOUT: Duration = Duration::from_secs(120);

pub fn scratch() -> tempfile::TempDir {
    tempfile::tempdir_in("/dev/shm")
        .or_else(|_| tempfile::tempdir())
        .unwrap()
}

/// Polls until `found` gives a value.
#[track_caller]
pub fn wait_for<T>(mut found: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = found() {
            return found;
        }
        assert!(start.elapsed() < TIMEOUT, "it never happened");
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

/// The settings that `flags` stand for, for tests that run the sinks in this process.
pub fn config(flags: &str) -> SinksConfig {
    let mut config = SinksConfig::default();
    let kind = |name| SinkKind::from_name(name).unwrap();
    for pair in Vec::from_iter(flags.split(' ')).chunks(2) {
        if pair[0] == "--sink-option" {
            let (sink, setting) = pair[1].split_once('.').unwrap();
            let (key, value) = setting.split_once('=').unwrap();
            config.set(kind(sink), key, value).unwrap();
        } else {
            config.set_url(kind(&pair[0][2..]), pair[1]);
        }
    }
    Sinks::check(&config).unwrap();
    config
}

/// Starts sinks in this process, as an agent does.
pub fn start(store: &Path, flags: &str) -> Sinks {
    Sinks::start(store, &config(flags)).unwrap()
}

/// `gpufl` with these arguments, in `directory`. It logs everything, so that tests can check that
/// no secret is logged, and has no other variable.
pub fn gpufl(directory: &Path, arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_gpufl"));
    command.args(arguments.split(' ')).current_dir(directory);
    command.env_clear().env("GPUFL_LOG", "trace");
    command
}

/// Runs it, checks whether it succeeds, and gives its stderr.
#[track_caller]
pub fn expect(success: bool, command: &mut Command) -> String {
    let output = command.output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
    assert_eq!(output.status.success(), success, "{stderr}");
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

/// A program that `cargo xtask setup` installs.
pub fn tool(relative: &str) -> Command {
    let path = source("../target/tools").join(relative);
    assert!(
        path.exists(),
        "{relative} is missing: run `cargo xtask setup`"
    );
    let mut command = Command::new(path);
    command.env_clear();
    command
}

#[track_caller]
pub fn stdout(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

/// A command of `peers.py`.
pub fn python(directory: &Path, arguments: &[&str]) -> Command {
    let mut python = tool("venv/bin/python");
    python
        .arg("-uB")
        .arg(source("tests/sinks/peers.py"))
        .args(arguments)
        .current_dir(directory);
    python.env("AWS_EC2_METADATA_DISABLED", "true");
    python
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
