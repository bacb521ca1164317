//! Which calls lie in a window.
//!
//! Windows are measured in calls, not in time. Tracing slows a job down, so a window of fixed length
//! would hold fewer calls than its share of time says. Calls are cut into cycles of `weight` equal
//! slots, and one slot of each cycle is drawn at random. So every call has a chance of exactly one in
//! `weight`, whatever the job's period or speed.
//!
//! Where a step of the job fills several slots, successive cycles draw from different parts of it, so
//! that no part is seen more often than another by chance.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Windows {
    /// The calls of `parts` slots.
    pub step: u64,
    pub parts: u8,
    /// How many calls each traced call stands for. It is a multiple of `parts`.
    pub weight: u8,
}

/// CUPTI is switched on earlier than a window by this part of its length, as that takes time.
pub const LEAD: f64 = 0.125;

impl Windows {
    /// The length of a window, to within a call.
    pub fn calls(self) -> u64 {
        self.slot_start(1)
    }

    fn slot_start(self, slot: u64) -> u64 {
        slot * self.step / u64::from(self.parts)
    }

    fn cycle(self) -> u64 {
        self.slot_start(self.weight.into())
    }

    fn lead(self) -> u64 {
        (self.calls() as f64 * LEAD).ceil() as u64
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
    length: u64,
    /// The part of the step that the window lies in, and how many other parts are yet to have their turn.
    part: u64,
    parts_left: u64,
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
            length: 0,
            part: 0,
            parts_left: 0,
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
        let (before, windows) = (std::mem::replace(&mut self.current, self.next), self.next);
        self.seed = self.seed.wrapping_add(1);
        let mut slot = scramble(self.seed) % u64::from(windows.weight);
        let parts = u64::from(windows.parts);
        if self.parts_left != 0 && (before.step, before.parts) == (windows.step, windows.parts) {
            slot = slot / parts * parts + (self.part + 1) % parts;
        } else {
            self.parts_left = parts;
        }
        (self.part, self.parts_left) = (slot % parts, self.parts_left - 1);
        self.start = self.cycle_end + windows.slot_start(slot);
        self.length = windows.slot_start(slot + 1) - windows.slot_start(slot);
        self.cycle_end += windows.cycle();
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
        if self.is_open && call >= self.start + self.length {
            self.draw();
        }
        self.was_needed = self.needs_cupti(call);
        if !self.is_open && call >= self.start {
            if !is_cupti_on {
                self.is_late = true;
            } else if std::mem::take(&mut self.is_late) {
                self.start = call + 1 + scramble(!self.seed) % self.length;
            } else {
                (self.is_open, self.start) = (true, call);
            }
        }
        self.weight()
    }

    /// Lengthens an open window by as many calls as stand for `shortfall`, which is how much less than
    /// its weight its calls were given.
    pub fn make_up(&mut self, shortfall: u64) {
        if let Some(weight) = self.weight().map(u64::from) {
            self.length += (shortfall + weight / 2) / weight;
        }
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
            (true, _) => self.start + self.length,
            (false, true) => self.start,
            (false, false) => self.start - self.current.lead(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WINDOWS: Windows = Windows {
        step: 64,
        parts: 1,
        weight: 8,
    };

    /// The weighted count of calls at each position of `period`, where CUPTI takes `delay` calls to
    /// come on.
    fn estimate(windows: Windows, period: u64, calls: u64, delay: u64) -> Vec<u64> {
        let mut schedule = Schedule::new(windows, 0, 1);
        let (mut sums, mut needed_for) = (vec![0; period as usize], delay + 1);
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
        for parts in [1, 2] {
            let windows = Windows { parts, ..WINDOWS };
            for period in [7, windows.calls(), windows.cycle(), 2 * windows.cycle()] {
                let calls = CYCLES * windows.cycle();
                for sum in estimate(windows, period, calls, 2) {
                    let ratio = (sum * period) as f64 / calls as f64;
                    assert!((0.85..1.15).contains(&ratio), "period {period}: {ratio}");
                }
            }
        }
    }

    #[test]
    fn each_call_of_a_known_step_is_seen_equally_often() {
        let windows = Windows {
            step: 101,
            parts: 3,
            weight: 12,
        };
        for rounds in 1..20 {
            let sums = estimate(windows, 101, rounds * 3 * windows.cycle(), 0);
            assert_eq!(sums, [rounds * 12; 101]);
        }
    }

    #[test]
    fn the_total_is_right_even_if_cupti_is_late() {
        let calls = 100 * WINDOWS.cycle();
        for delay in [0, 5 * WINDOWS.lead()] {
            assert!(estimate(WINDOWS, 1, calls, delay)[0].abs_diff(calls) <= WINDOWS.cycle());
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
            step: 1 << 20,
            ..WINDOWS
        };
        let mut schedule = Schedule::new(long, 0, 3);
        schedule.resize(WINDOWS, 10);
        let mut calls = 10..10 + WINDOWS.cycle();
        assert!(calls.any(|call| schedule.advance(call, true).is_some()));
    }
}
