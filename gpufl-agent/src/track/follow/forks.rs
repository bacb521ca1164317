//! Tells eBPF where a process's interpreter is before the process forks.
//!
//! A child can launch before we have heard of it. It has its parent's interpreter at the same
//! addresses, and its stack starts where its parent's does, so eBPF finds the layout by that address.

use gpufl_abi::python::Layout;
use gpufl_stacks::python;

use super::Follower;
use crate::track::process::Process;

impl Follower {
    pub(super) fn publish_for_forks(&mut self, process: &mut Process) {
        let is_needed = !process.published_for_forks && process.ended.is_none();
        let Some(tables) = self.tables.as_mut().filter(|_| is_needed) else {
            return;
        };
        let layout = match &process.followed {
            Some(followed) => followed.interpreter.as_ref().map(|it| it.layout),
            // With a selection, a child is probed only once it has an entry of its own.
            None if self.settings.selection.is_everything() => unfollowed_layout(process),
            None => None,
        };
        // There is no stack yet in the middle of an exec. The loader's mappings bring another review.
        if let Some(layout) = layout
            && let Some((_, stack_start)) = process.stat().and_then(|stat| stat.image)
        {
            tables.set_interpreter(stack_start, layout);
            process.published_for_forks = true;
        }
    }
}

/// The interpreter of a launcher that uses no GPU itself, but may fork workers that do. To keep
/// this cheap, files are opened only if one of them is named like Python.
fn unfollowed_layout(process: &Process) -> Option<Layout> {
    // A fork that we saw has its parent's entry.
    if process.forked && process.since != 0 {
        return None;
    }
    let mut modules = (process.space.mappings(u64::MAX)).filter_map(|it| it.module.as_ref());
    modules.find(|module| {
        module
            .name()
            .trim_start_matches("lib")
            .starts_with("python")
    })?;
    process.open_files(python::may_hold_interpreter).ok()?;
    Some(python::detect(&process.space, u64::MAX).ok()??.layout)
}
