//! What every test uses: a scratch directory, running programs, and reading recordings.

mod agent;
mod process;
mod recording;
mod scratch;

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, Instant};

use gpufl_tests::paths;
use gpufl_tests::workload::Workload;

pub use agent::{Agent, Cgroup};
pub use process::{Finished, Running, run};
pub use recording::Recording;
pub use scratch::{NO_CAPABILITIES, NOBODY, Session, gpufl_binary};

/// How long anything may take before it counts as hung. Nothing comes near it on a loaded machine.
pub const TIMEOUT: Duration = Duration::from_secs(120);

pub fn text(path: impl AsRef<Path>) -> String {
    path.as_ref().to_str().unwrap().into()
}

pub fn built(workload: Workload) -> String {
    text(workload.build().unwrap())
}

/// The path of the workload that is built from `source` with the usual flags.
pub fn program(source: &str) -> String {
    built(Workload::program(source))
}

pub fn script(name: &str) -> String {
    text(paths::source("workloads").join(name))
}

/// The Pythons that `cargo xtask` installs. The arm64 guest has no 3.15.
pub fn python_versions() -> impl Iterator<Item = &'static str> {
    let all = "3.10 3.11 3.12 3.13 3.14 3.15 3.13t 3.14t".split(' ');
    all.filter(|&version| cfg!(target_arch = "x86_64") || version != "3.15")
}

pub fn python(version: &str) -> String {
    text(paths::tool(&format!("python/{version}/bin/python3")).unwrap())
}

/// A command that runs Python with PyTorch's CPU build, and with `blas.c` to launch its matrix products.
pub fn pytorch(version: &str) -> [String; 4] {
    let preload = format!(
        r#"LD_PRELOAD="$LD_PRELOAD {}" exec "$0" "$@""#,
        built(Workload::library("blas.c", "libsimblas.so"))
    );
    let python = paths::tool(&format!("torch/{version}/bin/python3")).unwrap();
    ["sh".into(), "-c".into(), preload, text(python)]
}

/// The number of the line in a workload that ends in the comment `line: NAME`.
pub fn line_of(workload: &str, name: &str) -> usize {
    let source = std::fs::read_to_string(script(workload)).unwrap();
    let mark = format!("line: {name}");
    1 + source.lines().position(|l| l.ends_with(&mark)).unwrap()
}

/// Sums values by key, in the form that [`Recording`] gives them.
pub fn totals<K: Into<String>>(pairs: impl IntoIterator<Item = (K, u64)>) -> BTreeMap<String, u64> {
    let mut totals = BTreeMap::new();
    for (key, value) in pairs {
        *totals.entry(key.into()).or_default() += value;
    }
    totals
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + TIMEOUT;
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

#[track_caller]
pub fn assert_mentions(text: &str, words: &[&str]) {
    for word in words {
        assert!(text.contains(word), "`{word}` is not in:\n{text}");
    }
}
