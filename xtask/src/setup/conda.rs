//! Environments from conda-forge.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::files::{list_path, read_list, remove_folder, unless_current};
use crate::processor::Processor;
use crate::shell::{Run, command, installed};

pub fn environments(processor: Processor, list: &str) -> Result<()> {
    for line in read_list(&list_path(list))? {
        let (folder, packages) = (processor.tool(&line[0]), &line[1..]);
        unless_current(&folder, packages, || create(processor, &folder, packages))?;
    }
    Ok(())
}

/// An environment of one package that only some commands need.
pub fn environment(processor: Processor, name: &str, package: &str) -> Result<PathBuf> {
    let (folder, packages) = (processor.tool(name), [package.to_owned()]);
    unless_current(&folder, &packages, || create(processor, &folder, &packages))?;
    Ok(folder)
}

pub fn create(processor: Processor, folder: &Path, arguments: &[String]) -> Result<()> {
    let client = ["micromamba", "mamba", "conda"]
        .into_iter()
        .find(|client| installed(client))
        .context("conda-forge packages are needed: put micromamba, mamba or conda on PATH")?;
    remove_folder(folder)?;
    let mut client = command(client);
    if processor != Processor::X86_64 {
        // The client cannot ask the guest's glibc for its version, nor run the guest's Python.
        client
            .env("CONDA_OVERRIDE_GLIBC", "2.36")
            .env("MAMBA_PYC", "false");
    }
    client
        .args(["create", "--quiet", "--yes", "--override-channels"])
        .args(["--channel", "conda-forge", "--prefix"])
        .arg(folder)
        .args(["--platform", processor.conda_platform()])
        .args(arguments)
        .run()
}
