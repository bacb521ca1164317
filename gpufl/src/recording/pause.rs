//! `gpufl pause` and `gpufl resume`. They speak to the shims, so they hold for every agent.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use gpufl_abi::control::{Control, Tracing};
use gpufl_store::Timestamp;

use crate::values;
use gpufl_agent::procfs;
use gpufl_agent::shim::{ControlAddress, LiveShim};

const PATIENCE: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
#[command(before_help = "Example:\n  sudo gpufl pause --pid 4242 --for 5m")]
pub struct Pause {
    /// Resume by itself after this long
    #[arg(long = "for", value_name = "D", value_parser = values::period)]
    length: Option<Duration>,
    #[command(flatten)]
    scope: Resume,
}

#[derive(clap::Args)]
pub struct Resume {
    /// This process and its descendants [default: every process that has the shim]
    #[arg(long, value_name = "N")]
    pid: Option<u32>,
}

impl Pause {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let until = self
            .length
            .map_or(i64::MAX, |length| Timestamp::now().after(length).0);
        let holds_cupti = |state| matches!(state, Tracing::Traced | Tracing::OutsideCapture);
        self.scope
            .request(until as u64, "paused", |state| !holds_cupti(state))
    }
}

impl Resume {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        self.request(0, "resumed", |state| state != Tracing::Paused)
    }

    /// Also returns why any could not be reached, which must not keep the request from the others.
    fn shims(&self) -> anyhow::Result<(Vec<LiveShim>, Vec<String>)> {
        let (mut shims, mut unreached) = (Vec::new(), Vec::new());
        if let Some(pid) = self.pid {
            super::running_process(pid)?;
            ControlAddress::find(pid).with_context(|| {
                format!("cannot look into process {pid}; run this as its user or as root")
            })?;
        }
        let in_scope = |&pid: &u32| {
            self.pid
                .is_none_or(|root| procfs::lineage(pid).any(|(ancestor, _)| ancestor == root))
        };
        for pid in procfs::processes()
            .into_iter()
            .filter(|&pid| pid != std::process::id())
            .filter(in_scope)
        {
            for address in ControlAddress::find(pid).unwrap_or_default() {
                match address.open() {
                    Ok(shim) => shims.push(shim),
                    Err(_) if procfs::Stat::read(pid).is_none_or(|stat| stat.dead) => {}
                    Err(error) => unreached.push(format!("process {pid} ({error})")),
                }
            }
        }
        Ok((shims, unreached))
    }

    fn request(
        &self,
        until: u64,
        done: &str,
        is_done: impl Fn(Tracing) -> bool,
    ) -> anyhow::Result<ExitCode> {
        let (mut shims, unreached) = self.shims()?;
        if let Some(pid) = self.pid {
            ensure!(
                !shims.is_empty() || !unreached.is_empty(),
                "process {pid} has no shim, so gpufl does not hold its CUPTI"
            );
        }
        shims.retain(|shim| shim.pause_until(until).is_ok());
        let count = shims.len();
        let acknowledged =
            |control: &Control| Tracing::from_raw(control.status.tracing).is_none_or(&is_done);
        let late: Vec<_> = LiveShim::wait(shims, PATIENCE, acknowledged)
            .iter()
            .map(|shim| shim.pid.to_string())
            .collect();
        if !late.is_empty() {
            bail!(
                "no answer yet from process {}. If it is stopped, capturing a graph or in long GPU work, the request takes effect afterwards",
                late.join(", ")
            );
        }
        tracing::info!(
            "{done} {count} process{}",
            if count == 1 { "" } else { "es" }
        );
        ensure!(
            unreached.is_empty(),
            "cannot reach the shim of {}. Another user's process needs root",
            unreached.join(", ")
        );
        Ok(ExitCode::SUCCESS)
    }
}
