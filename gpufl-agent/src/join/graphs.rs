//! The stack that made each graph node. Records come late, and by then a node may have been updated
//! or destroyed and its id used again, so each node has a short history.
//!
//! Nodes outlive the shim's sessions of CUPTI. One that is destroyed between sessions is never
//! reported, so it stays until memory is short. The nodes that were used longest ago then go first.

use std::collections::VecDeque;

use foldhash::HashMap;
use gpufl_store::Stack;

use super::graph_updates::GraphUpdates;
use super::shapes::Captured;
use crate::clock::SECOND;

/// How long after a change a record from before it may still come.
const RETENTION: u64 = 120 * SECOND;
const MAX_VERSIONS: usize = 1024;
const MAX_REPLAYS: usize = 16_384;
const NODE_BYTES: usize = 120;
const VERSION_BYTES: usize = size_of::<Version>();

struct Version {
    since: u64,
    stack: Option<Stack>,
    /// The matrix operator that made it.
    operator: Option<Box<Captured>>,
    own_bytes: u32,
}

struct Node {
    versions: VecDeque<Version>,
    /// When it was last changed or launched.
    used: u64,
    /// The handle of its executable graph, or zero.
    exec: u64,
}

#[derive(Default)]
pub struct Graphs {
    pub updates: GraphUpdates,
    nodes: HashMap<u64, Node>,
    /// When each was destroyed, oldest first.
    destroyed: VecDeque<(u64, u64)>,
    version_bytes: usize,
    /// For recent replays: the graph, the start of its first record, and its launch's id.
    replays: VecDeque<(u32, u64, u64)>,
}

fn bytes_of<'a>(versions: impl IntoIterator<Item = &'a Version>) -> usize {
    versions
        .into_iter()
        .map(|version| VERSION_BYTES + version.own_bytes as usize)
        .sum()
}

impl Graphs {
    /// The node stands for `stack` from `time` on. See [`super::launches::Launch::own_bytes`].
    pub fn set(
        &mut self,
        node: u64,
        time: u64,
        stack: Option<Stack>,
        operator: Option<Captured>,
        own_bytes: u32,
    ) {
        self.touch(node, time);
        let id = |stack: &Option<Stack>| stack.as_ref().map(Stack::id);
        let is_same = match stack {
            Some(_) => id(&stack) == self.at(node, u64::MAX).map(Stack::id),
            None => !self.has_stack(node),
        };
        // One stack can call an operator with other shapes.
        if operator.is_none() && is_same {
            return;
        }
        let Node { versions, .. } = self.nodes.entry(node).or_insert_with(|| Node {
            versions: VecDeque::with_capacity(1),
            used: time,
            exec: 0,
        });
        versions.push_back(Version {
            since: time,
            stack,
            own_bytes: own_bytes + operator.as_ref().map_or(0, |_| Captured::BYTES),
            operator: operator.map(Box::new),
        });
        self.version_bytes += bytes_of(versions.back());
        while versions.len() > MAX_VERSIONS
            || versions
                .get(1)
                .is_some_and(|next| next.since + RETENTION < time)
        {
            self.version_bytes -= bytes_of(&versions.pop_front());
        }
    }

    /// The original is often destroyed right away, so its stack is copied now.
    pub fn clone_node(&mut self, node: u64, original: u64, exec: u64, time: u64) {
        self.touch(original, time);
        let stack = self.at(original, u64::MAX).cloned();
        self.set(node, time, stack, self.operator(original, u64::MAX), 0);
        if let Some(node) = self.nodes.get_mut(&node) {
            node.exec = exec;
        }
    }

    /// Whether its last version has a stack, even one that an update has outdated.
    fn has_stack(&self, node: u64) -> bool {
        let last = self.nodes.get(&node).and_then(|node| node.versions.back());
        last.is_some_and(|last| last.stack.is_some())
    }

    pub fn destroy(&mut self, node: u64, time: u64) {
        if self.has_stack(node) {
            self.set(node, time, None, None, 0);
        }
        if self.nodes.contains_key(&node) {
            self.destroyed.push_back((time, node));
        }
    }

    /// The stack of a node in a graph that was launched at `time`.
    pub fn note_run(&mut self, node: u64, time: u64) -> Option<&Stack> {
        self.touch(node, time);
        self.at(node, time)
    }

    fn touch(&mut self, node: u64, time: u64) {
        if let Some(node) = self.nodes.get_mut(&node) {
            node.used = node.used.max(time);
        }
    }

    /// The matrix operator of a node in a graph that was launched at `time`.
    pub fn operator(&self, node: u64, time: u64) -> Option<Captured> {
        self.version(node, time)?.operator.as_deref().cloned()
    }

    fn at(&self, node: u64, time: u64) -> Option<&Stack> {
        self.version(node, time)?.stack.as_ref()
    }

    fn version(&self, node: u64, time: u64) -> Option<&Version> {
        let Node { versions, exec, .. } = self.nodes.get(&node)?;
        let version = versions.iter().rfind(|version| version.since <= time)?;
        (!self.updates.has_any(*exec, version.since, time)).then_some(version)
    }

    pub fn note_replay(&mut self, graph: u32, start: u64, launch: u64) {
        // Records of replays on different streams come mixed.
        const SEARCH_DEPTH: usize = 8;
        match self
            .replays
            .iter_mut()
            .rev()
            .take(SEARCH_DEPTH)
            .find(|(.., known)| *known == launch)
        {
            Some((_, first, _)) => *first = start.min(*first),
            None => {
                self.replays
                    .drain(..self.replays.len().saturating_sub(MAX_REPLAYS));
                self.replays.push_back((graph, start, launch));
            }
        }
    }

    /// The id of the launch by which a graph was running at `time`. A graph never overlaps itself.
    pub fn replay_at(&self, graph: u32, time: u64) -> Option<u64> {
        // Replays are only roughly sorted by time, so the search covers this many on each side.
        const DISORDER: usize = 64;
        let end = (self.replays.partition_point(|&(_, start, _)| start <= time) + DISORDER)
            .min(self.replays.len());
        let near = self.replays.range(end.saturating_sub(2 * DISORDER)..end);
        near.filter(|&&(known, start, _)| known == graph && start <= time)
            .max_by_key(|(_, start, _)| *start)
            .map(|(.., launch)| *launch)
    }

    pub fn forget_destroyed(&mut self, now: u64) {
        let due = self
            .destroyed
            .partition_point(|(time, _)| time + RETENTION < now);
        self.forget_oldest(due);
    }

    fn forget_oldest(&mut self, count: usize) {
        for (time, node) in self.destroyed.drain(..count) {
            let last = self.nodes.get(&node).and_then(|node| node.versions.back());
            if last.is_some_and(|last| last.stack.is_none() && last.since <= time) {
                self.version_bytes -=
                    bytes_of(self.nodes.remove(&node).iter().flat_map(|it| &it.versions));
            }
        }
    }

    pub fn bytes(&self) -> usize {
        self.nodes.len() * NODE_BYTES
            + self.version_bytes
            + self.updates.bytes()
            + self.destroyed.len() * size_of::<(u64, u64)>()
    }

    /// Forgets half of the destroyed nodes early, or else the least recently used quarter of the
    /// live ones. If one of those runs again, its kernel's stack ends in `[capture not seen]`.
    pub fn evict(&mut self) {
        if self.updates.bytes() > self.bytes() / 2 {
            return self.updates.evict();
        }
        if !self.destroyed.is_empty() {
            return self.forget_oldest(self.destroyed.len().div_ceil(2));
        }
        let mut ages = Vec::from_iter(self.nodes.iter().map(|(&id, node)| (node.used, id)));
        ages.sort_unstable();
        for (_, node) in &ages[..ages.len().div_ceil(4)] {
            self.version_bytes -=
                bytes_of(self.nodes.remove(node).iter().flat_map(|it| &it.versions));
        }
    }
}
