//! The maps that the agent reads and writes.

use std::collections::VecDeque;

use anyhow::Context;
use aya::Ebpf;
use aya::maps::{Array, HashMap, MapData};
use bytemuck::Pod;
use gpufl_abi::maps::{CheckGroup, Edge, EdgeKey, Process, SentKey, Thread, ThreadKey};
use gpufl_abi::python::Layout;
use gpufl_abi::ring::{Loss, LossKey};

/// Lets aya copy one of our records.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Plain<T>(pub T);

// SAFETY: `bytemuck::Pod` promises more than aya asks.
unsafe impl<T: bytemuck::Pod> aya::Pod for Plain<T> {}

pub fn take_map<M: TryFrom<aya::maps::Map, Error = aya::maps::MapError>>(
    ebpf: &mut Ebpf,
    name: &str,
) -> anyhow::Result<M> {
    let map = ebpf
        .take_map(name)
        .with_context(|| format!("the eBPF object has no map {name}"))?;
    map.try_into()
        .with_context(|| format!("cannot open the eBPF map {name}"))
}

type Table<K, V> = HashMap<MapData, Plain<K>, Plain<V>>;

/// What the agent tells the programs, and what they remember.
pub struct Tables {
    processes: Table<u32, Process>,
    interpreters: Table<u64, Layout>,
    edges: Table<EdgeKey, Edge>,
    groups: Array<MapData, Plain<CheckGroup>>,
    /// Oldest first, so that a program that still follows a freed chain finds it unchanged.
    free_groups: VecDeque<u32>,
    threads: Table<ThreadKey, Thread>,
    sent: Table<SentKey, u8>,
    usage: Table<LossKey, [u64; 2]>,
    /// See [`Tables::entries`].
    counted: (usize, usize),
}

impl Tables {
    pub(super) fn take(ebpf: &mut Ebpf, groups: u32) -> anyhow::Result<Self> {
        Ok(Self {
            processes: take_map(ebpf, "PROCESSES")?,
            interpreters: take_map(ebpf, "INTERPRETERS")?,
            edges: take_map(ebpf, "EDGES")?,
            groups: take_map(ebpf, "CHECK_GROUPS")?,
            free_groups: (1..groups).collect(),
            threads: take_map(ebpf, "THREADS")?,
            sent: take_map(ebpf, "SENT")?,
            usage: take_map(ebpf, "USAGE")?,
            counted: (0, 0),
        })
    }

    pub fn set_process(&mut self, pid: u32, process: Process) {
        if let Err(error) = self.processes.insert(Plain(pid), Plain(process), 0) {
            tracing::warn!(
                pid,
                "too many processes; this one gets no Python frames or CPU samples: {error}"
            );
        }
    }

    /// The entry outlives its process, because forked children may still use it. The map evicts the
    /// least recently used entries.
    pub fn set_interpreter(&mut self, stack_start: u64, layout: Layout) {
        let _ = (self.interpreters).insert(Plain(stack_start), Plain(layout), 0);
    }

    pub fn remove_process(&mut self, pid: u32) {
        let _ = self.processes.remove(&Plain(pid));
    }

    /// Returns whether there was room.
    pub fn set_edge(&mut self, key: EdgeKey, edge: Edge) -> bool {
        self.edges.insert(Plain(key), Plain(edge), 0).is_ok()
    }

    pub fn remove_edge(&mut self, key: EdgeKey) {
        let _ = self.edges.remove(&Plain(key));
    }

    /// Links and stores the groups, and returns their indices.
    pub fn add_chain(&mut self, chain: &[CheckGroup]) -> Option<Vec<u32>> {
        let indices: Vec<_> = (chain.len() <= self.free_groups.len())
            .then(|| self.free_groups.drain(..chain.len()).collect())?;
        let stored = chain.iter().enumerate().all(|(position, group)| {
            let next = indices.get(position + 1).copied().unwrap_or(0);
            self.groups
                .set(indices[position], Plain(CheckGroup { next, ..*group }), 0)
                .is_ok()
        });
        if !stored {
            self.free_chain(indices);
            return None;
        }
        Some(indices)
    }

    pub fn free_chain(&mut self, indices: Vec<u32>) {
        self.free_groups.extend(indices);
    }

    /// Removes what the programs remember of processes and generations that are gone.
    pub fn sweep(
        &mut self,
        pid_lives: impl Fn(u32) -> bool,
        generation_lives: impl Fn(u32) -> bool,
    ) {
        retain(&mut self.threads, |key| pid_lives(key.pid));
        retain(&mut self.usage, |key| pid_lives(key.pid));
        retain(&mut self.sent, |key| generation_lives(key.generation));
    }

    /// How many entries the maps hold. Each key takes a system call, so the large maps are counted
    /// only now and then, and whenever `recount` says so.
    pub fn entries(&mut self, recount: bool) -> usize {
        const CALLS_PER_COUNT: usize = 30;
        let (calls, large) = &mut self.counted;
        *calls += 1;
        if recount || *calls >= CALLS_PER_COUNT {
            (*calls, *large) = (0, self.edges.keys().count() + self.sent.keys().count());
        }
        *large
            + self.processes.keys().count()
            + self.threads.keys().count()
            + self.usage.keys().count()
    }
}

fn retain<K: Pod, V: Pod>(table: &mut Table<K, V>, keep: impl Fn(&K) -> bool) {
    // The kernel restarts the iteration if the current key is evicted, so it needs a bound.
    let keys = table.keys().map_while(Result::ok).take(1 << 17);
    for key in keys.filter(|key| !keep(&key.0)).collect::<Vec<_>>() {
        let _ = table.remove(&key);
    }
}

/// What the programs have dropped.
pub struct LossCounters {
    counts: Table<LossKey, u64>,
    reported: foldhash::HashMap<(u32, u32), u64>,
}

impl LossCounters {
    pub(super) fn take(ebpf: &mut Ebpf) -> anyhow::Result<Self> {
        let mut counts: Table<LossKey, u64> = take_map(ebpf, "LOSSES")?;
        for &reason in Loss::ALL {
            counts.insert(
                Plain(LossKey {
                    pid: 0,
                    reason: reason as u32,
                }),
                Plain(0),
                0,
            )?;
        }
        Ok(Self {
            counts,
            reported: Default::default(),
        })
    }

    /// The losses since the last call: pid, reason and count. It forgets processes that are gone.
    pub fn collect(&mut self, lives: impl Fn(u32) -> bool) -> Vec<(u32, Loss, u64)> {
        let mut losses = Vec::new();
        for (Plain(key), Plain(count)) in self.counts.iter().flatten().collect::<Vec<_>>() {
            let before = self
                .reported
                .insert((key.pid, key.reason), count)
                .unwrap_or(0);
            losses.extend(
                Loss::from_raw(key.reason)
                    .filter(|_| count > before)
                    .map(|reason| (key.pid, reason, count - before)),
            );
            if key.pid != 0 && !lives(key.pid) && self.counts.remove(&Plain(key)).is_ok() {
                self.reported.remove(&(key.pid, key.reason));
            }
        }
        losses
    }
}
