//! The `gpufl` command.

mod logging;
mod manual;
mod reading;
#[cfg(feature = "record")]
mod recording;
mod rollups;
mod sending;
mod values;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};

/// Which line of code is the GPU's time going to?
#[derive(Parser)]
#[command(
    name = "gpufl",
    version,
    max_term_width = 100,
    before_help = "\
Examples:
  sudo gpufl record -o run -- python train.py
  gpufl report run
  gpufl export run --format flamegraph -o run.svg
  sudo gpufl agent --store /var/lib/gpufl"
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    #[cfg(feature = "record")]
    #[command(flatten)]
    Record(recording::Command),
    /// Write the man pages and shell completions
    #[command(hide = true)]
    Manual(manual::Manual),
    /// Send a recording to a back end
    Push(Box<sending::Push>),
    /// Receive agents' Arrow Flight streams into one store
    Collect(Box<sending::Collect>),
    #[command(flatten)]
    Read(Box<reading::Command>),
}

impl Command {
    fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            #[cfg(feature = "record")]
            Self::Record(command) => command.run(),
            Self::Manual(command) => command.run(Cli::command()),
            Self::Push(command) => command.run(),
            Self::Collect(command) => command.run(),
            Self::Read(command) => command.run(),
        }
    }
}

#[cfg(feature = "record")]
#[global_allocator]
static ALLOCATOR: gpufl_agent::heap::Allocator = gpufl_agent::heap::Allocator;

fn main() -> ExitCode {
    let Cli { command } = Cli::parse();
    #[cfg(feature = "record")]
    gpufl_agent::heap::configure();
    logging::start();
    command.run().unwrap_or_else(|error| {
        logging::say(&format!("{error:#}"));
        ExitCode::FAILURE
    })
}
