//! When graphs stopped being traced by node, and which replays had been launched by then.
//!
//! The buffer in which a replay's records come does not tell which switch it met: the buffer may be
//! lent after that switch, or held past later ones. So a replay is matched by its correlation id.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::{clock, guard};

const MOST_KEPT: usize = 256;
/// A switch this much older than a buffer is no longer tried, since ids wrap around.
const MEMORY_NS: u64 = 60 * clock::SECOND;

/// The correlation id of the latest graph launch, or zero if none was seen.
static LATEST_REPLAY: AtomicU32 = AtomicU32::new(0);
static HISTORY: Mutex<VecDeque<Switch>> = Mutex::new(VecDeque::new());

/// How graphs are traced after a switch.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum To {
    Nothing,
    Wholes,
}

#[derive(Clone, Copy)]
struct Switch {
    /// By the monotonic clock.
    time_ns: u64,
    to: To,
    latest_replay: u32,
}

fn is_after(id: u32, other: u32) -> bool {
    id.wrapping_sub(other).cast_signed() > 0
}

pub fn note_replay(correlation: u32) {
    let _ = LATEST_REPLAY.fetch_update(Relaxed, Relaxed, |latest| {
        (latest == 0 || is_after(correlation, latest)).then_some(correlation)
    });
}

/// It must be called when callbacks end, since later launches are not seen.
pub fn forget_replays() {
    LATEST_REPLAY.store(0, Relaxed);
}

/// Does `switch`, after which graphs are not traced by node.
pub fn note<T>(to: To, switch: impl FnOnce() -> T) -> T {
    let time_ns = clock::monotonic();
    let result = switch();
    let mut history = guard::lock(&HISTORY);
    if history.len() == MOST_KEPT {
        history.pop_front();
    }
    history.push_back(Switch {
        time_ns,
        to,
        latest_replay: LATEST_REPLAY.load(Relaxed),
    });
    result
}

/// The switches that one buffer's replays may have met, the oldest first.
pub struct Switches {
    recent: Vec<Switch>,
    lent_ns: u64,
}

impl Switches {
    pub fn for_buffer(lent_ns: u64) -> Option<Self> {
        let mut recent = Vec::from(guard::lock(&HISTORY).clone());
        recent.retain(|switch| switch.time_ns + MEMORY_NS >= lent_ns);
        (!recent.is_empty()).then_some(Self { recent, lent_ns })
    }

    /// The first switch after a replay's launch, with its time by the monotonic clock.
    pub fn first_after(&self, correlation: u32) -> Option<(u64, To)> {
        let is_later = |switch: &&Switch| match (correlation, switch.latest_replay) {
            (0, _) | (_, 0) => switch.time_ns >= self.lent_ns,
            (_, latest) => !is_after(correlation, latest),
        };
        self.recent
            .iter()
            .find(is_later)
            .map(|it| (it.time_ns, it.to))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn first_after(correlation: u32, lent_ns: u64, history: [(u64, u32); 2]) -> Option<u64> {
        let recent = history.map(|(time_ns, latest_replay)| Switch {
            time_ns,
            to: To::Nothing,
            latest_replay,
        });
        let recent = recent.into();
        Some(Switches { recent, lent_ns }.first_after(correlation)?.0)
    }

    #[test]
    fn a_replay_meets_the_next_switch_whenever_its_buffer_was_lent() {
        for lent_ns in [50, 150, 250] {
            let met = [10, 11, 21].map(|id| first_after(id, lent_ns, [(100, 10), (200, 20)]));
            assert_eq!(met, [Some(100), Some(200), None]);
        }
    }

    #[test]
    fn ids_may_wrap_around() {
        let met = [u32::MAX - 9, u32::MAX, 6].map(|id| first_after(id, 0, [(1, !4), (2, 5)]));
        assert_eq!(met, [Some(1), Some(2), None]);
    }

    #[test]
    fn with_no_id_the_buffer_decides() {
        for (id, latest) in [(7, 0), (0, 7)] {
            let history = [(100, latest), (200, latest)];
            let met = [50, 150, 250].map(|lent_ns| first_after(id, lent_ns, history));
            assert_eq!(met, [Some(100), Some(200), None]);
        }
    }
}
