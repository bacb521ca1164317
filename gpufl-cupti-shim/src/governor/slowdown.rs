//! How much tracing slows each thread, from its calls in two equal times: before a window, and in it.
//!
//! A thread that launches as fast as it can is slowed, and one that keeps its own pace is not. So each
//! has its own factor. Threads that no earlier window saw share one, since some live for only moments.

// Those of std would load the system's libm into every process.
use libm::{exp, log};

use crate::{Map, new_map};

/// How far a logarithm of a factor is expected to lie from its prior guess.
const PRIOR_SPREAD: f64 = 0.3;
/// The least spread that one window's reading is taken to have.
const READING_SPREAD: f64 = 0.1;
/// How much of the past is kept at each reading.
const KEPT: f64 = 0.95;
/// A thread is forgotten after this many windows without it.
const MAX_ABSENCES: u32 = 8;

/// One thread's calls.
#[derive(Clone, Copy, Debug, Default)]
pub struct Calls {
    pub untraced: u32,
    pub traced: u32,
}

impl std::iter::Sum for Calls {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |sum, calls| Self {
            untraced: sum.untraced.saturating_add(calls.untraced),
            traced: sum.traced.saturating_add(calls.traced),
        })
    }
}

/// Readings of the logarithm of untraced calls over traced ones. In logarithms, a burst of calls before
/// a window and a burst in one cancel out.
#[derive(Clone, Copy, Default)]
struct Readings {
    count: f64,
    sum: f64,
    squares: f64,
}

impl Readings {
    fn add(&mut self, calls: Calls) {
        if calls.untraced != 0 && calls.traced != 0 {
            let reading = log(f64::from(calls.untraced) / f64::from(calls.traced));
            self.count = self.count * KEPT + 1.0;
            self.sum = self.sum * KEPT + reading;
            self.squares = self.squares * KEPT + reading * reading;
        }
    }

    /// The mean, and its variance. A few readings that agree may still be chance, the more so if they
    /// are large.
    fn mean(&self) -> Option<(f64, f64)> {
        let mean = (self.count > 0.0).then(|| self.sum / self.count)?;
        let assumed = READING_SPREAD.powi(2) + (mean / 2.0).powi(2);
        let deviations = self.squares - self.sum * mean + assumed;
        Some((mean, deviations / self.count.powi(2)))
    }

    /// Moves from `prior` towards the mean, as far as the readings can be trusted.
    fn estimate(&self, prior: f64) -> f64 {
        self.mean().map_or(prior, |(mean, variance)| {
            prior + (mean - prior) / (1.0 + variance / PRIOR_SPREAD.powi(2))
        })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Factors {
    known_threads: Map<u64, f64>,
    new_threads: f64,
}

impl Factors {
    pub fn of(&self, thread: u64) -> f64 {
        *self.known_threads.get(&thread).unwrap_or(&self.new_threads)
    }
}

pub struct Slowdowns {
    all: Readings,
    new_threads: Readings,
    /// With how many windows in a row each has been absent from.
    known_threads: Map<u64, (Readings, u32)>,
}

impl Default for Slowdowns {
    fn default() -> Self {
        Self {
            all: Readings::default(),
            new_threads: Readings::default(),
            known_threads: new_map(),
        }
    }
}

impl Slowdowns {
    pub fn learn(&mut self, calls: &Map<u64, Calls>) {
        self.all.add(calls.values().copied().sum());
        let new = (calls.iter()).filter(|(thread, _)| !self.known_threads.contains_key(thread));
        self.new_threads.add(new.map(|(_, calls)| *calls).sum());
        self.known_threads.retain(|_, (_, absences)| {
            *absences += 1;
            *absences <= MAX_ABSENCES
        });
        for (&thread, &calls) in calls {
            let (readings, absences) = self.known_threads.entry(thread).or_default();
            readings.add(calls);
            *absences = 0;
        }
    }

    pub fn factors(&self) -> Factors {
        let all = self.all.estimate(0.0);
        let factor = |readings: &Readings| exp(readings.estimate(all));
        let known = self.known_threads.iter();
        Factors {
            known_threads: (known.map(|(&thread, (own, _))| (thread, factor(own)))).collect(),
            new_threads: factor(&self.new_threads),
        }
    }

    /// The whole job's factor, and one standard error more.
    pub fn high_estimate(&self) -> Option<f64> {
        (self.all.mean()).map(|(mean, variance)| exp(mean + variance.sqrt()))
    }
}
