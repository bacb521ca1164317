//! `top` in a real terminal, on a store that is being written.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use gpufl_store::{Timestamp, WriterOptions};

use crate::support::*;

/// A tmux server of its own.
struct Terminal {
    tmux: PathBuf,
    socket: PathBuf,
}

impl Terminal {
    fn command(&self, words: &[&str]) -> Command {
        let mut command = Command::new(&self.tmux);
        command
            .args(["-u", "-f", "/dev/null", "-S"])
            .arg(&self.socket)
            .args(words);
        command
    }

    fn run(&self, words: &[&str]) -> String {
        stdout(self.command(words).output().unwrap())
    }

    /// The screen, once it shows `text`.
    #[track_caller]
    fn showing(&self, text: &str) -> String {
        let mut screen = String::new();
        for _ in 0..1200 {
            screen = self.run(&["capture-pane", "-p"]);
            if screen.contains(text) {
                return screen;
            }
            std::thread::sleep(Duration::from_millis(50));
        }
        panic!("{text:?} never appeared on:\n{screen}");
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.command(&["kill-server"]).output();
    }
}

#[test]
fn top_follows_a_live_store() {
    let Some(tmux) = installed("tmux") else {
        return;
    };
    let store = Store::empty();
    let start = Timestamp::now().before(Duration::from_secs(60));
    let mut host = Host::with(&store.path(), "node1", WriterOptions::default(), start.0);
    let terminal = Terminal {
        tmux,
        socket: store.beside("tmux"),
    };
    let script = r#""$0" top "$1" --window 1h --interval 100ms; echo "status $?"; read line"#;
    let (gpufl, path) = (gpufl(), store.text_path());
    terminal.run(&[
        "new-session",
        "-d",
        "-x",
        "100",
        "-y",
        "30",
        "sh",
        "-c",
        script,
        gpufl.to_str().unwrap(),
        &path,
    ]);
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
fn without_a_terminal_it_prints_the_window_once() {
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
