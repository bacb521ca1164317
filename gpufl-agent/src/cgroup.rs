//! Control groups, which people name either by their folder or as `/proc/PID/cgroup` does.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use nix::sched::{CloneFlags, setns};

pub struct Cgroup {
    pub folder: PathBuf,
    /// As `/proc/PID/cgroup` gives it.
    pub name: PathBuf,
}

/// Whose view of control groups to take: the pid of a process that sees all of the host's.
///
/// A container may have the host's PID namespace, but a cgroup namespace in which only its own group
/// shows. This thread, and those that it starts later, then join the namespace of the host's first process.
pub fn enter_host_namespace() -> anyhow::Result<u32> {
    const HOSTS: &str = "/proc/1/ns/cgroup";
    let ours = std::fs::read_link("/proc/self/ns/cgroup").ok();
    if std::fs::read_link(HOSTS)
        .ok()
        .is_none_or(|hosts| Some(hosts) == ours)
    {
        return Ok(std::process::id());
    }
    setns(std::fs::File::open(HOSTS)?, CloneFlags::CLONE_NEWCGROUP).context(
        "--cgroup cannot see the host's control groups; give this container CAP_SYS_ADMIN or the host's cgroup namespace",
    )?;
    Ok(1)
}

/// Finds a group among the mounts of the process `viewer`.
pub fn resolve(given: &Path, viewer: u32) -> anyhow::Result<Cgroup> {
    let mounts = crate::procfs::text(viewer, "mountinfo").unwrap_or_default();
    let viewers_root = PathBuf::from(format!("/proc/{viewer}/root"));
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
        folder: viewers_root
            .join(mount.strip_prefix("/").unwrap_or(mount))
            .join(below),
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
