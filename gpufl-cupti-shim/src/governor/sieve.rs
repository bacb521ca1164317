//! Applies the calls' verdicts to one buffer of records, and feeds the meter.

use gpufl_abi::batch::Execution;

use super::gate::{self, Verdict};
use super::meter;
use crate::{Map, new_map};

pub struct Sieve {
    operations: u64,
    /// A graph's records may come mixed with those of other launches.
    graph_launches: Map<u32, ()>,
    plain_launches: u64,
    /// The id and verdict of the last launch of a graph.
    last_graph: Option<(u32, Verdict)>,
}

impl Sieve {
    pub fn new() -> Self {
        Self {
            operations: 0,
            graph_launches: new_map(),
            plain_launches: 0,
            last_graph: None,
        }
    }

    pub fn judge(&mut self, execution: &Execution) -> Verdict {
        let id = execution.correlation;
        if !gate::is_engaged() {
            return Verdict::EXACT;
        }
        self.operations += 1;
        match self.last_graph {
            // The body of a conditional node has no id, and comes among the rest of its graph.
            Some((last, verdict)) if execution.graph != 0 && (id == last || id == 0) => {
                return verdict;
            }
            None if id == 0 => return Verdict::EXACT,
            _ => {}
        }
        let verdict = gate::verdict(id);
        meter::note_operation(id, execution.start_ns);
        if execution.graph == 0 {
            self.plain_launches += 1;
        } else {
            self.graph_launches.insert(id, ());
            self.last_graph = Some((id, verdict));
        }
        verdict
    }
}

impl Drop for Sieve {
    fn drop(&mut self) {
        let launches = self.plain_launches + self.graph_launches.len() as u64;
        meter::note_buffer(self.operations, launches);
    }
}
