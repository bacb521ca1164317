//! Which calls lie in a window.
//!
//! Windows are measured in calls, not in time. Tracing slows a job down, so a window of fixed length
//! would hold fewer calls than its share of time says. Calls are cut into cycles of `weight` equal
//! slots, and one slot of each cycle is drawn at random. So every call has a chance of exactly one in
//! `weight`, whatever the job's period or speed.

/// The size of the windows, and how many calls each traced call stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Windows {
    pub calls: u64,
    pub weight: u8,
}

/// CUPTI is switched on earlier than a window by this part of its length, as that takes time.
pub const LEAD: f64 = 0.125;

impl Windows {
    fn cycle(self) -> u64 {
        self.calls * u64::from(self.weight)
    }

    fn lead(self) -> u64 {
        (self.calls as f64 * LEAD).ceil() as u64
    }
}

/// SplitMix64's output function.
#[inline(always)]
pub fn scramble(value: u64) -> u64 {
    let value = value.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let value = (value ^ value >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ value >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ value >> 31
}

pub struct Schedule {
    current: Windows,
    /// For the cycles that are not yet drawn.
    next: Windows,
    /// The number of the window's first call.
    start: u64,
    is_open: bool,
    /// Whether the window's time came before CUPTI was on.
    is_late: bool,
    /// Whether CUPTI has been asked for, for this window.
    was_needed: bool,
    cycle_end: u64,
    seed: u64,
}

impl Schedule {
    /// Its first cycle begins with the call `first`.
    pub fn new(windows: Windows, first: u64, seed: u64) -> Self {
        let mut schedule = Self {
            current: windows,
            next: windows,
            start: 0,
            is_open: false,
            is_late: false,
            was_needed: false,
            cycle_end: first,
            seed,
        };
        schedule.draw();
        schedule
    }

    fn draw(&mut self) {
        self.current = self.next;
        self.seed = self.seed.wrapping_add(1);
        let slot = scramble(self.seed) % u64::from(self.current.weight);
        self.start = self.cycle_end + slot * self.current.calls;
        self.cycle_end += self.current.cycle();
        (self.is_open, self.is_late, self.was_needed) = (false, false, false);
    }

    /// Changes later cycles. The current one is given up only if the job's pace has changed so much
    /// that it would last far too long, or cost far too much.
    pub fn resize(&mut self, windows: Windows, call: u64) {
        const FAR: u64 = 4;
        let (old, new) = (self.current, windows);
        self.next = windows;
        if old.cycle() > FAR * new.cycle() || u64::from(new.weight) > FAR * u64::from(old.weight) {
            self.cycle_end = call;
            self.draw();
        }
    }

    /// Moves on to `call`, and gives its weight if it lies in a window. A window whose time has come
    /// waits for CUPTI, and keeps its length. It then waits a random while longer, since CUPTI tends
    /// to catch up where the job pauses, and the calls after a pause must not be favoured.
    pub fn advance(&mut self, call: u64, is_cupti_on: bool) -> Option<u8> {
        if self.is_open && call >= self.start + self.current.calls {
            self.draw();
        }
        self.was_needed = self.needs_cupti(call);
        if !self.is_open && call >= self.start {
            if !is_cupti_on {
                self.is_late = true;
            } else if std::mem::take(&mut self.is_late) {
                self.start = call + 1 + scramble(!self.seed) % self.current.calls;
            } else {
                (self.is_open, self.start) = (true, call);
            }
        }
        self.weight()
    }

    pub fn weight(&self) -> Option<u8> {
        self.is_open.then_some(self.current.weight)
    }

    pub fn needs_cupti(&self, call: u64) -> bool {
        self.was_needed || call + self.current.lead() >= self.start
    }

    /// The next call at which something changes.
    pub fn next_change(&self, call: u64) -> u64 {
        match (self.is_open, self.needs_cupti(call)) {
            (true, _) => self.start + self.current.calls,
            (false, true) => self.start,
            (false, false) => self.start - self.current.lead(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WINDOWS: Windows = Windows {
        calls: 64,
        weight: 8,
    };

    /// The weighted count of calls at each position of `period`, where CUPTI takes `delay` calls to
    /// come on.
    fn estimate(period: u64, calls: u64, delay: u64) -> Vec<u64> {
        let mut schedule = Schedule::new(WINDOWS, 0, 1);
        let (mut sums, mut needed_for) = (vec![0; period as usize], 0);
        for call in 0..calls {
            let weight = schedule.advance(call, needed_for > delay);
            assert!(weight.is_none() || schedule.needs_cupti(call));
            needed_for = (needed_for + 1) * u64::from(schedule.needs_cupti(call));
            sums[(call % period) as usize] += u64::from(weight.unwrap_or(0));
        }
        sums
    }

    #[test]
    fn a_job_in_step_with_the_cycle_is_estimated_evenly() {
        const CYCLES: u64 = 8000;
        for period in [7, WINDOWS.calls, WINDOWS.cycle(), 2 * WINDOWS.cycle()] {
            let calls = CYCLES * WINDOWS.cycle();
            for sum in estimate(period, calls, 2) {
                let ratio = (sum * period) as f64 / calls as f64;
                assert!((0.85..1.15).contains(&ratio), "period {period}: {ratio}");
            }
        }
    }

    #[test]
    fn the_total_is_right_even_if_cupti_is_late() {
        let calls = 100 * WINDOWS.cycle();
        for delay in [0, 5 * WINDOWS.lead()] {
            assert!(estimate(1, calls, delay)[0].abs_diff(calls) <= WINDOWS.cycle());
        }
    }

    #[test]
    fn nothing_changes_before_the_next_change() {
        let mut schedule = Schedule::new(WINDOWS, 0, 2);
        let (mut before, mut due) = ((None, false), 0);
        for call in 0..100 * WINDOWS.cycle() {
            let now = (schedule.advance(call, true), schedule.needs_cupti(call));
            assert!(now == before || call >= due);
            (before, due) = (now, schedule.next_change(call));
        }
    }

    #[test]
    fn a_job_that_slows_down_does_not_wait_out_a_long_cycle() {
        let long = Windows {
            calls: 1 << 20,
            ..WINDOWS
        };
        let mut schedule = Schedule::new(long, 0, 3);
        schedule.resize(WINDOWS, 10);
        let mut calls = 10..10 + WINDOWS.cycle();
        assert!(calls.any(|call| schedule.advance(call, true).is_some()));
    }
}
