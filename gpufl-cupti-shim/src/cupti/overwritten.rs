//! Finds the graph nodes whose end is that of a later replay.
//!
//! When tracing by node goes off, a graph goes on writing its end times to the place of its last traced
//! replay. If that has not been read yet, its nodes keep their starts and all end far too late. A
//! graph that is then traced whole does so only to its first node.

use std::collections::VecDeque;
use std::sync::Mutex;

use gpufl_abi::batch::Execution;

use crate::{Map, guard, new_map};

const MOST_WHOLES: usize = 4096;

/// The latest whole replays. A node's record may come in a later buffer than those that overwrote it.
static WHOLES: Mutex<VecDeque<Whole>> = Mutex::new(VecDeque::new());

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Whole {
    graph: u32,
    start_ns: u64,
    end_ns: u64,
}

/// Looks at one buffer.
pub struct Overwritten {
    /// By correlation id.
    replays: Map<u32, Replay>,
    /// Those of this buffer and of earlier ones, in order.
    wholes: Vec<Whole>,
}

#[derive(Default)]
struct Replay {
    switched_ns: Option<u64>,
    first_start_ns: Option<u64>,
    last_start_ns: u64,
    /// The latest two ends, the latest first.
    last_ends_ns: [u64; 2],
}

impl Overwritten {
    /// `switched_ns` says, for a replay's correlation id, when tracing by node next went off.
    pub fn new(
        switched_ns: impl Fn(u32) -> Option<u64>,
        executions: impl Iterator<Item = Execution>,
    ) -> Self {
        let mut replays = new_map::<u32, Replay>();
        let mut wholes = Vec::new();
        for node in executions.filter(|execution| execution.graph != 0) {
            if node.graph_node == 0 {
                wholes.push(Whole {
                    graph: node.graph,
                    start_ns: node.start_ns,
                    end_ns: node.end_ns,
                });
                continue;
            }
            let replay = replays.entry(node.correlation).or_insert_with(|| Replay {
                switched_ns: switched_ns(node.correlation),
                ..Replay::default()
            });
            let first = replay.first_start_ns.get_or_insert(node.start_ns);
            *first = node.start_ns.min(*first);
            replay.last_start_ns = replay.last_start_ns.max(node.start_ns);
            let [latest, second] = replay.last_ends_ns;
            replay.last_ends_ns = [latest.max(node.end_ns), second.max(latest.min(node.end_ns))];
        }
        let mut kept = guard::lock(&WHOLES);
        kept.extend(wholes.drain(..).filter(|whole| whole.end_ns != 0));
        if !replays.is_empty() {
            wholes.extend(kept.iter());
        }
        let excess = kept.len().saturating_sub(MOST_WHOLES);
        kept.drain(..excess);
        drop(kept);
        wholes.sort_unstable();
        Self { replays, wholes }
    }

    pub fn includes(&self, node: &Execution) -> bool {
        let Some(replay) = (self.replays.get(&node.correlation)).filter(|_| node.graph_node != 0)
        else {
            return false;
        };
        // A graph never overlaps itself.
        let next = self.next_whole(node);
        if next.is_some_and(|next| next.end_ns < node.end_ns) {
            return true;
        }
        // In a sound chain, only the last node ends after every node has started. The ends of parallel
        // branches look the same as overwritten ones, so they are given up only after a switch.
        let switched_ns = replay.switched_ns.unwrap_or(u64::MAX);
        let is_late = |end_ns| end_ns > replay.last_start_ns.max(switched_ns);
        let is_first =
            Some(node.start_ns) == replay.first_start_ns && node.start_ns < replay.last_start_ns;
        let meets_next = next.is_some_and(|next| next.start_ns < node.end_ns);
        is_late(node.end_ns) && (is_first || is_late(replay.last_ends_ns[1]) || meets_next)
    }

    /// The first whole replay of a node's graph that started after it.
    fn next_whole(&self, node: &Execution) -> Option<&Whole> {
        let is_earlier = |it: &Whole| (it.graph, it.start_ns) <= (node.graph, node.start_ns);
        let next = self.wholes.get(self.wholes.partition_point(is_earlier));
        next.filter(|next| next.graph == node.graph)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn overwritten(switched_ns: u64, ends: [u64; 4]) -> [bool; 4] {
        let nodes = [0, 1, 2, 3].map(|index| Execution {
            start_ns: 100 + 10 * index as u64,
            end_ns: ends[index],
            graph_node: 1 + index as u64,
            correlation: 7,
            device: 0,
            stream: 0,
            graph: 1,
        });
        let found = Overwritten::new(|_| Some(switched_ns), nodes.into_iter());
        nodes.map(|node| found.includes(&node))
    }

    #[test]
    fn only_ends_from_after_the_switch_that_break_the_chain_are_given_up() {
        assert_eq!(overwritten(50, [110, 120, 130, 140]), [false; 4]);
        assert_eq!(overwritten(50, [910, 920, 930, 940]), [true; 4]);
        assert_eq!(
            overwritten(500, [110, 120, 930, 940]),
            [false, false, true, true]
        );
        assert_eq!(
            overwritten(500, [910, 120, 130, 140]),
            [true, false, false, false]
        );
        // Branches that ended before the switch are sound.
        assert_eq!(overwritten(500, [200, 210, 220, 230]), [false; 4]);
    }

    /// Whole replays are remembered, so each test has graphs of its own.
    fn run(graph: u32, start_ns: u64, end_ns: u64, graph_node: u64) -> Execution {
        Execution {
            start_ns,
            end_ns,
            graph_node,
            correlation: start_ns as u32,
            device: 0,
            stream: 0,
            graph,
        }
    }

    #[test]
    fn a_lone_node_cannot_end_after_the_next_replay_starts() {
        for (end_ns, is_overwritten) in [(200, false), (210, true)] {
            let all = [(10, 20, 0), (100, end_ns, 1), (200, 210, 0)];
            let all = all.map(|(start_ns, end_ns, node)| run(2, start_ns, end_ns, node));
            let found = Overwritten::new(|_| Some(50), all.into_iter());
            assert_eq!(
                all.map(|it| found.includes(&it)),
                [false, is_overwritten, false]
            );
        }
    }

    #[test]
    fn no_node_outlasts_a_later_replay_whatever_its_buffer_or_switch() {
        Overwritten::new(|_| None, [run(4, 200, 210, 0)].into_iter());
        for (graph, end_ns, is_overwritten) in [(4, 205, false), (4, 900, true), (3, 900, false)] {
            let node = run(graph, 100, end_ns, 1);
            let found = Overwritten::new(|_| None, [node].into_iter());
            assert_eq!(found.includes(&node), is_overwritten);
        }
    }
}
