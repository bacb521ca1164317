//! The graph launches that are under way, which a switch of CUPTI must not overtake.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use crate::{clock, guard};

/// The longest that launches are held up for one that is slow to return.
const HOLD_NS: u64 = clock::MILLISECOND;
const RETRY: Duration = Duration::from_millis(4);

static INSIDE: AtomicU32 = AtomicU32::new(0);
/// Those that may lie in a window.
static TRACED: AtomicU32 = AtomicU32::new(0);
static HAS_RETURNED: AtomicBool = AtomicBool::new(false);
static IS_HELD: AtomicBool = AtomicBool::new(false);

/// A launch that is under way.
#[derive(Clone, Copy)]
pub struct Replay {
    is_traced: bool,
}

fn lower(count: &AtomicU32) {
    let _ = count.fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1));
}

impl Replay {
    /// `is_traced` gives its verdict. It counts as traced until then, or a window could end unaware.
    pub fn begin(is_traced: impl FnOnce() -> bool) -> Self {
        INSIDE.fetch_add(1, SeqCst);
        if IS_HELD.load(SeqCst) {
            let is_free = || {
                INSIDE.fetch_add(1, SeqCst);
                IS_HELD.load(SeqCst).then(|| lower(&INSIDE)).is_none()
            };
            lower(&INSIDE);
            if guard::wait_for(|| is_free().then_some(())).is_none() {
                INSIDE.fetch_add(1, SeqCst);
            }
        }
        TRACED.fetch_add(1, SeqCst);
        let is_traced = is_traced();
        if !is_traced {
            lower(&TRACED);
        }
        Self { is_traced }
    }

    pub fn end(self) {
        if self.is_traced {
            HAS_RETURNED.store(true, SeqCst);
            lower(&TRACED);
        }
        lower(&INSIDE);
    }
}

/// Forgets those of an earlier subscription, whose exits never came.
pub fn reset() {
    INSIDE.store(0, SeqCst);
    TRACED.store(0, SeqCst);
}

/// Waits for the traced ones to return, and says whether any has since the last such question.
pub fn take_traced(patience_ns: u64) -> bool {
    let deadline = clock::monotonic() + patience_ns;
    while TRACED.load(SeqCst) != 0 && clock::monotonic() < deadline {
        std::thread::sleep(RETRY);
    }
    HAS_RETURNED.swap(false, SeqCst)
}

/// Does `work` while none is under way, unless no such moment comes. Calls must not overlap.
pub fn between<T>(patience_ns: u64, work: impl FnOnce() -> T) -> Option<T> {
    let deadline = clock::monotonic() + patience_ns;
    loop {
        IS_HELD.store(true, SeqCst);
        let held_until = clock::monotonic() + HOLD_NS;
        loop {
            if INSIDE.load(SeqCst) == 0 {
                let done = guard::catch(work);
                IS_HELD.store(false, SeqCst);
                return done;
            }
            if clock::monotonic() >= held_until {
                break;
            }
            std::thread::sleep(Duration::from_micros(20));
        }
        IS_HELD.store(false, SeqCst);
        if clock::monotonic() >= deadline {
            return None;
        }
        std::thread::sleep(RETRY);
    }
}
