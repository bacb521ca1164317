//! Control groups, which people name either by their folder or as `/proc/PID/cgroup` does.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};

pub struct Cgroup {
    pub folder: PathBuf,
    /// As `/proc/PID/cgroup` gives it.
    pub name: PathBuf,
}

pub fn resolve(given: &Path) -> anyhow::Result<Cgroup> {
    let mounts = crate::procfs::text(std::process::id(), "mountinfo").unwrap_or_default();
    let unified = mounts
        .lines()
        .filter(|line| line.contains(" - cgroup2 "))
        .filter_map(|line| {
            let mut fields = line.split(' ').skip(3);
            Some((Path::new(fields.next()?), Path::new(fields.next()?)))
        });
    let unified: Vec<_> = unified.collect();
    ensure!(
        !unified.is_empty(),
        "--cgroup needs version 2 of control groups, which is not mounted; select by --pid or --name"
    );
    let absolute = given
        .canonicalize()
        .unwrap_or_else(|_| Path::new("/").join(given));
    let by_folder = unified
        .iter()
        .filter_map(|(root, mount)| Some((root, mount, absolute.strip_prefix(mount).ok()?)));
    let by_name = unified
        .iter()
        .filter_map(|(root, mount)| Some((root, mount, absolute.strip_prefix(root).ok()?)));
    let mut candidates = by_folder.chain(by_name).map(|(root, mount, below)| Cgroup {
        folder: mount.join(below),
        name: root.join(below),
    });
    candidates
        .find(|cgroup| cgroup.folder.is_dir())
        .with_context(|| {
            format!(
                "there is no control group {}; give a folder under {}",
                given.display(),
                unified[0].1.display()
            )
        })
}

/// The group to watch for `folder`, which is its parent if it has one. systemd recreates a service's
/// group at each restart, and perf events would stay with the old one.
pub fn to_watch(folder: &Path) -> &Path {
    // Only the root lacks `cgroup.type`. Watching the root would mean watching the whole host.
    let parent = folder.parent();
    parent
        .filter(|parent| parent.join("cgroup.type").exists())
        .unwrap_or(folder)
}
