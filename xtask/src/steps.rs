//! Runs several steps, and reports every one that failed.

use std::process::Command;

use anyhow::{Result, ensure};

use crate::shell::Run;

/// A failure does not stop the later steps, so one run shows everything that is wrong.
pub fn run_each(steps: Vec<Command>) -> Vec<Result<()>> {
    steps.into_iter().map(|mut step| step.run()).collect()
}

/// Fails with every failure among `outcomes`.
pub fn all_passed(outcomes: Vec<Result<()>>) -> Result<()> {
    let failures: Vec<_> = outcomes
        .into_iter()
        .filter_map(Result::err)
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
        let exit = |code| {
            let mut shell = Command::new("sh");
            shell.args(["-c", code]);
            shell
        };
        let steps = vec![exit("exit 3"), exit("exit 0"), exit("exit 4")];
        let error = all_passed(run_each(steps)).unwrap_err();
        let text = error.to_string();
        assert!(text.contains("exit 3") && text.contains("exit 4"), "{text}");
        assert!(!text.contains("exit 0"), "{text}");
    }
}
