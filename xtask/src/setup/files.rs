//! The lists of tools, and the folders that they are installed in.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::shell::root;

/// The words of each line of a list in `xtask/tools`.
pub fn list(name: &str) -> Result<Vec<Vec<String>>> {
    read_list(&list_path(name))
}

pub fn list_path(name: &str) -> PathBuf {
    root().join("xtask/tools").join(name)
}

pub fn read_list(path: &Path) -> Result<Vec<Vec<String>>> {
    let text =
        fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(parse_list(&text))
}

/// The words of each line that holds more than a comment.
fn parse_list(text: &str) -> Vec<Vec<String>> {
    text.lines()
        .map(|line| line.split_once('#').map_or(line, |(before, _)| before))
        .map(|line| line.split_whitespace().map(str::to_owned).collect())
        .filter(|words: &Vec<String>| !words.is_empty())
        .collect()
}

/// Calls `install` unless `folder` already holds exactly `packages`.
///
/// The stamp is removed first and written last, so an interrupted install is done again.
pub fn unless_current(
    folder: &Path,
    packages: &[String],
    install: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let stamp = folder.join(".installed");
    let wanted = packages.join("\n");
    if fs::read_to_string(&stamp).is_ok_and(|found| found == wanted) {
        return Ok(());
    }
    if stamp.exists() {
        fs::remove_file(&stamp).with_context(|| format!("cannot remove {}", stamp.display()))?;
    }
    install().with_context(|| format!("cannot install {}", folder.display()))?;
    fs::write(&stamp, wanted).with_context(|| format!("cannot write {}", stamp.display()))
}

/// Removes a folder with its contents, if it exists.
pub fn remove_folder(folder: &Path) -> Result<()> {
    match fs::remove_dir_all(folder) {
        Err(error) if error.kind() != ErrorKind::NotFound => {
            Err(error).with_context(|| format!("cannot remove {}", folder.display()))
        }
        _ => Ok(()),
    }
}

/// Copies the contents of `from` into `to`, beside what is there.
pub fn merge_folder(from: &Path, to: &Path) -> Result<()> {
    fs::create_dir_all(to).with_context(|| format!("cannot create {}", to.display()))?;
    for entry in fs::read_dir(from).with_context(|| format!("cannot read {}", from.display()))? {
        let entry = entry?;
        let target = to.join(entry.file_name());
        if entry.file_type()?.is_dir() {
            merge_folder(&entry.path(), &target)?;
        } else {
            fs::copy(entry.path(), &target)
                .with_context(|| format!("cannot write {}", target.display()))?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use anyhow::bail;

    use super::*;

    #[test]
    fn lists_ignore_comments_and_blank_lines() {
        let lines = parse_list("# heading\n\ngcc  gcc # why\n  a b c\n");
        assert_eq!(lines, [vec!["gcc", "gcc"], vec!["a", "b", "c"]]);
    }

    #[test]
    fn installs_again_only_after_a_change_or_a_failure() {
        let folder = tempfile::tempdir().unwrap();
        let installs = Cell::new(0);
        let ensure = |package: &str, succeed: bool| {
            unless_current(folder.path(), &[package.to_owned()], || {
                installs.set(installs.get() + 1);
                if !succeed {
                    bail!("interrupted");
                }
                Ok(())
            })
        };
        ensure("a==1", true).unwrap();
        ensure("a==1", true).unwrap();
        assert_eq!(installs.get(), 1);
        ensure("a==2", false).unwrap_err();
        ensure("a==1", true).unwrap();
        assert_eq!(installs.get(), 3);
    }
}
