//! `report`, `export`, `diff` and `top` without the rest of gpufl, and so without its build tools.
//!
//! `cargo run -p gpufl-report --example read -- report DIR`

use std::process::ExitCode;

use clap::Parser;

#[derive(Parser)]
#[command(name = "gpufl")]
struct Arguments {
    #[command(subcommand)]
    command: gpufl_report::command::Command,
}

fn main() -> ExitCode {
    Arguments::parse().command.run().unwrap_or_else(|error| {
        eprintln!("gpufl: {error}");
        error.exit_code()
    })
}
