//! Holds the probes on libcuda within the budget, by having eBPF report one call in so many.

use crate::budget::Budget;
use crate::clock::SECOND;

/// What every probed call costs, reported or not: a trap at its entry, and one at its return.
const TRAP_SECONDS: f64 = 1.15e-6;
/// What reporting it with its stack adds.
const REPORT_SECONDS: f64 = 4e-6;
/// Reports get this much of the budget even if the traps take it all.
const LEAST_SHARE: f64 = 0.25;
const MAX_WEIGHT: u16 = 1000;
const REVIEW_INTERVAL: u64 = SECOND;

pub struct Throttle {
    /// How many calls a reported one stands for.
    pub weight: u16,
    calls: u64,
    since: u64,
    warned: bool,
}

impl Throttle {
    pub fn new(now: u64) -> Self {
        Self {
            weight: 1,
            calls: 0,
            since: now,
            warned: false,
        }
    }

    pub fn count(&mut self, weight: u16) {
        self.calls += u64::from(weight.max(1));
    }

    /// Returns whether the weight has changed. With no records, the depth of the GPU's queue is
    /// unknown, so every call is taken to delay the job.
    pub fn review(&mut self, budget: Budget, pid: u32, now: u64) -> bool {
        let elapsed = now.saturating_sub(self.since);
        let Some(budget) = budget.share().filter(|_| elapsed >= REVIEW_INTERVAL) else {
            return false;
        };
        let rate = std::mem::take(&mut self.calls) as f64 * SECOND as f64 / elapsed as f64;
        self.since = now;
        let room = (budget - rate * TRAP_SECONDS).max(budget * LEAST_SHARE);
        // A high weight leaves few reports, and so a noisy rate. It therefore at most halves each
        // time.
        let weight = ((rate * REPORT_SECONDS / room).ceil() as u16)
            .clamp((self.weight / 2).max(1), MAX_WEIGHT);
        let overhead = rate * (TRAP_SECONDS + REPORT_SECONDS / f64::from(weight));
        if rate * TRAP_SECONDS > budget && !std::mem::replace(&mut self.warned, true) {
            tracing::warn!(
                "--max-overhead cannot be held for process {pid}: the probes on its libcuda cost \
                 it up to {:.1}%. Start it with the shim (`gpufl env`), or with GPUFL_OPT_OUT=1",
                overhead * 100.0
            );
        }
        std::mem::replace(&mut self.weight, weight) != weight
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn weights(budget: Budget, rates: [u64; 4]) -> [u16; 4] {
        let mut throttle = Throttle::new(0);
        rates.map(|rate| {
            throttle.calls = rate;
            throttle.review(budget, 1, throttle.since + SECOND);
            throttle.weight
        })
    }

    #[test]
    fn the_weight_rises_at_once_and_falls_by_halves() {
        let rates = [1000, 17_000, 0, 0];
        assert_eq!(weights(Budget::Ppm(20_000), rates), [1, 14, 7, 3]);
        assert_eq!(weights(Budget::Off, rates), [1; 4]);
    }
}
