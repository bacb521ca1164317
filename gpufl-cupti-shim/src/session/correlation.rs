//! CUPTI may number calls anew in each session. The shim shifts its ids so that they go on rising, and a
//! record can never be taken for that of an earlier session's call.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// The distance between two sessions' ids. Calls on other threads may have slightly lower ids than the
/// first that is seen, and higher than the last.
const GAP: u32 = 1 << 17;

/// The id of the latest call, in any session, or zero.
static LATEST: AtomicU32 = AtomicU32::new(0);

#[derive(Default)]
pub struct Correlations {
    shift: OnceLock<u32>,
}

impl Correlations {
    /// The id for a call that is beginning.
    #[inline(always)]
    pub fn of_call(&self, cupti_id: u32) -> u32 {
        let id = self.of_record(cupti_id);
        LATEST.store(id, Relaxed);
        id
    }

    /// Zero stays zero: it means that a record names no call.
    #[inline(always)]
    pub fn of_record(&self, cupti_id: u32) -> u32 {
        let first_shift = || shift(LATEST.load(Relaxed), cupti_id);
        match cupti_id {
            0 => 0,
            _ => cupti_id.wrapping_add(*self.shift.get_or_init(first_shift)),
        }
    }
}

/// A process's first session keeps CUPTI's ids.
fn shift(latest: u32, first: u32) -> u32 {
    match latest {
        0 => 0,
        _ => latest.wrapping_add(GAP).wrapping_sub(first),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_go_on_rising_whether_or_not_cupti_starts_again() {
        assert_eq!(shift(0, 7), 0);
        for (latest, first) in [(900u32, 1u32), (900, 901), (900, 5_000_000), (u32::MAX, 3)] {
            let next = first.wrapping_add(shift(latest, first));
            assert_eq!(next.wrapping_sub(latest), GAP);
        }
    }
}
