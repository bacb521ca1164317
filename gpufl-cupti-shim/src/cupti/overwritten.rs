//! Finds the graph nodes whose end is that of a later replay.
//!
//! When tracing by node goes off, a graph goes on writing its end times to the place of its last traced
//! replay. If that has not been read yet, its nodes keep their starts and all end far too late. A
//! graph that is then traced whole does so only to its first node.

use gpufl_abi::batch::Execution;

use crate::{Map, new_map};

/// Looks at one buffer.
pub struct Overwritten {
    /// By correlation id.
    replays: Map<u32, Replay>,
    /// When each graph's whole replays started.
    wholes: Map<u32, Vec<u64>>,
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
        let mut wholes = new_map::<u32, Vec<u64>>();
        for node in executions.filter(|execution| execution.graph != 0) {
            if node.graph_node == 0 {
                wholes.entry(node.graph).or_default().push(node.start_ns);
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
        wholes
            .values_mut()
            .for_each(|starts| starts.sort_unstable());
        Self { replays, wholes }
    }

    /// In a sound chain, only the last node ends after every node has started. The ends of parallel
    /// branches look the same as overwritten ones, and are given up with them.
    pub fn includes(&self, node: &Execution) -> bool {
        self.replays.get(&node.correlation).is_some_and(|replay| {
            let switched_ns = replay.switched_ns.unwrap_or(u64::MAX);
            let is_late = |end_ns| end_ns > replay.last_start_ns.max(switched_ns);
            let is_first = Some(node.start_ns) == replay.first_start_ns
                && node.start_ns < replay.last_start_ns;
            node.graph_node != 0
                && is_late(node.end_ns)
                && (is_first || is_late(replay.last_ends_ns[1]) || self.outlasts_its_replay(node))
        })
    }

    /// A graph never overlaps itself.
    fn outlasts_its_replay(&self, node: &Execution) -> bool {
        self.wholes.get(&node.graph).is_some_and(|starts| {
            let next = starts.get(starts.partition_point(|&start| start <= node.start_ns));
            next.is_some_and(|&start| start < node.end_ns)
        })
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

    #[test]
    fn a_lone_node_cannot_end_after_the_next_replay_starts() {
        let run = |start_ns, end_ns, graph_node| Execution {
            start_ns,
            end_ns,
            graph_node,
            correlation: start_ns as u32,
            device: 0,
            stream: 0,
            graph: 1,
        };
        for (end_ns, is_overwritten) in [(200, false), (210, true)] {
            let all = [run(10, 20, 0), run(100, end_ns, 1), run(200, 210, 0)];
            let found = Overwritten::new(|_| Some(50), all.into_iter());
            assert_eq!(
                all.map(|it| found.includes(&it)),
                [false, is_overwritten, false]
            );
        }
    }
}
