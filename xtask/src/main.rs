//! Development commands. Each installs the tools that it needs.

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
    /// Run rustfmt, clippy, ruff and mypy
    Lint,
    /// Run the linters and every test that needs no GPU
    Test,
}

fn main() -> ExitCode {
    let outcome = match Task::parse() {
        Task::Setup { build_only: true } => setup::for_building(),
        Task::Setup { build_only: false } => setup::for_testing(),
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
