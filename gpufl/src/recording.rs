//! The subcommands that record. They need Linux.

mod agent;
mod doctor;
mod engines;
mod env;
mod pause;
mod record;
mod signals;
mod sinks;

use std::process::ExitCode;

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
