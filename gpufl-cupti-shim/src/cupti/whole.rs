//! Chooses between a record for each replay of a graph, and one for each of its nodes.
//!
//! CUPTI crashes as it traces a graph whole unless that was on while the graph was instantiated. So it
//! goes on for each instantiation, and a process in which one may have been missed never gets it.

use std::sync::Mutex;

use cupti_sys::activity::KIND_GRAPH_TRACE;
use cupti_sys::cupti::SUCCESS;

use crate::guard;

struct State {
    is_possible: bool,
    is_wanted: bool,
    is_on: bool,
    /// How many calls are making or changing a graph.
    builders: u32,
}

static STATE: Mutex<State> = Mutex::new(State {
    is_possible: false,
    is_wanted: false,
    is_on: false,
    builders: 0,
});

fn change(edit: impl FnOnce(&mut State)) {
    let mut state = guard::lock(&STATE);
    edit(&mut state);
    let on = state.is_possible && (state.is_wanted || state.builders != 0);
    if let Some(client) = super::client().filter(|_| on != state.is_on) {
        if on {
            super::buffers::note_switch();
        }
        match client.api.set_activity(KIND_GRAPH_TRACE, on) {
            SUCCESS => state.is_on = on,
            _ => state.is_possible = false,
        }
    }
}

/// The process must have no graph yet, and the callbacks must stay on until [`forbid`].
pub fn allow() {
    change(|state| state.is_possible = true);
}

pub fn forbid() {
    change(|state| state.is_possible = false);
}

pub fn is_possible() -> bool {
    guard::lock(&STATE).is_possible
}

pub fn want(whole: bool) {
    if guard::lock(&STATE).is_wanted != whole {
        crate::engines::when_safe(true, || change(|state| state.is_wanted = whole));
    }
}

pub fn begin_building() {
    change(|state| state.builders += 1);
}

pub fn end_building() {
    change(|state| state.builders = state.builders.saturating_sub(1));
}
