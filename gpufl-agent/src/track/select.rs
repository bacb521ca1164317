//! Which processes to follow, and how closely.

use std::path::{Path, PathBuf};

use crate::labels::LabelRules;
use crate::procfs;

/// A process is selected if it meets any of these. With none, every process is.
#[derive(Clone, Debug, Default)]
pub struct Selection {
    /// These processes and their descendants.
    pub pids: Vec<u32>,
    /// The processes in or below these groups, as `/proc/PID/cgroup` names them.
    pub cgroups: Vec<PathBuf>,
    /// The processes whose name matches.
    pub names: Vec<regex::Regex>,
    pub first_look: std::sync::OnceLock<u64>,
}

impl Selection {
    pub fn is_everything(&self) -> bool {
        self.pids.is_empty() && self.cgroups.is_empty() && self.names.is_empty()
    }

    pub(super) fn has_ancestor_of(&self, pid: u32) -> bool {
        // A process that starts after the first look has only inherited a selected pid.
        let first_look = *self.first_look.get_or_init(crate::clock::now);
        !self.pids.is_empty()
            && procfs::lineage(pid)
                .any(|(ancestor, stat)| self.pids.contains(&ancestor) && stat.start() <= first_look)
    }

    /// Leaves descent aside, which is inherited at each fork and not looked up.
    pub(super) fn matches(&self, pid: u32, name: &str) -> bool {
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

#[derive(Clone, Debug)]
pub struct Policy {
    /// What the probes on libcuda may cost.
    pub budget: crate::budget::Budget,
    pub selection: Selection,
    /// Whether every process is a descendant of a command that we started. Those are made ready
    /// before they load CUDA, so that not even the first launch lacks anything.
    pub own_command: bool,
    /// Whether libcuda's symbols are probed where no shim traces.
    pub symbols: bool,
    pub allocations: bool,
    /// Whether to sample the CPU time of processes that use no GPU.
    pub all_processes: bool,
    pub labels: LabelRules,
    /// The store, if other agents may write to it too.
    pub shared_store: Option<PathBuf>,
}
