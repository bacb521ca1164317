//! Packages of the operating system.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};

use super::files::{list_path, read_list};
use crate::shell::{Run, installed, privileged};

/// A command or absolute path, and the Debian package that provides it.
pub type Need<'a> = (&'a str, &'a str);

pub const COMPILER: Need = ("gcc", "gcc");

pub fn install_listed() -> Result<()> {
    let path = list_path("system.txt");
    let lines = read_list(&path)?;
    let needs = lines.iter().map(|words| match words.as_slice() {
        [command, package] => Ok((command.as_str(), package.as_str())),
        _ => bail!(
            "{}: expected a command and a package, found {words:?}",
            path.display()
        ),
    });
    install(&needs.collect::<Result<Vec<_>>>()?)
}

pub fn install(needs: &[Need]) -> Result<()> {
    let missing: BTreeSet<_> = needs
        .iter()
        .filter(|(command, _)| !installed(command))
        .map(|&(_, package)| package)
        .collect();
    if missing.is_empty() {
        return Ok(());
    }
    apt(&Vec::from_iter(missing))
}

pub fn apt(packages: &[&str]) -> Result<()> {
    let names = packages.join(" ");
    ensure!(
        installed("apt-get"),
        "install your distribution's equivalent of these Debian packages: {names}"
    );
    update();
    apt_get(&[&["install", "-y", "--no-install-recommends"], packages].concat())
        .with_context(|| format!("packages are missing; run as root: apt-get install {names}"))
}

/// One unreachable source fails the update, although the packages may be in another.
pub fn update() {
    if let Err(error) = apt_get(&["update"]) {
        eprintln!("warning: {error}");
    }
}

fn apt_get(arguments: &[&str]) -> Result<()> {
    privileged("env")?
        .args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"])
        .args(arguments)
        .run()
}
