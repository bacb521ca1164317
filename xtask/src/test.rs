//! Runs every linter and every test.

use std::process::Command;

use anyhow::{Result, ensure};

use crate::setup;
use crate::shell::{Run, cargo, command, tool};

const EBPF: &str = "--manifest-path=gpufl-ebpf/Cargo.toml";

/// Runs the linters only.
pub fn lint() -> Result<()> {
    setup::for_testing()?;
    run_all(linters())
}

/// Runs the linters, then builds everything and runs the tests.
pub fn all() -> Result<()> {
    setup::for_testing()?;
    // Both select the same packages and targets, so that cargo resolves the same features and
    // compiles each dependency once. The build provides the binary that end-to-end tests start.
    let tests = [
        with(cargo(), &["build", "--workspace", "--all-targets"]),
        with(cargo(), &["test", "--workspace", "--no-fail-fast"]),
    ];
    run_all(linters().into_iter().chain(tests))
}

/// The quick ones come first.
fn linters() -> Vec<Command> {
    let python_tool = |name: &str| command(tool("venv/bin").join(name));
    let mut clippy_ebpf = with(cargo(), &["clippy", EBPF, "--release"]);
    clippy_ebpf
        .args(["--target=bpfel-unknown-none", "-Zbuild-std=core"])
        .args(["--target-dir=target/ebpf-lint", "--", "-Dwarnings"])
        .env("RUSTC_BOOTSTRAP", "1");
    vec![
        with(cargo(), &["fmt", "--all", "--check"]),
        with(cargo(), &["fmt", EBPF, "--check"]),
        with(python_tool("ruff"), &["format", "--check"]),
        with(python_tool("ruff"), &["check"]),
        python_tool("mypy"),
        with(
            cargo(),
            &["clippy", "--workspace", "--all-targets", "--", "-Dwarnings"],
        ),
        clippy_ebpf,
    ]
}

fn with(mut command: Command, arguments: &[&str]) -> Command {
    command.args(arguments);
    command
}

/// A failure does not stop the later steps, so one run shows everything that is wrong.
fn run_all(steps: impl IntoIterator<Item = Command>) -> Result<()> {
    let failures: Vec<_> = steps
        .into_iter()
        .filter_map(|mut step| step.run().err())
        .map(|error| format!("\n  {error:#}"))
        .collect();
    ensure!(
        failures.is_empty(),
        "some steps failed:{}",
        failures.concat()
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_step_runs_and_every_failure_is_named() {
        let exit = |code| with(command("sh"), &["-c", code]);
        let error = run_all([exit("exit 3"), exit("exit 0"), exit("exit 4")]).unwrap_err();
        let text = error.to_string();
        assert!(text.contains("exit 3") && text.contains("exit 4"), "{text}");
        assert!(!text.contains("exit 0"), "{text}");
    }
}
