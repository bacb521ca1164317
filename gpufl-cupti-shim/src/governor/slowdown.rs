//! How much tracing slows each thread, from its pace before a window and in it.
//!
//! A thread that launches as fast as it can is slowed, and one that keeps its own pace is not. So each
//! has its own factor. Threads that no earlier window saw share one, since some live for only moments.

// Those of std would load the system's libm into every process.
use libm::{exp, log};

use super::pace::Pace;
use crate::{Map, new_map};

/// How far a logarithm of a factor is expected to lie from its prior guess.
const PRIOR_SPREAD: f64 = 0.3;
/// The least spread that one window's reading is taken to have.
const READING_SPREAD: f64 = 0.03;
/// What a thread loses while it is counted, over what it loses while it is traced. Nothing can measure it
/// in a job, where only callbacks show the calls. A loop of launches and launch-bound training both lose
/// about this, on slow hosts and fast ones.
pub const COUNTING_SHARE: f64 = 0.35;
/// The most that counting takes, over a thread's time in the driver, which is what it takes in PyTorch's
/// training and decoding. It bounds that share where tracing costs the GPU and not the host, as with graphs.
const MOST_COUNTING: f64 = 0.37;
/// How much of the past is kept at each reading.
const KEPT: f64 = 0.95;
/// A thread is forgotten after this many windows without it.
const MAX_ABSENCES: u32 = 8;

/// One thread's calls.
#[derive(Clone, Copy, Debug, Default)]
pub struct Calls {
    pub counted: Pace,
    pub traced: Pace,
    /// The share of its time that it spent in the driver while it was counted, apart from waits.
    pub in_driver: f64,
}

impl Calls {
    fn has_both(&self) -> bool {
        self.counted.tapered > 0.0 && self.traced.tapered > 0.0
    }
}

/// Readings of the logarithm of the untraced pace over the traced one. In logarithms, a burst of calls
/// before a window and a burst in one cancel out.
#[derive(Clone, Copy, Default)]
struct Readings {
    count: f64,
    sum: f64,
    squares: f64,
    /// The sum of the readings' own variances.
    variances: f64,
    /// The sum of the shares of a thread's time that it spent in the driver.
    in_driver: f64,
}

impl Readings {
    /// Adds one reading for these threads together.
    fn add<'a>(&mut self, threads: impl IntoIterator<Item = &'a Calls>) {
        let mut all = Calls::default();
        for thread in threads {
            (all.counted, all.traced) = (all.counted + thread.counted, all.traced + thread.traced);
            all.in_driver += thread.counted.tapered * thread.in_driver;
        }
        if all.has_both() {
            let reading = log(all.counted.tapered / all.traced.tapered);
            self.count = self.count * KEPT + 1.0;
            self.sum = self.sum * KEPT + reading;
            self.squares = self.squares * KEPT + reading * reading;
            self.variances = self.variances * KEPT + all.counted.variance() + all.traced.variance();
            self.in_driver = self.in_driver * KEPT + all.in_driver / all.counted.tapered;
        }
    }

    /// The mean, and its variance. A few readings that agree may still be chance, if their calls came
    /// unevenly.
    fn mean(&self) -> Option<(f64, f64)> {
        let mean = (self.count > 0.0).then(|| self.sum / self.count)?;
        let assumed = READING_SPREAD.powi(2) + self.variances / self.count;
        let deviations = self.squares - self.sum * mean + assumed;
        // The counted pace over the untraced one.
        let counted = (1.0 - COUNTING_SHARE) / (1.0 - COUNTING_SHARE / exp(mean.max(0.0)));
        let counted = counted.max(1.0 - MOST_COUNTING * self.in_driver / self.count);
        Some((mean - log(counted), deviations / self.count.powi(2)))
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
    /// From one window alone.
    pub fn from_calls(calls: &Map<u64, Calls>) -> Self {
        let mut slowdowns = Slowdowns::default();
        slowdowns.learn(calls);
        slowdowns.factors()
    }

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
        self.all.add(calls.values());
        // At first every thread is unknown, but one that lasted through the session is not short-lived.
        let is_new = |(thread, calls): &(&u64, &Calls)| match self.known_threads.is_empty() {
            true => !calls.has_both(),
            false => !self.known_threads.contains_key(thread),
        };
        (self.new_threads).add(calls.iter().filter(is_new).map(|(_, calls)| calls));
        self.known_threads.retain(|_, (_, absences)| {
            *absences += 1;
            *absences <= MAX_ABSENCES
        });
        for (&thread, calls) in calls {
            let (readings, absences) = self.known_threads.entry(thread).or_default();
            readings.add([calls]);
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
