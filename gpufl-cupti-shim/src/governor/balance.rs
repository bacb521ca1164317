//! Keeps windows from favouring the threads that tracing slows least.
//!
//! Windows are counted in the calls of all threads. If tracing slows a busy thread, one that goes at its
//! own pace makes more than its share of a window's calls. Each thread knows how many calls it really
//! made, so it lowers its weights once they are too high beyond chance. Threads that wait for each
//! other keep their order in a window, and their weights stay as they are.

use std::cell::Cell;

use super::schedule::scramble;

/// How many standard deviations are beyond chance. Only an excess is tested: a thread that works in
/// rare bursts falls far short by chance, until a window meets one.
const SIGNIFICANT: f64 = 3.0;
/// How much of the past is kept at each window that a thread has a call in.
const KEPT: f64 = 0.998;
/// A weight of one would mean that the call lies in no window.
const LEAST_WEIGHT: u8 = 2;

thread_local! {
    pub static BALANCE: Balance = const { Balance::new() };
}

/// One thread's calls, beside what its windows said of them.
pub struct Balance {
    /// The last window that it had a call in, and the sum of the schedule's weights there.
    window: Cell<u32>,
    weights: Cell<u64>,
    /// Since its first call in that window.
    calls: Cell<u64>,
    past: Cell<Past>,
    factor: Cell<f64>,
}

#[derive(Clone, Copy)]
struct Past {
    weights: f64,
    calls: f64,
    /// Of the difference between them.
    variance: f64,
}

impl Balance {
    const fn new() -> Self {
        Self {
            window: Cell::new(0),
            weights: Cell::new(0),
            calls: Cell::new(0),
            past: Cell::new(Past {
                weights: 0.0,
                calls: 0.0,
                variance: 0.0,
            }),
            factor: Cell::new(1.0),
        }
    }

    /// Counts a call between windows.
    #[inline(always)]
    pub fn skip(&self) {
        self.calls.set(self.calls.get() + 1);
    }

    /// Counts a call in a window, and gives its weight in place of the schedule's. `call` is its number.
    pub fn weigh(&self, window: u32, weight: u8, call: u64) -> u8 {
        if self.window.replace(window) != window {
            self.settle();
        }
        self.calls.set(self.calls.get() + 1);
        self.weights.set(self.weights.get() + u64::from(weight));
        let rounding = (scramble(call) >> 32) as f64 / (1u64 << 32) as f64;
        ((f64::from(weight) * self.factor.get() + rounding) as u8).max(LEAST_WEIGHT)
    }

    fn settle(&self) {
        let (weights, calls) = (self.weights.take() as f64, self.calls.take() as f64);
        if weights == 0.0 {
            return;
        }
        let past = self.past.get();
        let past = Past {
            weights: past.weights * KEPT + weights,
            calls: past.calls * KEPT + calls,
            variance: past.variance * KEPT * KEPT + (weights - calls).powi(2),
        };
        self.past.set(past);
        let is_favoured = past.weights - past.calls > SIGNIFICANT * past.variance.sqrt();
        self.factor.set(match is_favoured {
            true => past.calls / past.weights,
            false => 1.0,
        });
    }
}

#[cfg(test)]
mod tests {
    use super::super::schedule::{Schedule, Windows};
    use super::*;

    const WINDOWS: Windows = Windows {
        step: 300,
        parts: 3,
        weight: 12,
    };

    /// Each of two threads' weights over its calls, and how many weights were changed. `thread` says who
    /// makes a call, given its number and whether a window is open.
    fn run(thread: impl Fn(u64, bool) -> bool) -> ([f64; 2], u64) {
        let mut schedule = Schedule::new(WINDOWS, 0, 1);
        let threads = [Balance::new(), Balance::new()];
        let (mut calls, mut weights, mut changed) = ([0.0; 2], [0.0; 2], 0);
        let (mut window, mut shortfall) = (0, 0);
        for call in 0..1_200_000 {
            if call >= schedule.next_change(call) {
                schedule.make_up(std::mem::take(&mut shortfall));
            }
            let was_open = schedule.weight().is_some();
            let nominal = schedule.advance(call, true);
            window += u32::from(nominal.is_some() && !was_open);
            let who = usize::from(thread(call, nominal.is_some()));
            calls[who] += 1.0;
            let Some(nominal) = nominal else {
                threads[who].skip();
                continue;
            };
            let weight = threads[who].weigh(window, nominal, call);
            weights[who] += f64::from(weight);
            shortfall += u64::from(nominal - weight);
            changed += u64::from(weight != nominal);
        }
        ([0, 1].map(|who| weights[who] / calls[who]), changed)
    }

    #[test]
    fn a_thread_that_tracing_does_not_slow_is_not_overrated() {
        // With the schedule's weights alone, they would come to 0.875 and 1.5.
        let (ratios, _) = run(|call, is_open| scramble(call) % 10 < if is_open { 3 } else { 2 });
        let is_near = |ratio: &f64| (ratio - 1.0).abs() < 0.03;
        assert!(ratios.iter().all(is_near), "{ratios:?}");
    }

    #[test]
    fn threads_that_take_turns_or_work_in_bursts_keep_their_weights() {
        assert_eq!(run(|call, _| call % 300 < 130).1, 0);
        assert_eq!(run(|call, _| call % 97 == 0 || call % 7919 < 60).1, 0);
    }
}
