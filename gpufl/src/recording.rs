//! The subcommands that record. They need Linux and eBPF.

mod agent;
mod doctor;
mod engines;
mod env;
mod pause;
mod record;
mod signals;
mod sinks;

use std::process::ExitCode;

use anyhow::Context;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use gpufl_agent::procfs::{self, Stat};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Profile a command and its descendants exactly
    Record(Box<record::Record>),
    /// Profile every GPU process on the host, continuously
    Agent(Box<agent::Agent>),
    /// Put the shim on disk, and print the variables that enable it
    Env(env::Env),
    /// Check what profiling needs, or why one process is not traced
    Doctor(doctor::Doctor),
    /// Hand CUPTI to another profiler
    Pause(pause::Pause),
    /// Take CUPTI back after a pause
    Resume(pause::Resume),
}

impl Command {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Record(command) => command.run(),
            Self::Agent(command) => command.run(),
            Self::Env(command) => command.run(),
            Self::Doctor(command) => command.run(),
            Self::Pause(command) => command.run(),
            Self::Resume(command) => command.run(),
        }
    }
}

/// Every library of every process is held open, which is more than the usual soft limit allows.
/// Returns the limits as they were.
fn raise_file_limit() -> nix::Result<(u64, u64)> {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard)?;
    Ok((soft, hard))
}

/// A process that the user named.
fn running_process(pid: u32) -> anyhow::Result<Stat> {
    let stat = Stat::read(pid).filter(|stat| !stat.dead).with_context(|| {
        format!("there is no process {pid}; check the pid with `ps` or `nvidia-smi`")
    })?;
    let owner = procfs::status_field(pid, "Tgid").unwrap_or_default();
    anyhow::ensure!(
        owner == pid.to_string(),
        "{pid} is a thread; give its process, {owner}"
    );
    Ok(stat)
}

/// What was on, for the recording's own row.
fn recorded_settings(no_allocations: bool, cpu_frequency: u32) -> gpufl_store::Labels {
    [
        ("allocations".into(), (!no_allocations).to_string()),
        ("cpu_frequency".into(), cpu_frequency.to_string()),
    ]
    .into()
}
