//! Joins calls to the GPU's records, gives stacks their names, and stores the result.
//!
//! It reads no clock and asks no process: its output depends only on the [`Step`]s that it is given.

mod allocations;
mod backward;
mod batch;
mod blobs;
mod blocks;
mod catalog;
mod collectives;
mod communicators;
mod compiled;
mod coverage;
mod engines;
mod extrapolation;
mod forward;
mod graph_updates;
mod graphs;
mod launches;
mod ledger;
mod memory;
mod operation;
mod orphans;
mod process;
mod ranks;
mod rows;
mod shapes;
mod shared;
mod sites;
mod stacks;
#[cfg(test)]
mod tests;
mod waiting;
mod windows;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use gpufl_store::{STORE_WRITE_FAILED, Writer};

use self::catalog::Catalog;
use self::process::Process;
use self::shared::Shared;
use self::stacks::Stacks;
use crate::clock::{Epoch, SECOND};
use crate::metrics::Totals;
use crate::mutex::lock;
use crate::step::{Item, ProcessKey, Step};

const FLUSH_INTERVAL: u64 = SECOND;

/// How much memory joining may use, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// For calls and records that wait for each other, and for graphs, in all processes together.
    pub waiting: usize,
    /// For stacks that may be needed again.
    pub stacks: usize,
}

pub struct Joiner {
    shared: Shared,
    processes: BTreeMap<ProcessKey, Process>,
    limits: Limits,
    next_flush: u64,
    /// Whether the store's last flush failed.
    failing: bool,
    caches_used: bool,
    published: Arc<Mutex<Totals>>,
}

impl Joiner {
    /// It leaves out what is launched before `from`, and brings `published` up to date at each flush.
    pub fn new(writer: Writer, limits: Limits, from: u64, published: Arc<Mutex<Totals>>) -> Self {
        let shared = Shared {
            writer,
            stacks: Stacks::new(limits.stacks),
            catalog: Catalog::new(),
            now: 0,
            ring_full_at: 0,
            epoch: Epoch::default(),
            recorded: from..u64::MAX,
            totals: Totals::default(),
            warned: Default::default(),
        };
        Self {
            shared,
            processes: BTreeMap::new(),
            limits,
            next_flush: 0,
            failing: false,
            caches_used: false,
            published,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.processes.is_empty()
    }

    pub fn join(&mut self, step: Step) {
        let shared = &mut self.shared;
        (shared.now, shared.epoch) = (step.now, step.epoch);
        shared.writer.set_behind(step.behind);
        shared.recorded.end = step.until.unwrap_or(u64::MAX);
        self.caches_used |= !step.items.is_empty();
        for (key, item) in step.items {
            match item {
                Item::Started(identity) => {
                    let process = Process::new(key, *identity, shared.epoch);
                    self.processes.insert(key, process);
                }
                Item::Ended { time } => {
                    if let Some(process) = self.processes.remove(&key) {
                        process.finish(Some(time), shared);
                    }
                }
                item => {
                    if let Some(process) = self.processes.get_mut(&key) {
                        process.handle(item, shared);
                    }
                }
            }
        }
        for (reason, count) in step.losses {
            shared.store_loss(None, reason, count);
        }
        for reading in step.readings {
            let process = |pid| {
                self.processes
                    .values()
                    .rev()
                    .map(Process::row)
                    .find(|row| row.pid == pid)
            };
            reading.store(
                &mut shared.writer,
                shared.epoch,
                |device| shared.catalog.complete(device),
                process,
            );
            shared.totals.reading = Some(reading);
        }
        self.keep_within_limit();
        if step.now >= self.next_flush {
            self.next_flush = step.now + FLUSH_INTERVAL;
            self.flush(step.watermark);
        }
    }

    /// Evicts from the process that uses most memory, so that a flood harms only its sender.
    fn keep_within_limit(&mut self) {
        while self
            .processes
            .values()
            .map(Process::waiting_bytes)
            .sum::<usize>()
            > self.limits.waiting
        {
            if let Some(largest) = self
                .processes
                .values_mut()
                .max_by_key(|process| process.waiting_bytes())
            {
                largest.evict(&mut self.shared);
            }
        }
    }

    fn flush(&mut self, watermark: u64) {
        let shared = &mut self.shared;
        if ranks::relabel(self.processes.values_mut().map(Process::member).collect()) {
            shared.writer.note_new_labels();
        }
        for process in self.processes.values_mut() {
            process.flush(watermark, shared);
        }
        // With no process left, the caches would only keep files open.
        if self.processes.is_empty() && std::mem::take(&mut self.caches_used) {
            (shared.stacks, shared.catalog) = (Stacks::new(self.limits.stacks), Catalog::new());
        }
        let result = shared.writer.flush(shared.epoch.timestamp(shared.now));
        match &result {
            Err(error) if !self.failing => {
                tracing::error!("{error}. What cannot be stored is counted as lost")
            }
            Ok(()) if self.failing => tracing::info!("the store can be written again"),
            _ => {}
        }
        self.failing = result.is_err();
        shared.totals.store_error = result.err().map(|error| error.to_string());
        let dropped = shared.writer.dropped_rows();
        shared.totals.losses.insert(STORE_WRITE_FAILED, dropped);
        shared.totals.updated = shared.now;
        shared.totals.processes = Vec::from_iter(self.processes.values().map(Process::totals));
        *lock(&self.published) = shared.totals.clone();
    }

    pub fn finish(mut self) -> gpufl_store::Result<()> {
        for process in self.processes.into_values() {
            process.finish(None, &mut self.shared);
        }
        self.shared
            .writer
            .finish(self.shared.epoch.timestamp(self.shared.now))
    }
}
