//! Builds something once for each state of its inputs, across threads and processes.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::paths;

/// Gives the directory that `fill` made for these `inputs` (files or folders) and this `recipe`.
pub fn directory(
    name: &str,
    inputs: &[PathBuf],
    recipe: impl Hash,
    fill: impl FnOnce(&Path) -> Result<()>,
) -> Result<PathBuf> {
    let mut hasher = DefaultHasher::new();
    recipe.hash(&mut hasher);
    for input in inputs {
        hash_contents(input, &mut hasher)
            .with_context(|| format!("reading {}", input.display()))?;
    }
    let root = paths::target().join("sim");
    let directory = root.join(format!("{name}-{:016x}", hasher.finish()));
    fs::create_dir_all(&root)?;
    let lock = File::create(root.join(format!("{name}.lock")))?;
    lock.lock()?;
    if !directory.exists() {
        // A build that is interrupted must not pass for a finished one.
        let unfinished = root.join(format!("{name}.unfinished"));
        if unfinished.exists() {
            fs::remove_dir_all(&unfinished)?;
        }
        fs::create_dir(&unfinished)?;
        fill(&unfinished).with_context(|| format!("building {name}"))?;
        fs::rename(&unfinished, &directory)?;
    }
    Ok(directory)
}

fn hash_contents(path: &Path, hasher: &mut DefaultHasher) -> std::io::Result<()> {
    if !path.is_dir() {
        return fs::read(path).map(|bytes| bytes.hash(hasher));
    }
    let mut children = fs::read_dir(path)?
        .map(|entry| entry.map(|entry| entry.path()))
        .collect::<Result<Vec<_>, _>>()?;
    children.sort();
    children
        .iter()
        .try_for_each(|child| hash_contents(child, hasher))
}

/// Runs a build tool, and fails with what it printed.
pub fn run(command: &mut Command) -> Result<()> {
    let output = command
        .output()
        .with_context(|| format!("starting {command:?}: run `cargo xtask setup`"))?;
    ensure!(
        output.status.success(),
        "{command:?} failed:\n{}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(())
}
