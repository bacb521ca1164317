//! Python packages: the tests' virtual environment, and NVIDIA's headers and CUPTI.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, bail};

use super::files::{list_path, merge_folder, read_list, remove_folder, unless_current};
use super::system;
use crate::processor::Processor;
use crate::shell::{Run, command, tool};

/// That of `venv` in `arm64/conda.txt`.
const ARM64_PYTHON: &str = "3.12";

pub fn venv() -> Result<()> {
    let packages = read_list(&list_path("venv.txt"))?.concat();
    unless_current(&tool("venv"), &packages, || {
        pip_install()?.args(&packages).run()
    })
}

/// Installs NVIDIA's headers.
pub fn headers(processor: Processor) -> Result<()> {
    for list in fs::read_dir(list_path("headers"))? {
        let list = list?.path();
        let folder = processor.tool(&list.file_stem().unwrap_or_default().to_string_lossy());
        let for_arm64 = list_path("arm64").join(list.file_name().unwrap_or_default());
        let has_own = processor == Processor::Arm64 && for_arm64.exists();
        let wheels = read_list(if has_own { &for_arm64 } else { &list })?.concat();
        unless_current(&folder, &wheels, || {
            unpack_headers(processor, &wheels, &folder)
        })?;
    }
    Ok(())
}

fn unpack_headers(processor: Processor, wheels: &[String], folder: &Path) -> Result<()> {
    remove_folder(folder)?;
    let unpacked = folder.join("wheels");
    unpack(processor, wheels, &unpacked)?;
    for part in fs::read_dir(unpacked.join("nvidia"))? {
        let include = part?.path().join("include");
        if include.is_dir() {
            merge_folder(&include, &folder.join("include"))?;
        }
    }
    remove_folder(&unpacked)
}

/// Installs a CUPTI for a driver of this major CUDA version, and returns the library's folder.
pub fn cupti(cuda_major: u32) -> Result<PathBuf> {
    let (wheel, library) = match cuda_major {
        ..12 => bail!("the driver supports CUDA {cuda_major}, and gpufl needs 12 or later"),
        12 => ("nvidia-cuda-cupti-cu12==12.9.79", "nvidia/cuda_cupti/lib"),
        13.. => ("nvidia-cuda-cupti==13.0.85", "nvidia/cu13/lib"),
    };
    let (folder, wheels) = (tool("cupti"), [wheel.to_owned()]);
    unless_current(&folder, &wheels, || {
        unpack(Processor::X86_64, &wheels, &folder)
    })?;
    Ok(folder.join(library))
}

/// Adds DuckDB, as in `venv.txt`, to the Python that stands for the virtual environment in an arm64 guest.
pub fn arm64_duckdb() -> Result<()> {
    let mut wheels = read_list(&list_path("venv.txt"))?.concat();
    wheels.retain(|wheel| wheel.starts_with("duckdb=="));
    let folder = Processor::Arm64.tool(&format!("venv/lib/python{ARM64_PYTHON}/site-packages"));
    unless_current(&folder, &wheels, || {
        unpack(Processor::Arm64, &wheels, &folder)
    })
}

fn unpack(processor: Processor, wheels: &[String], folder: &Path) -> Result<()> {
    remove_folder(folder)?;
    let mut pip = pip_install()?;
    if processor == Processor::Arm64 {
        // pip takes no older tag for granted.
        let tags = ["2014", "_2_25", "_2_26", "_2_28"];
        pip.args(tags.map(|tag| format!("--platform=manylinux{tag}_aarch64")));
        pip.args(["--python-version", ARM64_PYTHON]);
    }
    pip.args(["--no-deps", "--target"])
        .arg(folder)
        .args(wheels)
        .run()
}

/// `pip install` in the virtual environment, which is created on first use.
fn pip_install() -> Result<Command> {
    let pip = tool("venv/bin/pip");
    if !pip.exists() {
        // Debian leaves this module out of its python3 package.
        let probe = command("python3").args(["-c", "import ensurepip"]).read();
        if probe.is_err() {
            system::apt(&["python3-venv"])?;
        }
        command("python3")
            .args(["-m", "venv"])
            .arg(tool("venv"))
            .run()?;
    }
    let mut pip = command(pip);
    pip.args(["install", "--quiet", "--no-compile", "--only-binary=:all:"]);
    Ok(pip)
}
