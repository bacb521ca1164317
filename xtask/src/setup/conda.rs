//! Environments from conda-forge.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::files::{list_path, read_list, remove_folder, unless_current};
use crate::shell::{Run, command, installed, tool};

pub fn environments(list: &str) -> Result<()> {
    for line in read_list(&list_path(list))? {
        let (folder, packages) = (tool(&line[0]), &line[1..]);
        unless_current(&folder, packages, || create(&folder, packages))?;
    }
    Ok(())
}

/// An environment of one package that only some commands need.
pub fn environment(name: &str, package: &str) -> Result<PathBuf> {
    let (folder, packages) = (tool(name), [package.to_owned()]);
    unless_current(&folder, &packages, || create(&folder, &packages))?;
    Ok(folder)
}

pub fn create(folder: &Path, arguments: &[String]) -> Result<()> {
    let client = ["micromamba", "mamba", "conda"]
        .into_iter()
        .find(|client| installed(client))
        .context("conda-forge packages are needed: put micromamba, mamba or conda on PATH")?;
    remove_folder(folder)?;
    command(client)
        .args(["create", "--quiet", "--yes", "--override-channels"])
        .args(["--channel", "conda-forge", "--prefix"])
        .arg(folder)
        .args(arguments)
        .run()
}
