//! Makes the Python package's wheel, and tries it.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::processor::Processor;
use crate::shell::{Run, command, root, tool};

/// Leaves a wheel that holds `binary` in `folder`, and returns its path.
///
/// `platform` is a manylinux tag that the binary must satisfy, or `auto` for the oldest that it does.
pub fn build(
    processor: Processor,
    binary: &Path,
    platform: &str,
    folder: &Path,
) -> Result<PathBuf> {
    let untagged = tempfile::tempdir()?;
    command(tool("venv/bin/python"))
        .current_dir(root().join("python"))
        .args(["-B", "-m", "hatchling", "build", "--target=wheel", "-d"])
        .arg(untagged.path())
        .env("GPUFL_BINARY", binary)
        .env("GPUFL_PROCESSOR", processor.name())
        .read()?;
    // With no patcher, auditwheel checks and tags, and cannot change the binary.
    command(tool("venv/bin/auditwheel"))
        .args(["repair", "--patcher=none", "--only-plat"])
        .args(["--plat", platform, "-w"])
        .args([folder, &wheel_in(untagged.path())?])
        .read()?;
    wheel_in(folder)
}

fn wheel_in(folder: &Path) -> Result<PathBuf> {
    let mut files = fs::read_dir(folder)?.flatten().map(|entry| entry.path());
    files
        .find(|file| file.extension().is_some_and(|suffix| suffix == "whl"))
        .with_context(|| format!("{} has no wheel", folder.display()))
}

/// Has pip unpack the wheel in `folder` as it would for another processor, and checks that it holds `binary`.
pub fn compare(processor: Processor, wheel: &Path, binary: &Path, folder: &Path) -> Result<()> {
    let unpacked = folder.join("wheel");
    command(tool("venv/bin/pip"))
        .args(["install", "--quiet", "--no-compile", "--no-deps"])
        .arg(format!("--platform=manylinux_2_28_{}", processor.name()))
        .arg("--target")
        .args([&unpacked, wheel])
        .read()?;
    for copy in ["bin/gpufl", "gpufl_profiler/bin/gpufl"] {
        command("cmp").args([binary, &unpacked.join(copy)]).run()?;
    }
    Ok(())
}

/// Installs the wheel in a new virtual environment in `folder`, and records with it.
///
/// `driver` is the `NAME=value` by which a program finds the simulated driver.
pub fn try_out(wheel: &Path, binary: &Path, driver: &OsStr, folder: &Path) -> Result<()> {
    let venv = folder.join("venv");
    command(tool("venv/bin/python"))
        .args(["-m", "venv"])
        .arg(&venv)
        .run()?;
    command(venv.join("bin/pip"))
        .args(["install", "--quiet", "--no-compile", "--only-binary=:all:"])
        .arg(wheel)
        .read()?;
    // Only the binary itself passes on its environment and signal dispositions untouched.
    command("cmp")
        .args([binary, &venv.join("bin/gpufl")])
        .run()?;
    for file in ["python/tests/installed.py", "tests/workloads/driver.py"] {
        let file = root().join(file);
        fs::copy(&file, folder.join(file.file_name().unwrap_or_default()))?;
    }
    command("env")
        .current_dir(folder)
        .env("GPUFL_SHIM_DIR", folder.join("wheel-shim"))
        .arg(driver)
        .args([venv.join("bin/python"), "installed.py".into()])
        .run()
}
