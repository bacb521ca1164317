//! Records a small workload, and leaves a report and a flame graph in `target/demo`.

use std::env;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::processor::Processor;
use crate::setup;
use crate::shell::{Run, build_release, command, root, tool};

/// The driver that the workload will load.
struct Driver {
    description: String,
    /// A `NAME=value` that the workload needs to find it, or its CUPTI.
    variable: Option<OsString>,
}

/// Whether the workload may use a GPU.
#[derive(Clone, Copy, PartialEq)]
pub enum Gpu {
    IfPresent,
    Simulated,
}

pub fn run(gpu: Gpu) -> Result<()> {
    setup::for_building()?;
    let gpufl = build_release()?;
    record(&gpufl, gpu)?;
    println!("\nTo keep it: install -Dt ~/.local/bin {}", gpufl.display());
    Ok(())
}

/// Where the demo builds the simulated driver.
pub fn simulated_driver_folder() -> PathBuf {
    root().join("target/demo/driver")
}

/// The demo, with gpufl already built.
pub fn record(gpufl: &Path, gpu: Gpu) -> Result<()> {
    let folder = root().join("target/demo");
    let workload = build_workload(&folder)?;
    let driver = choose_driver(gpu, &workload)?;

    let recording = folder.join("recording");
    command(gpufl)
        .args(["record", "-o"])
        .arg(&recording)
        .args(["--", "env"])
        .args(&driver.variable)
        .arg(&workload)
        .run()?;
    let (report, flame_graph) = (folder.join("report.txt"), folder.join("flamegraph.svg"));
    let render = |subcommand, format, output| {
        command(gpufl)
            .args([subcommand, "--format", format, "-o"])
            .args([output, &recording])
            .run()
    };
    render("report", "text", &report)?;
    render("export", "flamegraph", &flame_graph)?;

    println!("\nThe demo ran on {}.", driver.description);
    println!("  report       {}", report.display());
    println!("  flame graph  {}", flame_graph.display());
    println!("  recording    {}", recording.display());
    Ok(())
}

/// Empties `folder`, and compiles the workload into it.
fn build_workload(folder: &Path) -> Result<PathBuf> {
    setup::remove_folder(folder)?;
    fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
    let workload = folder.join("train");
    command("gcc")
        .args(["-O2", "-g", "-fomit-frame-pointer"])
        // A function that ends in a jump has left the stack before its callee runs.
        .arg("-fno-optimize-sibling-calls")
        .args(["xtask/demo/workload.c", "-ldl", "-o"])
        .arg(&workload)
        .run()?;
    Ok(workload)
}

/// Builds the workload and the simulated driver in `folder`. It gives the workload, and the
/// `NAME=value` by which that finds the driver.
pub fn simulated_workload(folder: &Path) -> Result<(PathBuf, OsString)> {
    let workload = build_workload(folder)?;
    let driver = simulated_driver(&folder.join("driver"))?;
    Ok((workload, driver.variable.unwrap_or_default()))
}

fn choose_driver(gpu: Gpu, workload: &Path) -> Result<Driver> {
    if gpu == Gpu::IfPresent {
        match command(workload).arg("--device").read() {
            Ok(device) => return real_driver(&device),
            Err(error) => eprintln!("There is no usable GPU. {error}"),
        }
    }
    simulated_driver(&simulated_driver_folder())
}

/// `device` is what the workload printed: the major CUDA version, then the GPU's name.
fn real_driver(device: &str) -> Result<Driver> {
    let (version, name) = device
        .split_once(' ')
        .with_context(|| format!("the workload described the GPU as `{device}`"))?;
    // The driver comes without CUPTI, and this workload has no toolkit or pip environment.
    const SETTING: &str = "GPUFL_CUPTI_PATH";
    let cupti = match env::var_os(SETTING) {
        Some(chosen) => Some(chosen.into()),
        None => setup::cupti(version.parse()?)
            .inspect_err(|error| eprintln!("warning: {error:#}; gpufl will look for a CUPTI"))
            .ok(),
    };
    Ok(Driver {
        description: format!("the GPU ({name})"),
        variable: cupti.map(|folder| assignment(SETTING, &folder)),
    })
}

fn simulated_driver(folder: &Path) -> Result<Driver> {
    setup::headers(Processor::X86_64)?;
    command("sh")
        .arg("tests/sim/build.sh")
        .args([&tool(""), folder])
        .run()?;
    Ok(Driver {
        description: "the simulated driver: the stacks are real, the GPU's times are not".into(),
        variable: Some(assignment("LD_LIBRARY_PATH", folder)),
    })
}

/// `NAME=path`, for `env`.
pub fn assignment(name: &str, path: &Path) -> OsString {
    let mut assignment = OsString::from(format!("{name}="));
    assignment.push(path);
    assignment
}
