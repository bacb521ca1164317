//! Parts of the Rust toolchain.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use super::conda;
use super::files::{merge_folder, remove_folder};
use crate::processor::Processor;
use crate::shell::{Run, cargo, command, tool};

/// The last release that links against rustc's own LLVM. Later ones need a system LLVM.
const BPF_LINKER: &str = "0.10.3";

/// Installs the standard library's source, from which `core` is built for the BPF target.
pub fn source() -> Result<()> {
    const SOURCE: &str = "lib/rustlib/src";
    let sysroot = command("rustc").args(["--print", "sysroot"]).read()?;
    let source = Path::new(&sysroot).join(SOURCE);
    if source.join("rust/library/Cargo.lock").exists() {
        return Ok(());
    }
    let Err(error) = add_component("rust-src") else {
        return Ok(());
    };
    eprintln!("{error:#}; taking rust-src from conda-forge instead");
    let banner = command("rustc").arg("--version").read()?;
    let version = banner
        .split_whitespace()
        .nth(1)
        .with_context(|| format!("no version in `{banner}`"))?;
    let download = tool("rust-src");
    let package = format!("rust-src={version}");
    conda::create(
        Processor::X86_64,
        &download,
        &["--no-deps".to_owned(), package],
    )?;
    // In the sysroot it serves a plain `cargo build` too, with no variable to set.
    merge_folder(&download.join(SOURCE), &source)?;
    remove_folder(&download)
}

/// Installs the standard library of another target, or else builds it from [`source`].
pub fn standard_library(triple: &str) -> Result<()> {
    let mut rustc = command("rustc");
    let libraries = rustc
        .args(["--print=target-libdir", "--target", triple])
        .read()?;
    let libraries = Path::new(&libraries);
    if libraries.exists() {
        return Ok(());
    }
    let Err(error) = command("rustup").args(["target", "add", triple]).run() else {
        return Ok(());
    };
    eprintln!("{error:#}; building the standard library instead");
    source()?;
    let folder = tempfile::tempdir()?;
    let manifest = "package = { name = 'empty', edition = '2024' }\nlib.path = '/dev/null'";
    fs::write(folder.path().join("Cargo.toml"), manifest)?;
    cargo()
        .current_dir(&folder)
        .args(["build", "--release", "--target-dir=.", "--target", triple])
        .arg("-Zbuild-std=std,panic_abort,test")
        .env("RUSTC_BOOTSTRAP", "1")
        // The shim's link-time optimization needs bitcode. The last keeps these crates apart from
        // the same ones that gpufl depends on.
        .env("RUSTFLAGS", "-Cembed-bitcode=yes")
        .env("__CARGO_DEFAULT_LIB_METADATA", "std")
        .run()?;
    // In the sysroot it serves a plain `cargo build` too. An interrupted copy must not pass for a whole one.
    let unfinished = libraries.with_extension("unfinished");
    merge_folder(
        &folder.path().join(triple).join("release/deps"),
        &unfinished,
    )?;
    Ok(fs::rename(unfinished, libraries)?)
}

pub fn bpf_linker() -> Result<()> {
    let found = command("bpf-linker").arg("--version").read();
    if found.is_ok_and(|banner| banner.split_whitespace().any(|word| word == BPF_LINKER)) {
        return Ok(());
    }
    cargo()
        .args(["install", "bpf-linker", "--locked", "--version", BPF_LINKER])
        .run()
}

pub fn linters() -> Result<()> {
    for (subcommand, component) in [("fmt", "rustfmt"), ("clippy", "clippy")] {
        if cargo().args([subcommand, "--version"]).read().is_err() {
            add_component(component)?;
        }
    }
    Ok(())
}

fn add_component(name: &str) -> Result<()> {
    command("rustup").args(["component", "add", name]).run()
}
