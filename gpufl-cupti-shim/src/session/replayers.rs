//! The threads that replay graphs. From CUDA 13, a graph that was traced faults on the GPU if it is launched
//! just as `cuptiFinalize` begins.
//!
//! No callback can stop that launch: a thread that waits at its entry crashes in CUPTI afterwards. So each
//! thread that may be about to make one must first be held, at the exit of an earlier call.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Mutex;

use crate::clock::{self, MILLISECOND, SECOND};
use crate::routes::{GraphCall, Role, Route};
use crate::{guard, thread};

/// A thread that has made no call for this long is taken to have slept.
const GAP_NS: u64 = 2 * MILLISECOND;
/// A thread that is running may go on to a replay, if it has made one this lately.
const RECENT_NS: u64 = 10 * SECOND;
/// A thread that has replayed nothing in this many sessions is forgotten.
const SESSIONS: u64 = 8;

#[derive(Clone, Copy)]
struct Replayer {
    /// The session and the time of its last replay, or of the last graph that it made.
    session: u64,
    last_ns: u64,
    /// Whether its first call after its last gap was a replay. Any other call would stop it in time.
    wakes_to_replay: bool,
}

/// By thread. It outlasts sessions, since a window may see only some threads of a pool.
static REPLAYERS: Mutex<BTreeMap<u32, Replayer>> = Mutex::new(BTreeMap::new());

thread_local! {
    /// When this thread's last call returned.
    static LEFT_NS: Cell<u64> = const { Cell::new(0) };
}

#[inline(always)]
pub fn note_entry(route: &Route, session: u64, now_ns: u64) {
    // An upload at that moment breaks the graph too.
    let is_replay = route.is_replay || route.role == Role::UploadGraph;
    let uses_graph = is_replay || route.role == Role::Graph(GraphCall::Instantiate);
    let has_woken = now_ns - LEFT_NS.get() >= GAP_NS;
    if !uses_graph && !has_woken {
        return;
    }
    // A thread that exits from a signal handler may hold the lock already.
    let Some(mut all) = guard::lock_with_timeout(&REPLAYERS) else {
        return;
    };
    let known = all.get(&thread::id()).copied();
    let wakes_to_replay = match has_woken {
        true => is_replay,
        false => known.is_some_and(|it| it.wakes_to_replay),
    };
    let last = known.map(|it| (it.session, it.last_ns));
    if let Some((session, last_ns)) = uses_graph.then_some((session, now_ns)).or(last) {
        if known.is_none() {
            all.retain(|&id, _| thread::is_alive(id));
        }
        let replayer = Replayer {
            session,
            last_ns,
            wakes_to_replay,
        };
        all.insert(thread::id(), replayer);
    }
}

#[inline(always)]
pub fn note_exit() {
    LEFT_NS.set(clock::monotonic());
}

/// The calling thread will make no call until the session has ended.
pub fn excuse_this_thread() {
    guard::lock(&REPLAYERS).remove(&thread::id());
}

/// Another thread whose next call may be a replay, and come at any moment, unless it is among the `held`.
pub fn find_loose(session: u64, held: &[u32]) -> Option<u32> {
    let mut others = Vec::from_iter(guard::lock(&REPLAYERS).clone());
    others.retain(|(id, it)| {
        *id != thread::id() && !held.contains(id) && session - it.session < SESSIONS
    });
    // One that is only running may fall asleep as soon as it has to wait for a held one.
    others.sort_by_key(|(_, it)| !it.wakes_to_replay);
    let is_loose = |&(id, it): &(u32, Replayer)| match thread::state(id) {
        Some('Z') => false,
        Some('S') => it.wakes_to_replay,
        _ => {
            let is_recent = clock::monotonic() - it.last_ns < RECENT_NS;
            (it.wakes_to_replay || is_recent) && thread::is_alive(id)
        }
    };
    others.into_iter().find(is_loose).map(|(id, _)| id)
}
