//! Runs every linter and every test.

use std::env;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::setup;
use crate::shell::{Run, cargo, command, is_root, root, tool};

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
    let build = with(cargo(), &["build", "--workspace", "--all-targets"]);
    let mut test = with(cargo(), &["test", "--workspace", "--no-fail-fast"]);
    if !is_root() {
        test.args(["--config", &sudo_runner()]);
    }
    run_all(linters().into_iter().chain([build, test]))
}

/// Tests load eBPF programs, so cargo must start them as root. It still builds them as the user.
fn sudo_runner() -> String {
    let path = format!("PATH={}", env::var("PATH").unwrap_or_default());
    // Without sudo's variables, gpufl sees a plain root, as it does in CI.
    let forget = ["-uSUDO_UID", "-uSUDO_GID", "-uSUDO_USER"];
    let runner = [&["sudo", "--preserve-env", "env"], &forget[..], &[&path]].concat();
    format!("target.'cfg(all())'.runner={runner:?}")
}

/// The quick ones come first.
fn linters() -> Vec<Command> {
    let python_tool = |name: &str| command(tool("venv/bin").join(name));
    vec![
        with(cargo(), &["fmt", "--all", "--check"]),
        with(ebpf_cargo(), &["fmt", "--check"]),
        with(python_tool("ruff"), &["format", "--check"]),
        with(python_tool("ruff"), &["check"]),
        python_tool("mypy"),
        with(
            cargo(),
            &["clippy", "--workspace", "--all-targets", "--", "-Dwarnings"],
        ),
        with(ebpf_cargo(), &["clippy", "--release", "--", "-Dwarnings"]),
    ]
}

/// The eBPF package is outside the workspace, and its folder's configuration names the BPF target.
fn ebpf_cargo() -> Command {
    let mut cargo = cargo();
    cargo
        .current_dir(root().join("gpufl-ebpf"))
        .env("CARGO_TARGET_DIR", root().join("target/embedded"))
        .env("RUSTC_BOOTSTRAP", "1");
    cargo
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
