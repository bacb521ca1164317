//! Chooses between a record for each replay of a graph, and one for each of its nodes.
//!
//! CUPTI crashes as it traces a graph whole unless that was on while the graph was instantiated. So it
//! goes on for each instantiation, and a process in which one may have been missed never gets it. It
//! has also crashed as the choice changed under a job that was launching graphs.

use std::sync::Mutex;

use cupti_sys::activity::KIND_GRAPH_TRACE;
use cupti_sys::cupti::{NOT_COMPATIBLE, SUCCESS};

use super::switches::{self, To};
use crate::traffic::REPLAYS;
use crate::{clock, guard};

/// How long a switch waits for a moment between graph launches, where the next poll can try again.
const BRIEFLY_NS: u64 = 10 * clock::MILLISECOND;
/// The same, where it cannot.
const PATIENTLY_NS: u64 = 250 * clock::MILLISECOND;

struct State {
    is_possible: bool,
    is_wanted: bool,
    is_on: bool,
    /// How many calls are making or changing a graph.
    builders: u32,
}

impl State {
    fn is_needed(&self) -> bool {
        self.is_possible && (self.is_wanted || self.builders != 0)
    }
}

static STATE: Mutex<State> = Mutex::new(State {
    is_possible: false,
    is_wanted: false,
    is_on: false,
    builders: 0,
});

fn change(patience_ns: u64, edit: impl FnOnce(&mut State)) {
    let mut state = guard::lock(&STATE);
    edit(&mut state);
    let on = state.is_needed();
    if let Some(client) = super::client().filter(|_| on != state.is_on) {
        let set = || client.api.set_activity(KIND_GRAPH_TRACE, on);
        let switch = |_hold| match on {
            true => switches::note(To::Wholes, set),
            false => set(),
        };
        match REPLAYS.insist(patience_ns).map(switch) {
            Some(SUCCESS) => state.is_on = on,
            // Only a graph that is built without it rules it out.
            None | Some(NOT_COMPATIBLE) if !on || state.builders == 0 => {}
            _ => state.is_possible = false,
        }
    }
}

/// The process must have no graph yet, and the callbacks must stay on until [`forbid`].
pub fn allow() {
    change(BRIEFLY_NS, |state| state.is_possible = true);
}

pub fn forbid() {
    change(PATIENTLY_NS, |state| state.is_possible = false);
}

pub fn is_possible() -> bool {
    guard::lock(&STATE).is_possible
}

pub fn want(whole: bool) {
    let state = guard::lock(&STATE);
    if state.is_wanted != whole || state.is_on != state.is_needed() {
        drop(state);
        crate::engines::when_safe(true, || change(BRIEFLY_NS, |state| state.is_wanted = whole));
    }
}

pub fn begin_building() {
    change(PATIENTLY_NS, |state| state.builders += 1);
}

pub fn end_building() {
    change(BRIEFLY_NS, |state| {
        state.builders = state.builders.saturating_sub(1)
    });
}
