//! The native stacks of one process, as the tree by which eBPF recognizes them.
//!
//! A stack is a sequence of values: its instruction pointer, then its checks. Stacks read the same
//! slots up to their first difference, so the tree is a radix tree with a node at each difference.

use std::sync::Arc;

use foldhash::HashMap;
use gpufl_abi::address_mask;
use gpufl_abi::call::Registers;
use gpufl_abi::maps::{
    CheckGroup, Edge, EdgeKey, GROUP_BYTES, GROUP_CHECKS, MAX_CHECK_GROUPS, MAX_TREE_DEPTH,
    SLOT_FRAME_POINTER,
};
use gpufl_stacks::{Check, Stack};

use super::keys::Keys;
use crate::probes::Tables;
use crate::step::NativeStack;

/// Where the tree is copied to.
pub trait TreeStore {
    fn set_edge(&mut self, key: EdgeKey, edge: Edge) -> bool;
    fn add_chain(&mut self, chain: &[CheckGroup]) -> Option<Vec<u32>>;
}

impl TreeStore for Tables {
    fn set_edge(&mut self, key: EdgeKey, edge: Edge) -> bool {
        self.set_edge(key, edge)
    }

    fn add_chain(&mut self, chain: &[CheckGroup]) -> Option<Vec<u32>> {
        self.add_chain(chain)
    }
}

struct Leaf {
    /// The instruction pointer stands first, as a check.
    checks: Vec<Check>,
    groups: Vec<u32>,
    stack: Arc<NativeStack>,
}

struct Node {
    /// Which check it looks at.
    position: usize,
    /// Any leaf below it.
    example: usize,
}

#[derive(Clone, Copy)]
enum Child {
    Node(usize),
    Leaf(usize),
}

pub struct KnownStacks {
    pub generation: u32,
    /// Addresses meant something else before this time.
    pub valid_since: u64,
    pub keys: Keys,
    leaves: Vec<Leaf>,
    nodes: Vec<Node>,
    edges: HashMap<(usize, u64), Child>,
    bytes: usize,
}

impl KnownStacks {
    pub fn new(generation: u32) -> Self {
        let root = Node {
            position: 0,
            example: 0,
        };
        Self {
            generation,
            valid_since: 0,
            keys: Keys::default(),
            leaves: Vec::new(),
            nodes: vec![root],
            edges: HashMap::default(),
            bytes: 0,
        }
    }

    pub fn is_valid_at(&self, time: u64) -> bool {
        time >= self.valid_since
    }

    pub fn bytes(&self) -> usize {
        self.bytes + self.keys.bytes()
    }

    /// The stack that eBPF calls `id`.
    pub fn get(&self, id: u32) -> Option<Arc<NativeStack>> {
        Some(
            self.leaves
                .get((id as usize).checked_sub(1)?)?
                .stack
                .clone(),
        )
    }

    /// What tells that stack from any other. The instruction pointer stands first.
    pub fn checks(&self, id: u32) -> Option<&[Check]> {
        Some(&self.leaves.get((id as usize).checked_sub(1)?)?.checks)
    }

    /// What eBPF calls a stack whose slots `read` gives, if it is known. Copies come until it has been taught, and
    /// this is far quicker than unwinding each.
    pub fn find(&self, registers: Registers, read: impl Fn(u32) -> Option<u64>) -> Option<u32> {
        let value = |check: &Check| {
            let raw = match check.slot {
                SLOT_FRAME_POINTER => registers.fp,
                slot => read(slot)?,
            };
            Some((raw & address_mask()).wrapping_sub(registers.sp * u64::from(check.relative)))
        };
        let mut key = (0, registers.ip);
        loop {
            match *self.edges.get(&key)? {
                Child::Node(node) => {
                    let Node { position, example } = self.nodes[node];
                    key = (node, value(&self.leaves[example].checks[position])?);
                }
                Child::Leaf(leaf) => {
                    let mut checks = self.leaves[leaf].checks[1..].iter();
                    let is_same = checks.all(|check| value(check) == Some(check.expected));
                    return is_same.then_some(leaf as u32 + 1);
                }
            }
        }
    }

    /// Returns the same stack if it is known. Otherwise it adds this one, under `id`. The number is what
    /// eBPF calls it, or zero.
    pub fn learn(
        &mut self,
        id: u64,
        ip: u64,
        stack: Stack,
        store: Option<&mut impl TreeStore>,
    ) -> (u32, Arc<NativeStack>) {
        let first = Check {
            slot: 0,
            expected: ip,
            relative: false,
        };
        let checks: Vec<_> = std::iter::once(first)
            .chain(stack.checks.iter().copied())
            .collect();
        let (mut position, index) = (0, self.nearest(&checks));
        if let Some(nearest) = self.leaves.get(index) {
            position = nearest
                .checks
                .iter()
                .zip(&checks)
                .take_while(|(theirs, ours)| theirs == ours)
                .count();
            match (nearest.checks.get(position), checks.get(position)) {
                (None, None) => return (index as u32 + 1, nearest.stack.clone()),
                (Some(theirs), Some(ours))
                    if (theirs.slot, theirs.relative) == (ours.slot, ours.relative) => {}
                // One stack is a truncated form of the other, and the tree cannot hold both.
                _ => return (0, NativeStack::uncached(stack.frames, stack.end)),
            }
        }
        self.bytes += size_of_val(&checks[..]) + size_of_val(&stack.frames[..]) + 256;
        let mut frames = stack.frames;
        frames.shrink_to_fit();
        let stack = Arc::new(NativeStack {
            id,
            frames,
            end: stack.end,
        });
        self.leaves.push(Leaf {
            checks,
            groups: Vec::new(),
            stack: stack.clone(),
        });
        let (changed, depth) = self.insert_last(position);
        if let Some(store) = store {
            self.teach_last(&changed, depth, store);
        }
        (self.leaves.len() as u32, stack)
    }

    /// A leaf that shares the longest start with `checks`.
    fn nearest(&self, checks: &[Check]) -> usize {
        let mut node = 0;
        loop {
            match checks
                .get(self.nodes[node].position)
                .and_then(|check| self.edges.get(&(node, check.expected)))
            {
                Some(&Child::Node(next)) => node = next,
                Some(&Child::Leaf(leaf)) => return leaf,
                None => return self.nodes[node].example,
            }
        }
    }

    /// Links the last leaf, which differs from all others at `position` or before. Returns the
    /// edges that changed, each after those that it leads to, and the leaf's depth.
    fn insert_last(&mut self, position: usize) -> (Vec<(usize, u64)>, usize) {
        let leaf = self.leaves.len() - 1;
        let value = |leaf: usize, position: usize| self.leaves[leaf].checks[position].expected;
        let (mut node, mut depth) = (0, 1);
        loop {
            let key = (node, value(leaf, self.nodes[node].position));
            let (old, example) = match self.edges.get(&key) {
                Some(&Child::Node(next)) if self.nodes[next].position <= position => {
                    (node, depth) = (next, depth + 1);
                    continue;
                }
                Some(&Child::Node(next)) => (Child::Node(next), self.nodes[next].example),
                Some(&Child::Leaf(other)) => (Child::Leaf(other), other),
                None => {
                    self.edges.insert(key, Child::Leaf(leaf));
                    return (vec![key], depth);
                }
            };
            let fork = self.nodes.len();
            self.nodes.push(Node { position, example });
            let (theirs, ours) = (
                (fork, value(example, position)),
                (fork, value(leaf, position)),
            );
            self.edges.extend([
                (theirs, old),
                (ours, Child::Leaf(leaf)),
                (key, Child::Node(fork)),
            ]);
            return (vec![theirs, ours, key], depth + 1);
        }
    }

    /// A stack that cannot be taught is copied at each launch, which is slower but right.
    fn teach_last(&mut self, changed: &[(usize, u64)], depth: usize, store: &mut impl TreeStore) {
        if let Some(leaf) = self.leaves.last_mut().filter(|_| depth <= MAX_TREE_DEPTH) {
            let chain = groups(&leaf.checks[1..]);
            leaf.groups = (chain.len() <= MAX_CHECK_GROUPS)
                .then(|| store.add_chain(&chain))
                .flatten()
                .unwrap_or_default();
        }
        for &key in changed {
            let edge = match self.edges[&key] {
                Child::Leaf(leaf) => {
                    let Some(&group) = self.leaves[leaf].groups.first() else {
                        continue;
                    };
                    Edge {
                        target: leaf as u32 + 1,
                        group,
                        ..Edge::default()
                    }
                }
                Child::Node(node) => {
                    let check =
                        self.leaves[self.nodes[node].example].checks[self.nodes[node].position];
                    Edge {
                        target: node as u32,
                        group: 0,
                        slot: check.slot,
                        relative: check.relative.into(),
                    }
                }
            };
            if !store.set_edge(self.edge_key(key), edge) {
                return;
            }
        }
    }

    fn edge_key(&self, (node, value): (usize, u64)) -> EdgeKey {
        EdgeKey {
            generation: self.generation,
            node: node as u32,
            value,
        }
    }

    /// Removes the tree from eBPF. Its stacks can still be looked up.
    pub fn withdraw(&mut self, tables: &mut Tables) {
        for &key in self.edges.keys() {
            tables.remove_edge(self.edge_key(key));
        }
        for leaf in &mut self.leaves {
            tables.free_chain(std::mem::take(&mut leaf.groups));
        }
    }
}

/// Packs checks into as few reads as it can. There is always at least one group.
fn groups(checks: &[Check]) -> Vec<CheckGroup> {
    let mut checks = checks.to_vec();
    checks.sort_by_key(|check| check.slot);
    checks.dedup();
    let mut groups: Vec<CheckGroup> = Vec::new();
    for check in checks {
        let fits = |group: &CheckGroup| {
            let at = (check.slot - group.offset) as usize;
            check.slot != SLOT_FRAME_POINTER
                && usize::from(group.count) < GROUP_CHECKS
                && at.is_multiple_of(8)
                && at < GROUP_BYTES
        };
        if !groups.last().is_some_and(fits) {
            groups.push(CheckGroup {
                offset: check.slot,
                ..CheckGroup::default()
            });
        }
        if let Some(group) = groups.last_mut() {
            let index = usize::from(group.count);
            group.at[index] = (check.slot - group.offset) as u16;
            group.expected[index] = check.expected;
            group.relative |= u8::from(check.relative) << index;
            group.len = group.at[index] + 8;
            group.count += 1;
        }
    }
    if groups.is_empty() {
        groups.push(CheckGroup::default());
    }
    groups
}

#[cfg(test)]
mod tests {
    use gpufl_stacks::End;
    use proptest::prelude::*;

    use super::*;

    /// The maps, and the walk that eBPF does over them.
    #[derive(Default)]
    struct Kernel {
        edges: HashMap<(u32, u64), Edge>,
        chains: Vec<Vec<CheckGroup>>,
    }

    impl TreeStore for Kernel {
        fn set_edge(&mut self, key: EdgeKey, edge: Edge) -> bool {
            self.edges.insert((key.node, key.value), edge);
            true
        }

        fn add_chain(&mut self, chain: &[CheckGroup]) -> Option<Vec<u32>> {
            self.chains.push(chain.to_vec());
            Some(vec![self.chains.len() as u32])
        }
    }

    impl Kernel {
        fn find(&self, ip: u64, memory: &[Check]) -> Option<u32> {
            let read = |slot| {
                memory
                    .iter()
                    .find(|check| check.slot == slot)
                    .map(|check| check.expected)
            };
            let mut edge = self.edges.get(&(0, ip))?;
            while edge.group == 0 {
                edge = self.edges.get(&(edge.target, read(edge.slot)?))?;
            }
            let holds = |group: &CheckGroup| {
                (0..group.count.into())
                    .all(|i| read(group.offset + u32::from(group.at[i])) == Some(group.expected[i]))
            };
            self.chains[edge.group as usize - 1]
                .iter()
                .all(holds)
                .then_some(edge.target)
        }
    }

    /// Each return address decides the size of its frame, and address 0 is the root.
    fn stack(calls: &[u64]) -> Stack {
        let checks = calls.iter().chain(&[0]).scan(0, |slot, &expected| {
            let check = Check {
                slot: *slot,
                expected,
                relative: false,
            };
            *slot += 8 + expected as u32 * 296;
            Some(check)
        });
        Stack {
            frames: Vec::new(),
            end: End::Root,
            checks: checks.collect(),
            missing: None,
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn a_stack_is_recognized_once_taught_and_never_taken_for_another(
            stacks in prop::collection::vec((0..2u64, prop::collection::vec(1..4u64, 0..12)), 1..60)
        ) {
            let (mut known, mut kernel) = (KnownStacks::new(1), Kernel::default());
            let mut ids = HashMap::default();
            for (next, entry @ (ip, calls)) in (1..).zip(&stacks) {
                let found = kernel.find(*ip, &stack(calls).checks).map(|id| known.get(id).unwrap().id);
                prop_assert_eq!(found, ids.get(entry).copied());
                let checks = stack(calls).checks;
                let read = |slot| Some(checks.iter().find(|it| it.slot == slot)?.expected);
                let registers = Registers { ip: *ip, sp: 0, fp: 0 };
                prop_assert_eq!(known.find(registers, read), kernel.find(*ip, &checks));
                let learnt = known.learn(next, *ip, stack(calls), Some(&mut kernel)).1.id;
                prop_assert_eq!(learnt, *ids.entry(entry).or_insert(next));
            }
        }
    }
}
