//! What other threads can see of a running pipeline.

use std::sync::{Arc, Mutex};

use crate::clock::{self, SECOND};
use crate::metrics::{Exposition, Totals};
use crate::mutex::lock;
use crate::shim::ControlAddress;
use crate::track::TrackerStatus;

/// A pipeline that has stored nothing for this long is stuck.
const STALL_TIMEOUT: u64 = 60 * SECOND;

/// Reads the health and the metrics of a [`Pipeline`](crate::Pipeline), without waiting for a stage.
#[derive(Clone)]
pub struct Monitor {
    started: u64,
    totals: Arc<Mutex<Totals>>,
    tracker: Arc<Mutex<TrackerStatus>>,
}

impl Monitor {
    pub(crate) fn new(totals: Arc<Mutex<Totals>>, tracker: Arc<Mutex<TrackerStatus>>) -> Self {
        Self {
            started: clock::now(),
            totals,
            tracker,
        }
    }

    pub(crate) fn shims(&self) -> Vec<ControlAddress> {
        lock(&self.tracker).shims.clone()
    }

    /// It is an error, with the reason, if the store cannot be written or a stage is stuck.
    pub fn health(&self) -> Result<(), String> {
        let totals = lock(&self.totals);
        match &totals.store_error {
            Some(error) => Err(error.clone()),
            None if clock::now() > totals.updated.max(self.started) + STALL_TIMEOUT => {
                Err("the agent has stalled".into())
            }
            None => Ok(()),
        }
    }

    /// The metrics in Prometheus's text format, with those that `add_more` adds.
    pub fn metrics(&self, add_more: impl FnOnce(&mut Exposition)) -> String {
        let totals = lock(&self.totals).clone();
        let map_entries = lock(&self.tracker).map_entries;
        let mut page = Exposition::default();
        page.add_totals(&totals);
        page.add_communicators(&totals.processes);
        add_more(&mut page);
        page.add_own_use(map_entries);
        page.0
    }
}
