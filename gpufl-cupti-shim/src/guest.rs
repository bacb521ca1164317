//! Sharing CUPTI with a profiler in the program, such as `torch.profiler`.
//!
//! CUPTI serves one client. When the shim is preloaded, the program's calls to CUPTI come to
//! [`wrappers`] first, so the shim can leave before each, and knows when it may come back.

mod wrappers;

use std::cell::Cell;
use std::sync::Mutex;

use cupti_sys::activity::{BufferCompleted, BufferRequested, Timestamp};

use crate::{clock, cupti, guard};

/// How long after a guest's last call it is taken to be done. It flushes in this time.
const QUIET_NS: u64 = clock::SECOND;

/// What the guest has set up in CUPTI.
#[derive(Default)]
struct Guest {
    /// Its calls that have not returned.
    calls: u32,
    last_call_ns: Option<u64>,
    is_subscribed: bool,
    /// It called `cuptiFinalize`. Starting CUPTI again after that can kill a job that uses graphs.
    has_finalized: bool,
    kinds: Vec<u32>,
    /// Whether it has ever enabled activity. One that has not may be using counters.
    has_traced: bool,
    buffers: Option<(BufferRequested, BufferCompleted)>,
    timestamp: Option<Timestamp>,
    /// Whether the shim's callbacks may stand where the guest left its own.
    is_displaced: bool,
}

static GUEST: Mutex<Option<Guest>> = Mutex::new(None);

fn with_guest<T>(change: impl FnOnce(&mut Guest) -> T) -> T {
    change(guard::lock(&GUEST).get_or_insert_default())
}

/// How much of CUPTI a guest needs now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Claim {
    None,
    /// It has finished tracing, but keeps the callbacks, as PyTorch does.
    Subscription,
    Everything,
}

impl Guest {
    fn claim(&self, now_ns: u64) -> Claim {
        let is_recent = self
            .last_call_ns
            .is_some_and(|last| now_ns < last + QUIET_NS);
        let is_busy = is_recent || self.calls != 0 || !self.kinds.is_empty();
        match (is_busy || self.has_finalized, self.is_subscribed) {
            (false, false) => Claim::None,
            (false, true) if self.has_traced => Claim::Subscription,
            _ => Claim::Everything,
        }
    }
}

pub fn claim() -> Claim {
    with_guest(|guest| guest.claim(clock::monotonic()))
}

/// Notes that the shim is about to register its own callbacks.
pub fn displace() {
    with_guest(|guest| guest.is_displaced = true);
}

/// Whom to give a buffer that is not the shim's.
pub fn buffer_owner() -> Option<BufferCompleted> {
    with_guest(|guest| Some(guest.buffers?.1))
}

pub fn conflict_detail() -> String {
    let title = cupti::client().map_or("CUPTI", |client| &client.title);
    format!(
        "the program's own profiler uses {title}, which serves one tool at a time. Switch that \
         profiler off to record without a gap"
    )
}

thread_local! {
    static BYPASS: Cell<bool> = const { Cell::new(false) };
}

/// Runs `body` with the wrappers only forwarding: CUPTI may call its own exports.
pub fn bypass<T>(body: impl FnOnce() -> T) -> Option<T> {
    let before = BYPASS.replace(true);
    let result = guard::catch(body);
    BYPASS.set(before);
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pytorch_keeps_only_its_subscription_between_sessions() {
        let mut guest = Guest::default();
        assert_eq!(guest.claim(0), Claim::None);
        (guest.is_subscribed, guest.last_call_ns) = (true, Some(0));
        assert_eq!(guest.claim(QUIET_NS), Claim::Everything);
        (guest.has_traced, guest.kinds) = (true, vec![10]);
        assert_eq!(guest.claim(QUIET_NS), Claim::Everything);
        guest.kinds.clear();
        assert_eq!(guest.claim(QUIET_NS - 1), Claim::Everything);
        assert_eq!(guest.claim(QUIET_NS), Claim::Subscription);
        guest.is_subscribed = false;
        assert_eq!(guest.claim(QUIET_NS), Claim::None);
        guest.has_finalized = true;
        assert_eq!(guest.claim(QUIET_NS), Claim::Everything);
    }
}
