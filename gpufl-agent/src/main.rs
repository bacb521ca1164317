//! The `gpufl` command.

mod budget;
mod capture;
mod clock;
mod commands;
mod descriptors;
mod heap;
mod join;
mod labels;
mod logging;
mod losses;
mod metrics;
mod pipeline;
mod priority;
mod probes;
mod procfs;
mod shim;
mod step;
#[cfg(test)]
mod testing;
mod track;
mod watchdog;
mod x86_64;

use std::process::ExitCode;

use clap::Parser;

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
    command: commands::Command,
}

fn main() -> ExitCode {
    let Cli { command } = Cli::parse();
    heap::configure();
    logging::start();
    command.run().unwrap_or_else(|error| {
        logging::say(&format!("{error:#}"));
        (error.downcast_ref()).map_or(ExitCode::FAILURE, gpufl_report::Error::exit_code)
    })
}
