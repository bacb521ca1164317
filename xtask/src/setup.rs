//! Installs what building and testing need, and only what is missing.
//!
//! The lists are the text files in `xtask/tools`.

mod conda;
mod containerd;
mod debian;
mod files;
mod kernel;
mod page;
mod peers;
mod prometheus;
mod python;
mod rust;
mod system;

use std::path::PathBuf;

use anyhow::Result;

pub use self::files::{list, remove_folder};
pub use self::kernel::kernel;
pub use self::page::npm;
pub use self::python::{cupti, headers};
use crate::processor::Processor::{self, Arm64, X86_64};

/// Installs what `cargo build` needs.
pub fn for_building() -> Result<()> {
    system::install(&[system::COMPILER, ("npm", "npm")])?;
    rust::source()?;
    rust::bpf_linker()
}

/// Installs what the linters and every test need.
pub fn for_testing() -> Result<()> {
    system::install_listed()?;
    for_building()?;
    rust::linters()?;
    conda::environments(X86_64, "conda.txt")?;
    python::venv()?;
    page::linters()?;
    peers::install()?;
    prometheus::promtool()?;
    headers(X86_64)
}

/// Installs what `cargo build` needs to build for this processor.
pub fn for_building_for(processor: Processor) -> Result<()> {
    for_building()?;
    if processor == Arm64 {
        system::install(&[
            (&Arm64.gnu_tool("gcc"), "gcc-aarch64-linux-gnu"),
            (
                "/usr/aarch64-linux-gnu/include/stdio.h",
                "libc6-dev-arm64-cross",
            ),
            ("qemu-aarch64-static", "qemu-user-static"),
        ])?;
    }
    rust::standard_library(&processor.triple())
}

/// Installs what an arm64 guest needs for any test.
pub fn for_arm64_guest() -> Result<()> {
    for_building_for(Arm64)?;
    debian::arm64_system()?;
    headers(Arm64)
}

/// Installs the Pythons of an arm64 guest, and DuckDB.
pub fn arm64_pythons() -> Result<()> {
    conda::environments(Arm64, "arm64/conda.txt")?;
    python::arm64_duckdb()
}

/// Installs what the test with containerd needs besides.
pub fn for_kubernetes() -> Result<()> {
    for_testing()?;
    let busybox = ("/usr/share/doc/busybox-static", "busybox-static");
    system::install(&[("musl-gcc", "musl-tools"), busybox])?;
    conda::environments(X86_64, "kubernetes.txt")?;
    containerd::install()
}

/// Installs the compiler that builds libFuzzer.
pub fn for_fuzzing() -> Result<()> {
    system::install(&[system::COMPILER, ("g++", "g++")])
}

/// Installs what packs a binary.
pub fn for_packaging() -> Result<()> {
    system::install(&[("dpkg-deb", "dpkg"), ("readelf", "binutils")])?;
    python::venv()
}

/// Installs the headers and libraries of a version of glibc, and gives their root.
pub fn sysroot(processor: Processor, glibc: &str) -> Result<PathBuf> {
    let package = format!("sysroot_{}={glibc}", processor.conda_platform());
    let folder = conda::environment(processor, "sysroot", &package)?;
    Ok(folder.join(format!("{}-conda-linux-gnu/sysroot", processor.name())))
}

/// Installs a `libgcc_s` for arm64 that runs on an old glibc, and gives its folder.
pub fn arm64_libgcc() -> Result<PathBuf> {
    Ok(conda::environment(Arm64, "libgcc", "libgcc")?.join("lib"))
}
