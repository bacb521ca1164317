//! How many calls a thread makes in a given time, from those in a short span.
//!
//! Calls come in bursts, such as one for each step of training. A span with sharp edges holds one burst
//! more or less by chance. So calls count for less towards the edges, which leaves almost no such error
//! in a span of three steps or more.

use std::ops::{Add, Range};

// That of std would load the system's libm into every process.
use libm::log;

/// Calls in a nanosecond.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pace {
    pub tapered: f64,
    /// With sharp edges. The two agree if the calls come evenly.
    pub plain: f64,
}

impl Pace {
    /// Counts a call at `time`, which lies in `span`, and gives what it counts for: one on average.
    pub fn count(&mut self, span: &Range<u64>, time: u64) -> f64 {
        let one = 1.0 / (span.end - span.start) as f64;
        let position = (time - span.start) as f64 * one;
        let taper = 30.0 * (position * (1.0 - position)).powi(2);
        self.tapered += taper * one;
        self.plain += one;
        taper
    }

    /// A rough variance of its logarithm. For calls at random times, that is three times the variance of
    /// the difference between the two counts.
    pub fn variance(&self) -> f64 {
        3.0 * log(self.tapered / self.plain).powi(2)
    }
}

impl Add for Pace {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            tapered: self.tapered + other.tapered,
            plain: self.plain + other.plain,
        }
    }
}
