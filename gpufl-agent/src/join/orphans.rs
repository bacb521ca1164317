//! Records that came before their launch.

use std::collections::BTreeMap;

use super::operation::{Operation, Work};

#[derive(Default)]
pub struct Orphans {
    /// By the launch's id and their order, with their time of arrival.
    waiting: BTreeMap<(u64, u64), (Operation, u64)>,
    seen: u64,
    bytes: usize,
}

/// Its names count too, because it keeps them alive after the catalog has dropped them.
fn bytes_of(operation: &Operation) -> usize {
    let name = match &operation.work {
        Work::Kernel(_, name) => name.mangled.len() + name.readable.len(),
        _ => 0,
    };
    2 * size_of::<Operation>()
        + size_of_val(&*operation.device)
        + operation.device.model.len()
        + name
}

impl Orphans {
    pub fn add(&mut self, id: u64, operation: Operation, now: u64) {
        self.seen += 1;
        self.bytes += bytes_of(&operation);
        self.waiting.insert((id, self.seen), (operation, now));
    }

    /// Those of one launch.
    pub fn take(&mut self, id: u64) -> Vec<Operation> {
        if self.waiting.is_empty() {
            return Vec::new();
        }
        let found = self
            .waiting
            .extract_if((id, 0)..=(id, u64::MAX), |_, _| true);
        found
            .map(|(_, (operation, _))| operation)
            .inspect(|operation| self.bytes -= bytes_of(operation))
            .collect()
    }

    /// The one with the lowest id, if it arrived before `time`.
    pub fn pop_before(&mut self, time: u64) -> Option<Operation> {
        let (operation, _) = self
            .waiting
            .first_entry()
            .filter(|first| first.get().1 < time)?
            .remove();
        self.bytes -= bytes_of(&operation);
        Some(operation)
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }
}
