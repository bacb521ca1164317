//! Tries the packages as a user would, outside the checkout and without changing this system.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use super::wheel;
use crate::processor::Processor;
use crate::shell::{Run, command, privileged, root};
use crate::{demo, setup};

/// That of RHEL 8, on which CUDA's oldest supported images are built.
pub const OLDEST_GLIBC: &str = "2.28";

pub struct Packages {
    pub tarball: PathBuf,
    pub deb: PathBuf,
    pub wheel: PathBuf,
}

/// Fails unless an ELF file loads wherever that glibc runs.
pub fn portable(file: &Path) -> Result<()> {
    let mut readelf = command("readelf");
    let listing = readelf
        .args(["--dynamic", "--version-info"])
        .arg(file)
        .read()?;
    let obstacles = obstacles(&listing).join(", ");
    ensure!(
        obstacles.is_empty(),
        "{} needs more than glibc {OLDEST_GLIBC}: {obstacles}",
        file.display()
    );
    Ok(())
}

/// Newer symbol versions, and search paths into the machine that built it.
fn obstacles(listing: &str) -> Vec<&str> {
    let numbers = |version: &str| -> Vec<u32> {
        let parts = version.split('.');
        parts.map(|part| part.parse().unwrap_or(u32::MAX)).collect()
    };
    let is_obstacle = |word: &&str| match word.strip_prefix("GLIBC_") {
        Some(version) => numbers(version) > numbers(OLDEST_GLIBC),
        None => ["(RPATH)", "(RUNPATH)"].contains(word),
    };
    listing.split_whitespace().filter(is_obstacle).collect()
}

/// A command that runs a program for this processor. One for arm64 is emulated, on the oldest glibc.
pub fn runner(processor: Processor, program: &Path) -> Result<Command> {
    if processor == Processor::X86_64 {
        return Ok(command(program));
    }
    let mut qemu = command("qemu-aarch64-static");
    qemu.arg("-L").arg(setup::sysroot(processor, OLDEST_GLIBC)?);
    let libraries = demo::assignment("LD_LIBRARY_PATH", &setup::arm64_libgcc()?);
    qemu.arg("-E").arg(libraries).arg(program);
    Ok(qemu)
}

pub fn installed(processor: Processor, packages: &Packages) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let folder = scratch.path();
    fs::set_permissions(folder, fs::Permissions::from_mode(0o755))?;
    let (tarball, deb) = (folder.join("tarball"), folder.join("deb"));
    fs::create_dir(&tarball)?;
    command("tar")
        .args(["--strip-components=1", "-xf"])
        .arg(&packages.tarball)
        .arg("-C")
        .arg(&tarball)
        .run()?;
    command("dpkg-deb")
        .arg("--extract")
        .args([&packages.deb, &deb])
        .run()?;
    command("diff")
        .arg("-r")
        .args([&tarball, &deb.join("usr")])
        .run()?;
    for file in [
        "man/man1/gpufl-record.1.gz",
        "bash-completion/completions/gpufl",
    ] {
        ensure!(
            tarball.join("share").join(file).exists(),
            "{file} is missing"
        );
    }

    let gpufl = deb.join("usr/bin/gpufl");
    runner(processor, &gpufl)?
        .args(["agent", "--check", "--config"])
        .arg(deb.join("etc/gpufl/gpufl.toml"))
        // The package makes its group only when it is really installed.
        .arg("--group=0")
        .run()?;
    runner(processor, &gpufl)?
        .args(["env", "--shim-dir"])
        .arg(folder)
        .read()?;
    portable(&folder.join("libgpufl_cupti_shim.so"))?;

    runner(processor, &gpufl)?
        .args(["report", "tests/fixtures/training"])
        .read()?;
    match processor {
        Processor::X86_64 => record(&gpufl, &packages.wheel, folder),
        // Recording takes a kernel, so `cargo xtask arm64` tries that with the same binary.
        Processor::Arm64 => wheel::compare(processor, &packages.wheel, &gpufl, folder),
    }
}

fn record(gpufl: &Path, wheel: &Path, folder: &Path) -> Result<()> {
    let (workload, driver) = demo::simulated_workload(&root().join("target/package-workload"))?;
    let recording = folder.join("recording");
    privileged(gpufl)?
        .current_dir(folder)
        .args(["record", "-o", "recording", "--", "env"])
        .args([&driver, workload.as_os_str()])
        .read()?;
    let folded = command(gpufl)
        .args(["export", "--format=folded"])
        .arg(recording)
        .read()?;
    ensure!(
        folded.contains(";main;") && folded.contains(";cuLaunchKernel;"),
        "the packaged gpufl recorded no launch with its stack:\n{folded}"
    );
    wheel::try_out(wheel, gpufl, &driver, folder)
}

#[cfg(test)]
mod tests {
    #[test]
    fn newer_symbols_and_search_paths_are_obstacles() {
        let listing = "Name: GLIBC_2.2.5 Name: GLIBC_2.3 Name: GLIBC_2.28 Name: GCC_4.2.0
            Name: GLIBC_2.34 Name: GLIBC_ABI_DT_RELR 0x1d (RUNPATH) [/home/me]";
        let expected = ["GLIBC_2.34", "GLIBC_ABI_DT_RELR", "(RUNPATH)"];
        assert_eq!(super::obstacles(listing), expected);
    }
}
