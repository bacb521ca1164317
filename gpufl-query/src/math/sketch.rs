//! Quantiles of a stream of durations, in bounded memory.

use serde::Serialize;

/// Each power of two has 2^BITS buckets, so a quantile is within 0.8% of the true one.
const BITS: u32 = 6;

/// A weighted histogram with logarithmic buckets. It stores only the buckets between its least and
/// greatest value, so a kernel whose durations are alike costs a few hundred bytes.
#[derive(Clone, Debug, Default)]
pub struct Sketch {
    first: usize,
    buckets: Vec<f64>,
    min: u64,
    max: u64,
}

fn bucket(value: u64) -> usize {
    let shift = (u64::BITS - value.leading_zeros()).saturating_sub(BITS + 1);
    ((u64::from(shift) << BITS) + (value >> shift)) as usize
}

fn middle(bucket: usize) -> u64 {
    let shift = (bucket as u64 >> BITS).saturating_sub(1);
    ((bucket as u64 - (shift << BITS)) << shift) + ((1 << shift) >> 1)
}

impl Sketch {
    /// Counts `value`, `weight` times.
    #[inline]
    pub fn add(&mut self, value: u64, weight: f64) {
        let index = bucket(value);
        if index.wrapping_sub(self.first) >= self.buckets.len() {
            self.grow(index, value);
        }
        self.buckets[index - self.first] += weight;
        self.min = self.min.min(value);
        self.max = self.max.max(value);
    }

    #[cold]
    fn grow(&mut self, index: usize, value: u64) {
        if self.buckets.is_empty() {
            (self.first, self.min) = (index, value);
        }
        if index < self.first {
            self.buckets
                .splice(..0, std::iter::repeat_n(0.0, self.first - index));
            self.first = index;
        } else if index - self.first >= self.buckets.len() {
            self.buckets.resize(index - self.first + 1, 0.0);
        }
    }

    /// Adds everything that `other` has counted.
    pub fn merge(&mut self, other: &Self) {
        let Some((min, max)) = other.extremes() else {
            return;
        };
        self.add(min, 0.0);
        self.add(max, 0.0);
        let mine = &mut self.buckets[other.first - self.first..];
        for (sum, weight) in mine.iter_mut().zip(&other.buckets) {
            *sum += weight;
        }
    }

    /// The exact least and greatest values.
    pub fn extremes(&self) -> Option<(u64, u64)> {
        (!self.buckets.is_empty()).then_some((self.min, self.max))
    }

    /// The least value with at least the share `q` of the weight at or below it.
    pub fn quantile(&self, q: f64) -> Option<u64> {
        let rank = q * self.buckets.iter().sum::<f64>();
        let mut seen = 0.0;
        let index = self.buckets.iter().position(|weight| {
            seen += weight;
            seen >= rank
        })?;
        Some(middle(self.first + index).clamp(self.min, self.max))
    }
}

/// The spread of some durations. The extremes are exact, and the rest within 0.8%.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Quantiles {
    /// The shortest.
    pub min_ns: u64,
    /// The 50th percentile.
    pub median_ns: u64,
    /// The 90th percentile.
    pub p90_ns: u64,
    /// The 99th percentile.
    pub p99_ns: u64,
    /// The longest.
    pub max_ns: u64,
}

impl Quantiles {
    pub(crate) fn of(sketch: &Sketch) -> Option<Self> {
        let (min_ns, max_ns) = sketch.extremes()?;
        let [median_ns, p90_ns, p99_ns] =
            [0.5, 0.9, 0.99].map(|q| sketch.quantile(q).unwrap_or(max_ns));
        Some(Self {
            min_ns,
            median_ns,
            p90_ns,
            p99_ns,
            max_ns,
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn weights_move_the_median() {
        let mut sketch = Sketch::default();
        assert_eq!(sketch.quantile(0.5), None);
        sketch.add(10, 1.0);
        sketch.add(20, 1.0);
        sketch.add(100, 3.0);
        assert_eq!(sketch.quantile(0.5), Some(100));
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn merged_quantiles_are_within_the_bound(
            raw in prop::collection::vec((any::<u64>(), 0u32..64), 1..200),
            q in 0.01f64..1.0,
        ) {
            let mut values: Vec<u64> = raw.iter().map(|(value, shift)| value >> shift).collect();
            let mut halves = [Sketch::default(), Sketch::default()];
            for (index, value) in values.iter().enumerate() {
                halves[index % 2].add(*value, 1.0);
            }
            let [mut sketch, other] = halves;
            sketch.merge(&other);
            values.sort_unstable();
            let exact = values[(q * values.len() as f64).ceil() as usize - 1];
            prop_assert!(sketch.quantile(q).unwrap().abs_diff(exact) <= exact / 128);
            prop_assert_eq!(sketch.extremes(), Some((values[0], values[values.len() - 1])));
        }
    }
}
