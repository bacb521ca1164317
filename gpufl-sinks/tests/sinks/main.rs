//! The sinks against mock servers with faults, our own collector, and peers that we did not write.
//! Every server is on loopback.

mod faults;
mod flight;
mod peers;
mod profiles;
mod security;
mod servers;
mod support;

use clap::Parser;

#[derive(Parser)]
enum Command {
    Push(gpufl_sinks::PushArgs),
    Collect(gpufl_sinks::CollectArgs),
}

/// Stands in for the `gpufl` binary, which depends on this crate.
#[test]
#[ignore = "other tests run it as a child process"]
fn command() {
    let Ok(arguments) = std::env::var(support::ARGUMENTS) else {
        return;
    };
    tracing_subscriber::fmt()
        .with_max_level(tracing::Level::TRACE)
        .with_writer(std::io::stderr)
        .init();
    let outcome = match Command::parse_from(["gpufl"].into_iter().chain(arguments.split(' '))) {
        Command::Push(push) => push.run().map_err(|error| error.to_string()),
        Command::Collect(collect) => collect.run().map_err(|error| error.to_string()),
    };
    if let Err(error) = outcome {
        eprintln!("error: {error}");
        std::process::exit(1);
    }
}
