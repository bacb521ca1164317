//! Turns CUPTI's correlation ids into ids that never repeat.
//!
//! CUPTI's ids wrap, and may start again in each session: in every window, and after a pause. Calls
//! and records come through different rings, so their order does not show where a session ends.
//! Instead, calls show when each session began. A record belongs to the last one that had begun
//! when its batch was sent.

use std::collections::VecDeque;

use gpufl_abi::call::MIN_WINDOW_GAP_NS;

/// This many windows span longer than a record waits for its launch.
const MAX_SESSIONS: usize = 16;
/// For a record that is older than every known session.
const NO_CALL: u64 = 1;
const FIRST_ID: u64 = 1 << 62;
/// The distance between the ids of two sessions. It is a multiple of the range of CUPTI's.
const SESSION_STRIDE: u64 = 1 << 34;

struct Session {
    /// The number of its window. An exact session has none.
    window: Option<u32>,
    /// When its first and its last call began.
    first_call: u64,
    last_call: u64,
    /// The id of the call that came last.
    latest: u64,
}

impl Session {
    /// The id nearest to the latest that has these low bits.
    fn widen(&self, correlation: u32) -> u64 {
        let distance = correlation.wrapping_sub(self.latest as u32) as i32;
        self.latest.wrapping_add_signed(distance.into())
    }
}

#[derive(Default)]
pub struct Sessions {
    /// Oldest first.
    recent: VecDeque<Session>,
    /// When the shim last said that it does not trace exactly.
    last_break: u64,
}

impl Sessions {
    pub fn note_break(&mut self, time: u64) {
        self.last_break = self.last_break.max(time);
    }

    /// The id of a call that began at `start`.
    pub fn id_of_call(&mut self, correlation: u32, start: u64, window: Option<u32>) -> u64 {
        let has_ended = |last: &Session| {
            // The shim speaks of a break in the middle of a window too, and before an exact session
            // has ended. So that alone does not show a new session.
            let least_gap = window.map_or(0, |_| MIN_WINDOW_GAP_NS);
            let has_restarted = last.last_call < self.last_break
                && start.saturating_sub(last.last_call) >= least_gap
                && last.widen(correlation) <= last.latest;
            last.last_call < start && (last.window != window || has_restarted)
        };
        let known = match self.recent.back().is_some_and(has_ended) {
            true => None,
            false => self.recent.iter().rposition(|it| it.window == window),
        };
        let index = known.unwrap_or_else(|| self.add(correlation, start, window));
        let session = &mut self.recent[index];
        session.first_call = session.first_call.min(start);
        session.last_call = session.last_call.max(start);
        session.latest = session.widen(correlation);
        session.latest
    }

    /// The id of the call behind a record whose batch was sent at `sent`.
    pub fn id_of_record(&mut self, correlation: u32, sent: u64) -> u64 {
        if self.recent.is_empty() {
            self.add(correlation, 0, None);
        }
        let session = self.recent.iter().rfind(|it| it.first_call <= sent);
        session.map_or(NO_CALL, |session| session.widen(correlation))
    }

    /// Whether work that the GPU began at `time` may be of a session from which no call has come yet.
    pub fn may_be_unheard_at(&self, time: u64) -> bool {
        self.recent.back().is_some_and(|last| {
            let may_have_ended = last.window.is_some() || last.last_call < self.last_break;
            may_have_ended && time.saturating_sub(last.last_call) >= MIN_WINDOW_GAP_NS
        })
    }

    /// Returns the new session's index.
    fn add(&mut self, correlation: u32, start: u64, window: Option<u32>) -> usize {
        // A window's session that cannot end goes on exactly, while its records are still to come.
        let continued = (self.recent.back())
            .filter(|last| last.window.is_some() && window.is_none())
            .and_then(|last| Some(last.widen(correlation)).filter(|&id| id > last.latest));
        let highest = self.recent.iter().map(|it| it.latest).max();
        let base = highest.map_or(FIRST_ID, |id| id.wrapping_add(SESSION_STRIDE));
        let fresh = base >> u32::BITS << u32::BITS | u64::from(correlation);
        if self.recent.len() == MAX_SESSIONS {
            self.recent.pop_front();
        }
        let index = self.recent.partition_point(|it| it.first_call <= start);
        let session = Session {
            window,
            first_call: start,
            last_call: start,
            latest: continued.unwrap_or(fresh),
        };
        self.recent.insert(index, session);
        index
    }
}
