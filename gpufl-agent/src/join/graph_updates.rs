//! When each executable graph may have been given other work, with no word of which nodes changed.
//!
//! An update keeps the ids of the nodes, and may keep their kernels and grids too, so the records cannot
//! show it. A probe on libcuda does. Where there is none, any time outside a session counts as an update.

use std::collections::VecDeque;

use foldhash::HashMap;
use gpufl_abi::call::IN_CHILD;

/// The updates of a graph that are remembered. Only records that come late need more than the last.
const MAX_TIMES: usize = 256;
const GRAPH_BYTES: usize = 128;

#[derive(Default)]
struct Times {
    /// Oldest first.
    times: VecDeque<u64>,
    /// The latest that was dropped.
    forgotten: u64,
    /// Whether the last is the probe's, and the shim has not spoken of it.
    is_open: bool,
}

impl Times {
    fn add(&mut self, time: u64) {
        if self.times.len() == MAX_TIMES {
            self.forgotten = self.times.pop_front().unwrap_or(0);
        }
        (self.times).push_back(time.max(self.times.back().copied().unwrap_or(0)));
    }

    fn has_any(&self, after: u64, until: u64) -> bool {
        let next = self.times.partition_point(|&time| time <= after);
        after < self.forgotten || self.times.get(next).is_some_and(|&time| time <= until)
    }
}

#[derive(Default)]
pub struct GraphUpdates {
    /// By the graph's handle, which may have [`IN_CHILD`].
    of_each: HashMap<u64, Times>,
    of_all: Times,
    /// How many times `of_each` holds.
    count: usize,
    is_watched: bool,
    is_in_gap: bool,
}

impl GraphUpdates {
    /// The probe has seen an update begin.
    pub fn begin(&mut self, exec: u64, time: u64) {
        self.change(exec, |times| {
            times.add(time);
            times.is_open = true;
        });
    }

    /// The shim has seen one end. If it `is_complete`, the shim reports each node that has changed.
    pub fn end(&mut self, exec: u64, time: u64, is_complete: bool) {
        self.change(exec, |times| {
            match (std::mem::take(&mut times.is_open), is_complete) {
                (true, true) => _ = times.times.pop_back(),
                (false, false) => times.add(time),
                _ => {}
            }
        });
    }

    fn change(&mut self, exec: u64, change: impl FnOnce(&mut Times)) {
        let times = self.of_each.entry(exec).or_default();
        self.count -= times.times.len();
        change(times);
        self.count += times.times.len();
    }

    /// Takes note of whether the shim may be outside a session at `time`.
    pub fn note_gap(&mut self, is_in_gap: bool, time: u64) {
        self.is_in_gap = is_in_gap;
        if is_in_gap && !self.is_watched {
            self.of_all.add(time);
        }
    }

    /// The probe is on from `time`.
    pub fn watch(&mut self, time: u64) {
        self.note_gap(self.is_in_gap, time);
        self.is_watched = true;
    }

    /// Whether a node of `exec` may have been updated in this time. Zero is no executable graph.
    pub fn has_any(&self, exec: u64, after: u64, until: u64) -> bool {
        let has_any = |times: &Times| times.has_any(after, until);
        let own = [exec, exec & !IN_CHILD].map(|it| self.of_each.get(&it));
        exec != 0 && (has_any(&self.of_all) || own.into_iter().flatten().any(has_any))
    }

    pub fn bytes(&self) -> usize {
        self.of_each.len() * GRAPH_BYTES + self.count * size_of::<u64>()
    }

    /// Forgets which graphs were updated, and so takes them all to have been.
    pub fn evict(&mut self) {
        let last = |times: Times| times.times.back().copied().unwrap_or(times.forgotten);
        let latest = std::mem::take(&mut self.of_each)
            .into_values()
            .map(last)
            .max();
        self.of_all.forgotten = self.of_all.forgotten.max(latest.unwrap_or(0));
        self.count = 0;
    }
}
