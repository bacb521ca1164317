//! Which processes to follow.

use std::path::{Path, PathBuf};

use crate::capture::Watch;
use crate::{cgroup, procfs};

/// Which processes to profile: those that meet any of its conditions, or all if it has none.
#[derive(Clone, Debug, Default)]
pub struct Selection {
    /// These processes and their descendants.
    pids: Vec<u32>,
    /// The processes in or below these groups, as `/proc/PID/cgroup` names them.
    cgroups: Vec<PathBuf>,
    /// The folders of those groups.
    cgroup_folders: Vec<PathBuf>,
    /// The processes whose name matches.
    names: Vec<regex::Regex>,
    /// When the processes were first scanned.
    first_scan: std::sync::OnceLock<u64>,
}

impl Selection {
    /// Selects `pids` with their descendants, the processes in or below `cgroups`, and those with
    /// matching `names`. It is an error if one of the pids or control groups does not exist.
    ///
    /// With `cgroups`, call it before any thread is started: it may move this one to the host's cgroup namespace.
    pub fn new(pids: &[u32], cgroups: &[PathBuf], names: &[regex::Regex]) -> anyhow::Result<Self> {
        for &pid in pids {
            procfs::running_process(pid)?;
        }
        let viewer = match cgroups {
            [] => std::process::id(),
            _ => cgroup::enter_host_namespace()?,
        };
        let resolve =
            |given: &PathBuf| cgroup::resolve(given, viewer).map(|it| (it.name, it.folder));
        let (cgroups, cgroup_folders) = cgroups.iter().map(resolve).collect::<Result<_, _>>()?;
        Ok(Self {
            pids: pids.into(),
            cgroups,
            cgroup_folders,
            names: names.into(),
            first_scan: Default::default(),
        })
    }

    /// The narrowest scope of perf events that sees every selected process.
    pub(crate) fn watch(&self) -> Watch {
        match (&self.pids[..], &self.cgroup_folders[..], &self.names[..]) {
            ([_, ..], [], []) => Watch::Processes(self.pids.clone()),
            ([], [folder], []) => Watch::Cgroup(cgroup::to_watch(folder).into()),
            _ => Watch::Host,
        }
    }

    pub(crate) fn has_cgroups(&self) -> bool {
        !self.cgroups.is_empty()
    }

    pub(crate) fn is_everything(&self) -> bool {
        self.pids.is_empty() && self.cgroups.is_empty() && self.names.is_empty()
    }

    pub(crate) fn has_ancestor_of(&self, pid: u32) -> bool {
        // A process that started after the first scan has merely reused a selected pid.
        let first_scan = *self.first_scan.get_or_init(crate::clock::now);
        !self.pids.is_empty()
            && procfs::lineage(pid)
                .any(|(ancestor, stat)| self.pids.contains(&ancestor) && stat.start() <= first_scan)
    }

    /// Checks the name and the control group. For the pids, see [`Self::has_ancestor_of`].
    pub(crate) fn matches(&self, pid: u32, name: &str) -> bool {
        self.is_everything()
            || self.names.iter().any(|pattern| pattern.is_match(name))
            || self.has_cgroup_of(pid)
    }

    fn has_cgroup_of(&self, pid: u32) -> bool {
        let groups = if self.cgroups.is_empty() {
            None
        } else {
            procfs::text(pid, "cgroup")
        };
        let unified = groups
            .as_deref()
            .and_then(|groups| groups.lines().find_map(|line| line.strip_prefix("0::")));
        unified.is_some_and(|group| {
            self.cgroups
                .iter()
                .any(|wanted| Path::new(group).starts_with(wanted))
        })
    }
}
