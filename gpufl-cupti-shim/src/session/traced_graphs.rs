//! The executable graphs that CUPTI has traced since it was last finalized.
//!
//! Such a graph survives `cuptiFinalize` only if its last use was a traced replay. After an upload, or a
//! replay with records off, it keeps pointing at CUPTI's memory, and faults on the GPU once that is freed.

use std::collections::BTreeMap;
use std::sync::Mutex;

use crate::guard;

/// Whether each is at risk. It outlasts a session that leaves CUPTI attached.
static GRAPHS: Mutex<BTreeMap<usize, bool>> = Mutex::new(BTreeMap::new());

/// What a call has done with a graph.
pub enum Use {
    Traced,
    Untraced,
    /// It has destroyed the graph, or made a new one at the same address.
    Ended,
}

pub fn note(exec: usize, how: Use) {
    // A thread that exits from a signal handler may hold the lock already.
    let Some(mut graphs) = guard::lock_with_timeout(&GRAPHS) else {
        return;
    };
    match how {
        Use::Traced => _ = graphs.insert(exec, false),
        Use::Untraced => _ = graphs.entry(exec).and_modify(|it| *it = true),
        Use::Ended => _ = graphs.remove(&exec),
    }
}

pub fn note_finalized() {
    guard::lock(&GRAPHS).clear();
}

/// The session has ended and CUPTI stays, so any graph may now be replayed unseen.
pub fn note_unwatched() {
    guard::lock(&GRAPHS).values_mut().for_each(|it| *it = true);
}

/// Another profiler may have traced graphs, and was kept from finalizing. Nothing can end their risk.
pub fn note_unknown() {
    guard::lock(&GRAPHS).insert(0, true);
}

/// Whether `cuptiFinalize` may break a graph.
pub fn are_at_risk() -> bool {
    guard::lock(&GRAPHS).values().any(|&is_at_risk| is_at_risk)
}
