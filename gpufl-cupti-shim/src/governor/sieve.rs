//! Applies the calls' verdicts to one buffer of records, and feeds the meter.

use gpufl_abi::batch::Execution;

use super::gate::{self, Verdict};
use super::meter::{self, Counts};
use crate::{Map, new_map};

pub struct Sieve {
    counts: Counts,
    /// A graph's records may come mixed with those of other launches.
    graph_launches: Map<u32, ()>,
    /// The id and verdict of the last launch of a graph.
    last_graph: Option<(u32, Verdict)>,
}

impl Sieve {
    pub fn new() -> Self {
        Self {
            counts: Counts::default(),
            graph_launches: new_map(),
            last_graph: None,
        }
    }

    pub fn judge(&mut self, execution: &Execution, is_transfer: bool) -> Verdict {
        let id = execution.correlation;
        if !gate::is_engaged() {
            return Verdict::EXACT;
        }
        (self.counts).add_timing(execution.graph_node != 0, is_transfer);
        match self.last_graph {
            // The body of a conditional node has no id, and comes among the rest of its graph.
            Some((last, verdict)) if execution.graph != 0 && (id == last || id == 0) => {
                return verdict;
            }
            None if id == 0 => return Verdict::EXACT,
            _ => {}
        }
        let verdict = gate::verdict(id);
        self.counts.add_start(id, execution.start_ns);
        if execution.graph == 0 {
            self.counts.plain_launches += 1;
        } else if execution.graph_node == 0 {
            self.counts.whole_replays += 1;
        } else {
            self.graph_launches.insert(id, ());
            self.last_graph = Some((id, verdict));
        }
        verdict
    }
}

impl Drop for Sieve {
    fn drop(&mut self) {
        self.counts.replays_by_node = self.graph_launches.len() as u64;
        meter::note_buffer(&mut self.counts);
    }
}
