//! The graph launches that may lie in a window, which must end before the window's records are read.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use crate::clock;
use crate::traffic::{Pass, REPLAYS};

const RETRY: Duration = Duration::from_millis(4);

static TRACED: AtomicU32 = AtomicU32::new(0);
static HAS_RETURNED: AtomicBool = AtomicBool::new(false);

fn lower(count: &AtomicU32) {
    let _ = count.fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1));
}

/// A launch that is under way.
#[derive(Clone, Copy)]
pub struct Replay {
    pass: Pass,
    is_traced: bool,
}

impl Replay {
    /// `is_traced` gives its verdict. It counts as traced until then, or a window could end unaware.
    pub fn begin(is_traced: impl FnOnce() -> bool) -> Self {
        let pass = REPLAYS.enter();
        TRACED.fetch_add(1, SeqCst);
        let is_traced = is_traced();
        if !is_traced {
            lower(&TRACED);
        }
        Self { pass, is_traced }
    }

    pub fn end(self) {
        if self.is_traced {
            HAS_RETURNED.store(true, SeqCst);
            lower(&TRACED);
        }
        REPLAYS.leave(self.pass);
    }
}

/// Forgets those of an earlier subscription, whose exits never came.
pub fn reset() {
    REPLAYS.reset();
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
