//! `top` in a real terminal, on a store that is being written.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use gpufl_store::{Timestamp, WriterOptions};

use crate::support::*;

const TIMEOUT: Duration = Duration::from_secs(60);

/// A tmux server of its own, with one pane.
struct Terminal {
    socket: PathBuf,
    /// A client in control mode, which prints a line whenever the pane gets output.
    client: Child,
    /// One message for each of those lines.
    changes: Receiver<()>,
}

fn tmux(socket: &Path, words: &[&str]) -> Command {
    let mut command = Command::new(installed("tmux"));
    command.args(["-u", "-f", "/dev/null", "-S"]);
    command.arg(socket).args(words);
    command
}

impl Terminal {
    /// Runs `program` on a screen of 100 columns and 30 rows.
    fn start(socket: PathBuf, program: &[&str]) -> Self {
        let mut client = tmux(&socket, &["-C", "new-session", "-x", "100", "-y", "30"]);
        client
            .args(program)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut client = client.spawn().unwrap();
        let mut lines = BufReader::new(client.stdout.take().unwrap()).split(b'\n');
        let (sender, changes) = mpsc::channel();
        std::thread::spawn(move || lines.all(|_| sender.send(()).is_ok()));
        changes.recv_timeout(TIMEOUT).expect("tmux did not start");
        Self {
            socket,
            client,
            changes,
        }
    }

    fn run(&self, words: &[&str]) -> String {
        stdout(tmux(&self.socket, words).output().unwrap())
    }

    /// The screen, once it shows `text`.
    #[track_caller]
    fn showing(&self, text: &str) -> String {
        let deadline = Instant::now() + TIMEOUT;
        loop {
            self.changes.try_iter().for_each(drop);
            let screen = self.run(&["capture-pane", "-p"]);
            if screen.contains(text) {
                return screen;
            }
            let left = deadline.saturating_duration_since(Instant::now());
            let changed = !left.is_zero() && self.changes.recv_timeout(left).is_ok();
            assert!(changed, "{text:?} never appeared on:\n{screen}");
        }
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = tmux(&self.socket, &["kill-server"]).output();
        let _ = self.client.wait();
    }
}

#[test]
fn top_follows_a_live_store() {
    let store = Store::empty();
    let start = Timestamp::now().before(Duration::from_secs(60));
    let mut host = Host::with(&store.path(), "node1", WriterOptions::default(), start.0);
    let script = r#""$0" top "$1" --window 1h --interval 100ms; echo "status $?"; read line"#;
    let program = ["sh", "-c", script, GPUFL, &store.text_path()];
    let terminal = Terminal::start(store.beside("tmux"), &program);
    terminal.showing("No GPU work");

    let mut job = host.job(4242, &[], 0);
    (0..60).for_each(|index| job.launch(10, &format!("kernel_{index:02}"), (100 - index) * US));
    job.launch(77, HOSTILE, MS);
    job.flush();
    let overview = terminal.showing("train.py:77");
    assert_mentions(&overview, &["H100", "busy", "4242", "kernel_00", "<img"]);
    assert!(!overview.contains("kernel_59"));

    terminal.run(&[
        "send-keys",
        "3",
        "NPage",
        "NPage",
        "NPage",
        "NPage",
        "NPage",
    ]);
    terminal.showing("kernel_59");
    terminal.run(&["resize-window", "-x", "12", "-y", "3"]);
    terminal.run(&["send-keys", "1", "Space"]);
    terminal.run(&["resize-window", "-x", "80", "-y", "24"]);
    terminal.showing("PAUSED");
    terminal.run(&["send-keys", "q"]);
    assert!(
        !terminal.showing("status 0").contains("Overview"),
        "the screen was not given back"
    );
}

#[test]
fn without_a_terminal_it_prints_the_last_seconds_once() {
    let store = Store::of(|job| {
        job.launch(10, "earlier", MS);
        job.sleep(25 * SECOND);
        job.launch(11, "recent", MS);
    });
    let text = store.run(&["top", "--until", "+30s"]);
    assert!(
        text.contains("recent") && !text.contains("earlier"),
        "{text}"
    );
}
