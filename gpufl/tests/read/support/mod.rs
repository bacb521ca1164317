//! Runs the commands on made-up recordings.

pub mod job;
pub mod sample;

use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde_json::Value;
use tempfile::TempDir;

pub use self::job::*;

/// Markup, a folded line's separator, a line break, an escape code, and a number at the end. No id or
/// path contains `¶`, so a line that ends with it shows that the break after it was not escaped.
pub const HOSTILE: &str = "</script><img src=x onerror=alert(1)>|a;¶\n\x1b[2J\u{9b} 5";

pub const GPUFL: &str = env!("CARGO_BIN_EXE_gpufl");

pub struct Store(TempDir);

impl Store {
    pub fn empty() -> Self {
        let store = Self(TempDir::with_prefix("gpufl-read-").unwrap());
        std::fs::create_dir(store.path()).unwrap();
        store
    }

    /// A recording of one process.
    pub fn of(program: impl FnOnce(&mut Job)) -> Self {
        Self::of_host(|host| {
            let mut job = host.job(100, &[], 0);
            program(&mut job);
            job.exit();
        })
    }

    pub fn of_host(programs: impl FnOnce(&mut Host)) -> Self {
        let store = Self::empty();
        let mut host = Host::new(&store.path(), "node1");
        programs(&mut host);
        host.finish();
        store
    }

    pub fn path(&self) -> PathBuf {
        self.beside("run1")
    }

    pub fn text_path(&self) -> String {
        self.path().to_str().unwrap().into()
    }

    pub fn beside(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// `words[0] run1 words[1..]`.
    pub fn command(&self, words: &[&str]) -> Command {
        let mut command = Command::new(GPUFL);
        command
            .current_dir(self.0.path())
            .env_remove("COLUMNS")
            .args([words[0], "run1"])
            .args(&words[1..]);
        command
    }

    #[track_caller]
    pub fn run(&self, words: &[&str]) -> String {
        stdout(self.command(words).output().unwrap())
    }

    /// The message of a command that must fail.
    #[track_caller]
    pub fn refusal(&self, words: &[&str]) -> String {
        let output = self.command(words).output().unwrap();
        assert!(
            matches!(output.status.code(), Some(1 | 2)),
            "{words:?} gave {}",
            output.status
        );
        String::from_utf8(output.stderr).unwrap()
    }

    #[track_caller]
    pub fn json(&self, words: &[&str]) -> Value {
        serde_json::from_str(&self.run(&[words, &["--format", "json"]].concat())).unwrap()
    }

    #[track_caller]
    pub fn folded(&self, options: &[&str]) -> Vec<(String, u64)> {
        let text = self.run(&[&["export", "--format", "folded"], options].concat());
        let lines = text.lines().map(|line| line.rsplit_once(' ').unwrap());
        lines
            .map(|(stack, value)| (stack.into(), value.parse().unwrap()))
            .collect()
    }

    /// The sum of the folded stacks that hold all of `parts`.
    #[track_caller]
    pub fn sum(&self, options: &[&str], parts: &[&str]) -> u64 {
        let lines = self.folded(options).into_iter();
        lines
            .filter(|(stack, _)| parts.iter().all(|part| stack.contains(part)))
            .map(|(_, value)| value)
            .sum()
    }

    /// Runs a script of `tests/read/python` beside the store, and gives what it printed.
    #[track_caller]
    pub fn python(&self, script: &str, arguments: &[&str]) -> String {
        let python = Path::new(GPUFL)
            .ancestors()
            .nth(2)
            .unwrap()
            .join("tools/venv/bin/python3");
        let script = Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("tests/read/python")
            .join(script);
        let mut command = Command::new(installed(python.to_str().unwrap()));
        command.current_dir(self.0.path()).arg(script);
        stdout(command.args(arguments).output().unwrap())
    }
}

#[track_caller]
pub fn stdout(output: Output) -> String {
    assert!(
        output.status.success(),
        "{}: {}",
        output.status,
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

/// The path of a program. The test fails without it.
pub fn installed(program: &str) -> PathBuf {
    let folders = std::env::var_os("PATH").unwrap_or_default();
    let found = std::env::split_paths(&folders)
        .map(|folder| folder.join(program))
        .find(|path| path.exists());
    found.unwrap_or_else(|| panic!("{program} is missing: run `cargo xtask setup`"))
}

#[track_caller]
pub fn assert_mentions(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}

#[track_caller]
pub fn number(value: &Value) -> u64 {
    value
        .as_u64()
        .unwrap_or_else(|| panic!("{value} is not a whole number"))
}

pub fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}
