//! The executable graphs that CUPTI has traced since it was last finalized.
//!
//! Such a graph survives `cuptiFinalize` only if its last use was a traced replay. After an upload, or a
//! replay with records off, it keeps pointing at CUPTI's memory, and faults on the GPU once that is freed.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use crate::guard;

/// Whether each is at risk. It outlasts a session that leaves CUPTI attached.
static GRAPHS: Mutex<BTreeMap<usize, bool>> = Mutex::new(BTreeMap::new());
/// Whether another profiler may have traced graphs, and was kept from finalizing. Nothing can end their risk.
static HAS_UNKNOWN: AtomicBool = AtomicBool::new(false);

fn change(change: impl FnOnce(&mut BTreeMap<usize, bool>)) {
    // A thread that exits from a signal handler may hold the lock already.
    if let Some(mut graphs) = guard::lock_with_timeout(&GRAPHS) {
        change(&mut graphs);
    }
}

pub fn note_traced_replay(exec: usize) {
    change(|graphs| _ = graphs.insert(exec, false));
}

pub fn note_untraced_use(exec: usize) {
    change(|graphs| _ = graphs.entry(exec).and_modify(|it| *it = true));
}

/// The graph was destroyed, or a new one was made at its address.
pub fn forget(exec: usize) {
    change(|graphs| _ = graphs.remove(&exec));
}

pub fn note_finalized() {
    guard::lock(&GRAPHS).clear();
}

/// The session has ended and CUPTI stays, so any graph may now be replayed unseen.
pub fn note_unwatched() {
    guard::lock(&GRAPHS).values_mut().for_each(|it| *it = true);
}

pub fn note_unknown() {
    HAS_UNKNOWN.store(true, SeqCst);
}

/// Whether `cuptiFinalize` may break a graph.
pub fn are_at_risk() -> bool {
    HAS_UNKNOWN.load(SeqCst) || guard::lock(&GRAPHS).values().any(|&is_at_risk| is_at_risk)
}
