//! Splits the time of graphs that were traced whole.
//!
//! A whole replay waits for the next one of the same graph and stack that is traced by node. Those
//! nodes then stand for it too, and its own row has a weight of zero: it says only when the GPU was
//! busy. One that waits in vain keeps its weight.

use foldhash::HashMap;
use gpufl_store::StackId;

use super::Shared;
use super::launches::Site;
use super::operation::{Operation, Work};
use super::process::Process;
use crate::clock::MILLISECOND;

/// Somewhat more than the shim leaves between two windows.
const PATIENCE: u64 = 1600 * MILLISECOND;
const MAX_WAITING: usize = 16_384;
/// The records of no more replays than this come mixed.
const MAX_WEIGHTS: usize = 2048;

struct Whole {
    operation: Operation,
    site: Site,
    span: Option<(u64, u64)>,
    came: u64,
}

#[derive(Default)]
pub struct Replays {
    /// By graph and stack, oldest first.
    waiting: HashMap<(u32, StackId), Vec<Whole>>,
    count: usize,
    /// How many each recent replay by node stands for, by graph and time of launch. All its nodes
    /// must agree on that. The second map is the older.
    weights: [HashMap<(u32, u64), u32>; 2],
}

impl Process {
    /// How many operations this one stands for, or `None` if it is kept until that is known.
    pub(super) fn weigh(
        &mut self,
        operation: &Operation,
        site: Option<&Site>,
        span: Option<(u64, u64)>,
        shared: &mut Shared,
    ) -> Option<u32> {
        let (replays, graph) = (&mut self.replays, operation.execution().graph);
        let Some(site) = site.filter(|site| graph != 0 && site.weight == 1) else {
            return Some(site.map_or(1, |site| site.weight.into()));
        };
        let key = (graph, site.stack.id());
        if matches!(operation.work, Work::Replay(_)) && replays.count < MAX_WAITING {
            replays.waiting.entry(key).or_default().push(Whole {
                operation: operation.clone(),
                site: site.clone(),
                span,
                came: shared.now,
            });
            replays.count += 1;
            return None;
        }
        if matches!(operation.work, Work::Replay(_)) {
            return Some(1);
        }
        let launch = (graph, site.time);
        if let Some(weight) = replays.weights.iter().find_map(|known| known.get(&launch)) {
            return Some(*weight);
        }
        // The last replay before whole ones may come after them, and loses its first node's times.
        let is_split = |whole: &mut Whole| whole.site.time < site.time && span.is_some();
        let waiting = replays.waiting.get_mut(&key).into_iter();
        let split: Vec<_> = (waiting.flat_map(|all| all.extract_if(.., is_split))).collect();
        let weight = 1 + split.len() as u32;
        if replays.weights[0].len() >= MAX_WEIGHTS {
            replays.weights.swap(0, 1);
            replays.weights[0].clear();
        }
        replays.weights[0].insert(launch, weight);
        self.store_whole(split, 0, shared);
        Some(weight)
    }

    /// Stores those that have waited long enough by `now`.
    pub(super) fn settle_replays(&mut self, now: u64, shared: &mut Shared) {
        let mut due = Vec::new();
        self.replays.waiting.retain(|_, waiting| {
            let count = waiting.partition_point(|whole| whole.came + PATIENCE <= now);
            due.extend(waiting.drain(..count));
            !waiting.is_empty()
        });
        self.store_whole(due, 1, shared);
    }

    fn store_whole(&mut self, replays: Vec<Whole>, weight: u32, shared: &mut Shared) {
        self.replays.count -= replays.len();
        for whole in replays {
            self.store_weighted(
                &whole.operation,
                Some(&whole.site),
                whole.span,
                weight,
                shared,
            );
        }
    }
}
