//! Finds the graph nodes whose end is that of a later replay.
//!
//! When tracing by node goes off, a graph goes on writing its end times to the place of its last traced
//! replay. If that has not been read yet, its nodes keep their starts and all end far too late.

use gpufl_abi::batch::Execution;

use crate::{Map, new_map};

/// Looks at one buffer that CUPTI held during a switch.
pub struct Overwritten {
    switched_ns: u64,
    /// By correlation id.
    replays: Map<u32, Replay>,
}

#[derive(Default)]
struct Replay {
    last_start_ns: u64,
    /// The latest two ends, the latest first.
    last_ends_ns: [u64; 2],
}

impl Overwritten {
    pub fn new(switched_ns: u64, executions: impl Iterator<Item = Execution>) -> Self {
        let mut replays = new_map::<u32, Replay>();
        for node in executions.filter(|execution| execution.graph_node != 0) {
            let replay = replays.entry(node.correlation).or_default();
            replay.last_start_ns = replay.last_start_ns.max(node.start_ns);
            let [latest, second] = replay.last_ends_ns;
            replay.last_ends_ns = [latest.max(node.end_ns), second.max(latest.min(node.end_ns))];
        }
        Self {
            switched_ns,
            replays,
        }
    }

    /// In a sound chain, only the last node ends after every node has started. The ends of parallel
    /// branches look the same as overwritten ones, and are given up with them.
    pub fn includes(&self, node: &Execution) -> bool {
        self.replays.get(&node.correlation).is_some_and(|replay| {
            let is_late = |end_ns| end_ns > replay.last_start_ns.max(self.switched_ns);
            node.graph_node != 0 && is_late(node.end_ns) && is_late(replay.last_ends_ns[1])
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
        let found = Overwritten::new(switched_ns, nodes.into_iter());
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
        // Branches that ended before the switch are sound.
        assert_eq!(overwritten(500, [200, 210, 220, 230]), [false; 4]);
    }
}
