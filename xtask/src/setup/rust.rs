//! Parts of the Rust toolchain.

use std::path::Path;

use anyhow::{Context, Result};

use super::conda;
use super::files::{merge_folder, remove_folder};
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
    conda::create(&download, &["--no-deps".to_owned(), package])?;
    // In the sysroot it serves a plain `cargo build` too, with no variable to set.
    merge_folder(&download.join(SOURCE), &source)?;
    remove_folder(&download)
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
