//! Installs what building and testing need, and only what is missing.
//!
//! The lists are the text files in `xtask/tools`.

mod conda;
mod containerd;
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
    conda::environments("conda.txt")?;
    python::venv()?;
    page::linters()?;
    peers::install()?;
    prometheus::promtool()?;
    headers()
}

/// Installs what the test with containerd needs besides.
pub fn for_kubernetes() -> Result<()> {
    for_testing()?;
    let busybox = ("/usr/share/doc/busybox-static", "busybox-static");
    system::install(&[("musl-gcc", "musl-tools"), busybox])?;
    conda::environments("kubernetes.txt")?;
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
pub fn sysroot(glibc: &str) -> Result<PathBuf> {
    let folder = conda::environment("sysroot", &format!("sysroot_linux-64={glibc}"))?;
    Ok(folder.join("x86_64-conda-linux-gnu/sysroot"))
}
