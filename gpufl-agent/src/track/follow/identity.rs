//! Finds out who a process is, and tells `join`.

use std::sync::Arc;

use foldhash::HashSet;
use gpufl_abi::ring::Blob;
use gpufl_store::ProcessId;

use super::Follower;
use crate::labels::Metadata;
use crate::step::{Identity, Item};
use crate::track::obstacle::Obstacle;
use crate::track::process::Process;
use crate::watchdog;

impl Follower {
    pub(super) fn read_metadata(&mut self, process: &mut Process) {
        let is_live = process.ended.is_none();
        let Some(followed) = process
            .followed
            .as_mut()
            .filter(|followed| !followed.metadata_read && is_live)
        else {
            return;
        };
        let (task, rules) = (process.task, self.settings.labels.clone());
        let space = process.space.fork(task);
        let Some(metadata) =
            watchdog::run(process.pid, move || Metadata::read(task, &space, &rules))
        else {
            process.obstacle = Some(Obstacle::Stuck);
            return;
        };
        if let Some(metadata) = metadata {
            followed.metadata_read = true;
            // A channel has the inner ids throughout.
            let has_outer_ids = metadata.namespaced && process.channel.is_none();
            followed.translated = has_outer_ids.then(HashSet::default);
            // It may have gone on to another program, which we have yet to hear of.
            let known = process.metadata.stack_start;
            if known.is_none() || known == metadata.stack_start {
                process.metadata = Arc::new(metadata);
            }
        }
    }

    /// Takes the arguments and variables that eBPF copied, unless `/proc` gave this program's in time.
    pub fn invocation(&mut self, process: &mut Process, blob: &Blob, bytes: &[u8]) {
        if process.announced || process.ended.is_some_and(|it| it < blob.header.time_ns) {
            return;
        }
        self.read_metadata(process);
        if process.metadata.stack_start != Some(blob.key)
            && let Some((arguments, variables)) = bytes.split_at_checked(blob.detail as usize)
        {
            Arc::make_mut(&mut process.metadata).read_missing_cgroups(process.task);
            let rules = &self.settings.labels;
            let mut metadata = process.metadata.for_program(arguments, variables, rules);
            metadata.stack_start = Some(blob.key);
            process.metadata = Arc::new(metadata);
        }
    }

    /// Tells `join` about a process, once. Returns whether the process is followed.
    pub fn announce(&mut self, process: &mut Process) -> bool {
        if !process.announced {
            self.read_metadata(process);
        }
        let Some(followed) = &process.followed else {
            return false;
        };
        if !std::mem::replace(&mut process.announced, true) {
            let birth = process
                .stat()
                .map_or(process.start, |stat| stat.start_ticks);
            let name = process.metadata.full_name(&process.name);
            // An exec keeps the pid and the start time, and Python's children keep the name too.
            let program = format!(
                "{}{name}/{}/{}",
                self.boot_id, process.forked, process.metadata.role
            );
            let identity = Identity {
                id: ProcessId::new(&program, process.pid, birth),
                pid: process.pid,
                start: process.start,
                labels: process.metadata.labels(&name, &self.settings.labels),
                name,
            };
            self.send(process, Item::Started(Box::new(identity)));
            if let Some(interpreter) = &followed.interpreter {
                self.send(process, Item::Python(interpreter.clone()));
            }
        }
        true
    }
}
