//! Keeps what waits in a process within its share of memory.

use super::Process;
use crate::join::shared::Shared;
use crate::losses;

impl Process {
    pub fn waiting_bytes(&self) -> usize {
        self.launches.bytes()
            + self.orphans.bytes()
            + self.graphs.bytes()
            + self.engines.bytes()
            + self.allocations.bytes()
            + self.memory.bytes()
            + self.shapes.bytes()
            + self.collectives.bytes()
    }

    /// Frees some memory of the first part that holds an eighth of the total.
    pub fn evict(&mut self, shared: &mut Shared) {
        let part = self.waiting_bytes().div_ceil(8);
        if self.launches.bytes() >= part {
            self.rows.lose(losses::PENDING_LIMIT, self.launches.evict());
        } else if self.orphans.bytes() >= part {
            self.flush_orphans(u64::MAX, self.orphans.bytes() / 8 * 7, shared);
        } else if self.graphs.bytes() >= part {
            self.graphs.evict();
        } else if self.engines.bytes() >= part {
            let lost = self.engines.evict(self.rows.process(), shared);
            self.rows.lose(losses::PENDING_LIMIT, lost);
        } else if self.shapes.bytes() >= part {
            let lost = self.shapes.evict(self.rows.process(), shared);
            self.rows.lose(losses::PENDING_LIMIT, lost);
        } else if self.collectives.bytes() >= part {
            self.collectives.evict(self.rows.process(), shared);
        } else if self.memory.bytes() >= part {
            let lost = self.memory.evict(&self.sites, self.rows.process(), shared);
            self.rows.lose(losses::PENDING_LIMIT, lost);
        } else {
            self.allocations.forget();
        }
    }
}
