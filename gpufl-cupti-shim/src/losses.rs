//! Counts of what was lost inside the process.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use gpufl_abi::batch::{DropReason, Dropped};

use crate::batch::Batch;

static COUNTS: [AtomicU64; DropReason::ALL.len()] = [const { AtomicU64::new(0) }; _];

pub fn count(reason: DropReason, events: u64) {
    if let Some(index) = DropReason::ALL.iter().position(|&known| known == reason) {
        COUNTS[index].fetch_add(events, Relaxed);
    }
}

/// Moves the counts into `batch`.
pub fn drain_into(batch: &mut Batch) {
    for (&reason, counter) in DropReason::ALL.iter().zip(&COUNTS) {
        let dropped = Dropped {
            count: counter.swap(0, Relaxed),
            reason: reason as u32,
            reserved: 0,
        };
        if dropped.count != 0 {
            batch.add(|batch| batch.event(&dropped, b""));
        }
    }
}

/// Leaves the counts to the parent, after a fork.
pub fn forget() {
    COUNTS.iter().for_each(|counter| counter.store(0, Relaxed));
}
