//! The tools that build and lint the HTML report's TypeScript.

use std::fs;
use std::process::Command;

use anyhow::Result;

use super::files::unless_current;
use crate::shell::{Run, command, root};

const FOLDER: &str = "gpufl-report/page";

/// npm, in the page's folder.
pub fn npm() -> Command {
    let mut npm = command("npm");
    npm.current_dir(root().join(FOLDER));
    npm
}

/// Installs the locked packages beside the sources, where editors find them too.
pub fn linters() -> Result<()> {
    let folder = root().join(FOLDER);
    let lock = fs::read_to_string(folder.join("package-lock.json"))?;
    unless_current(&folder.join("node_modules"), &[lock], || {
        let options = ["--ignore-scripts", "--no-audit", "--no-fund"];
        npm().arg("ci").args(options).run()
    })
}
