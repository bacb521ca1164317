//! Development commands. Each installs the tools that it needs.

mod demo;
mod setup;
mod shell;
mod test;

use std::process::ExitCode;

use clap::Parser;

/// Development commands. Each installs the tools that it needs.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Install the missing build and test tools
    Setup {
        /// Install only what `cargo build` needs
        #[arg(long)]
        build_only: bool,
    },
    /// Record a workload, on the GPU if there is one, and leave a report and a flame graph
    Demo {
        /// Use the simulated driver even if there is a GPU
        #[arg(long)]
        simulated: bool,
    },
    /// Run rustfmt, clippy, ruff and mypy
    Lint,
    /// Run the linters and every test that needs no GPU
    Test,
}

fn main() -> ExitCode {
    let outcome = match Task::parse() {
        Task::Setup { build_only: true } => setup::for_building(),
        Task::Setup { build_only: false } => setup::for_testing(),
        Task::Demo { simulated: true } => demo::run(demo::Gpu::Simulated),
        Task::Demo { simulated: false } => demo::run(demo::Gpu::IfPresent),
        Task::Lint => test::lint(),
        Task::Test => test::all(),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
