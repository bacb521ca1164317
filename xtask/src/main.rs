//! Development commands. Each installs the tools that it needs.

mod arm64;
mod bench;
mod demo;
mod fuzz;
mod guest;
mod kernels;
mod kubernetes;
mod package;
mod processor;
mod setup;
mod shell;
mod steps;
mod test;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;

use self::processor::Processor;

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
    /// Run rustfmt, clippy, ruff and mypy, and check the scripts and the files in deploy
    Lint,
    /// Run the linters and the quick tests, as before each commit
    Test,
    /// Run the slow tests, other kernels, the demo and a rehearsal of packaging
    Ci,
    /// Run end-to-end tests on Debian's kernels, under QEMU
    Kernels(kernels::Kernels),
    /// Build a release for arm64, and run tests on Debian's arm64 kernels, under QEMU
    Arm64(arm64::Arm64),
    /// Run the Helm chart's agent and some pods under a real containerd, in QEMU
    Kubernetes,
    /// Measure the agent's throughput, and on a GPU what each profiler costs
    Bench(bench::Bench),
    /// Fuzz the parsers of untrusted input, all at once
    Fuzz {
        /// How long to run
        #[arg(long, default_value_t = 600, value_parser = clap::value_parser!(u32).range(1..))]
        seconds: u32,
    },
    /// Build releases for glibc 2.28, and leave a tarball, a .deb and a wheel of each in target/package
    Package {
        /// A processor to build for
        #[arg(long, value_enum, default_values = ["x86-64", "arm64"], conflicts_with = "rehearse")]
        processor: Vec<Processor>,
        /// Only try out packaging, with this binary, which may need any glibc
        #[arg(long, value_name = "GPUFL")]
        rehearse: Option<PathBuf>,
    },
}

fn main() -> ExitCode {
    let outcome = match Task::parse() {
        Task::Setup { build_only: true } => setup::for_building(),
        Task::Setup { build_only: false } => setup::for_testing(),
        Task::Demo { simulated: true } => demo::run(demo::Gpu::Simulated),
        Task::Demo { simulated: false } => demo::run(demo::Gpu::IfPresent),
        Task::Lint => test::lint(),
        Task::Test => test::quick(),
        Task::Ci => test::slow(),
        Task::Kernels(kernels) => kernels.run(),
        Task::Arm64(arm64) => arm64.run(),
        Task::Kubernetes => kubernetes::run(),
        Task::Bench(bench) => bench.run(),
        Task::Fuzz { seconds } => fuzz::run(seconds),
        Task::Package {
            rehearse: None,
            processor,
        } => package::release(&processor),
        Task::Package {
            rehearse: Some(binary),
            ..
        } => package::rehearse(&binary),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
