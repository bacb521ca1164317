//! Finds the graph nodes whose end is that of a later replay.
//!
//! When tracing by node goes off, a graph goes on writing times to the place of its last traced replay,
//! which may not have been read yet. If the graph is then not traced, its nodes keep their starts and
//! all end far too late. If it is traced whole, only the nodes that the replay began with keep their
//! starts. The others move to the later replay, and have true durations.

use gpufl_abi::batch::Execution;

use super::switches::To;
use crate::{Map, new_map};

/// Looks at one buffer. A replay may be spread over several.
pub struct Overwritten {
    /// By correlation id.
    replays: Map<u32, Replay>,
    /// For each graph and time of a switch, the start of its last replay that was launched before.
    last_starts_ns: Map<(u32, u64), u64>,
}

struct Replay {
    switched_ns: u64,
    to: To,
    graph: u32,
    first_start_ns: u64,
    first_end_ns: u64,
    last_start_ns: u64,
    /// The latest two ends, the latest first.
    last_ends_ns: [u64; 2],
}

impl Overwritten {
    /// `switch` says, for a replay's correlation id, when and how tracing by node next went off.
    pub fn new(
        switch: impl Fn(u32) -> Option<(u64, To)>,
        executions: impl Iterator<Item = Execution>,
    ) -> Self {
        let mut replays = new_map::<u32, Replay>();
        for node in executions.filter(|node| node.graph_node != 0 && node.end_ns != 0) {
            let replay = replays.entry(node.correlation).or_insert_with(|| {
                let (switched_ns, to) = switch(node.correlation).unwrap_or((u64::MAX, To::Nothing));
                Replay {
                    switched_ns,
                    to,
                    graph: node.graph,
                    first_start_ns: u64::MAX,
                    first_end_ns: u64::MAX,
                    last_start_ns: 0,
                    last_ends_ns: [0; 2],
                }
            });
            replay.first_start_ns = replay.first_start_ns.min(node.start_ns);
            replay.first_end_ns = replay.first_end_ns.min(node.end_ns);
            replay.last_start_ns = replay.last_start_ns.max(node.start_ns);
            let [latest, second] = replay.last_ends_ns;
            replay.last_ends_ns = [latest.max(node.end_ns), second.max(latest.min(node.end_ns))];
        }
        let mut last_starts_ns = new_map::<_, u64>();
        for replay in replays.values() {
            let last = (last_starts_ns.entry((replay.graph, replay.switched_ns))).or_default();
            *last = replay.first_start_ns.max(*last);
        }
        Self {
            replays,
            last_starts_ns,
        }
    }

    pub fn includes(&self, node: &Execution) -> bool {
        let Some(replay) = (self.replays.get(&node.correlation)).filter(|_| node.graph_node != 0)
        else {
            return false;
        };
        // In a sound chain, only the last node ends after every node has started. The ends of parallel
        // branches look the same as overwritten ones, so they are given up only after a switch.
        let is_late = |end_ns| end_ns > replay.last_start_ns.max(replay.switched_ns);
        let is_first =
            node.start_ns == replay.first_start_ns && node.start_ns < replay.last_start_ns;
        if is_late(node.end_ns) && (is_first || is_late(replay.last_ends_ns[1])) {
            return true;
        }
        // Whole replays leave a chain that looks sound, so its first nodes are given up on suspicion.
        let last = self.last_starts_ns.get(&(replay.graph, replay.switched_ns));
        replay.to == To::Wholes
            && last == Some(&replay.first_start_ns)
            && node.start_ns < replay.first_end_ns
            && node.end_ns > replay.switched_ns
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each node is a correlation id, a start and an end.
    fn judge<const N: usize>(switch: (u64, To), nodes: [(u32, u64, u64); N]) -> [bool; N] {
        let nodes = nodes.map(|(correlation, start_ns, end_ns)| Execution {
            start_ns,
            end_ns,
            graph_node: 1,
            correlation,
            device: 0,
            stream: 0,
            graph: 1,
        });
        let found = Overwritten::new(|_| Some(switch), nodes.into_iter());
        nodes.map(|node| found.includes(&node))
    }

    fn overwritten(switched_ns: u64, ends: [u64; 4]) -> [bool; 4] {
        let nodes = [0, 1, 2, 3].map(|index| (7, 100 + 10 * index as u64, ends[index]));
        judge((switched_ns, To::Nothing), nodes)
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
    fn whole_replays_spoil_only_the_first_nodes_of_the_last_replay_by_node() {
        let earlier = [(6, 10, 20), (6, 21, 30)];
        let nodes = [earlier[0], earlier[1], (7, 100, 910), (7, 911, 920)];
        // The switch comes after both have run, or while both are queued.
        for switched_ns in [500, 5] {
            let found = judge((switched_ns, To::Wholes), nodes);
            assert_eq!(found, [false, false, true, false]);
        }
        let branches = [(7, 100, 910), (7, 101, 915), (7, 916, 920)];
        assert_eq!(judge((500, To::Wholes), branches), [true, true, false]);
        assert_eq!(judge((500, To::Wholes), [(7, 100, 910)]), [true]);
        assert_eq!(judge((500, To::Wholes), earlier), [false; 2]);
    }
}
