//! Spaces a job's sessions out as it ages, since each one leaks about 0.6 MB of its GPU's memory.
//!
//! CUPTI takes that memory as it meets a context, and `cuptiFinalize` does not give it back. So the gap
//! between sessions doubles again and again, and the leak grows with the logarithm of the job's age.

/// The first sessions come as often as the budget allows.
const FREE_SESSIONS: u32 = 40;
const SESSIONS_A_DOUBLING: u32 = 32;
/// About a minute.
pub const FIRST_GAP_NS: u64 = 1 << 36;
/// To 20 hours, which is as far as a store lets a window lie from the time that it stands for.
const DOUBLINGS: u32 = 10;

/// It lasts as long as the process, as the leak does. Its times are by the monotonic clock.
#[derive(Clone, Copy, Default)]
pub struct Ration {
    sessions: u32,
    last_exact_ns: u64,
}

impl Ration {
    pub fn count_window(&mut self) {
        self.sessions = self.sessions.saturating_add(1);
    }

    pub fn count_exact(&mut self, now_ns: u64) {
        self.count_window();
        self.last_exact_ns = now_ns;
    }

    /// The least time from one window to the next. It is zero or a power of two.
    pub fn gap_ns(&self) -> u64 {
        (self.sessions.checked_sub(FREE_SESSIONS)).map_or(0, |later| {
            FIRST_GAP_NS << (later / SESSIONS_A_DOUBLING).min(DOUBLINGS)
        })
    }

    /// How long until an exact session may begin, since agents and other profilers can come and go without end.
    pub fn wait_ns(&self, now_ns: u64) -> u64 {
        (self.last_exact_ns + self.gap_ns() / 4).saturating_sub(now_ns)
    }
}
