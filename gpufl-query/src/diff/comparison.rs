//! Compares two profiles. A is scaled to B's amount of work, so what is left is the change.

use std::collections::BTreeMap;
use std::sync::Arc;

use gpufl_store::{Labels, ProfileType};
use serde::Serialize;

use super::side::{Per, Side};
use crate::frames::SourceLine;
use crate::math::sums::sum_by;
use crate::pytorch::is_communication;
use crate::report::FORMAT_VERSION;
use crate::units::percent;
use crate::{Error, Sample, ShortNames};

/// The comparison. These are the JSON diff's fields, so their names are fixed.
#[derive(Debug, Serialize)]
pub struct Comparison {
    /// The version of the JSON format.
    pub format_version: u32,
    /// What is compared.
    pub profile_type: &'static str,
    /// The unit of its values.
    pub unit: &'static str,
    /// What values are divided by.
    pub per: Per,
    /// The baseline.
    pub a: Side,
    /// The side that is judged.
    pub b: Side,
    /// What a threshold tests: 0.2 is 20% more.
    pub change: f64,
    /// What a comparison of steady steps leaves out.
    pub notes: Vec<String>,
    /// Figures for the whole of each side.
    pub measures: Vec<Measure>,
    /// By operation, with the greatest impact first.
    pub kernels: Vec<Row>,
    /// By the function that launched it, in the same order.
    pub functions: Vec<Row>,
    /// What to show for the operations of both sides.
    #[serde(skip)]
    pub short_names: Arc<ShortNames>,
}

/// One figure for the whole of each side.
#[derive(Debug, Serialize)]
pub struct Measure {
    /// The profile type, `elapsed` (nanoseconds), `compute` (GPU time without collectives) or `calls`.
    pub of: &'static str,
    /// What it is divided by.
    pub per: Per,
    /// Its value in A.
    pub a: f64,
    /// Its value in B.
    pub b: f64,
    /// B's value over A's, less one.
    pub change: f64,
}

/// One kernel or function, on both sides.
#[derive(Debug, Serialize)]
pub struct Row {
    /// Its name.
    pub name: Arc<str>,
    /// The values of the labels that the query is grouped by.
    pub labels: Labels,
    /// Its value in A, divided as the comparison's `per` says, or `None` if A does not have it.
    pub a: Option<f64>,
    /// The same for B.
    pub b: Option<f64>,
    /// B's value over A's, less one.
    pub change: Option<f64>,
    /// Its part of the overall change.
    pub impact: f64,
    /// Its calls in A.
    pub a_count: u64,
    /// Its calls in B.
    pub b_count: u64,
    /// Whether it rests on weighted events or inferred stacks.
    pub estimated: bool,
}

/// What some samples of both sides add up to.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pair {
    counts: [u64; 2],
    /// A's value and B's.
    pub values: [f64; 2],
    /// What B's value would be, had nothing changed.
    pub expected: f64,
    /// Whether it rests on weighted events or inferred stacks.
    pub estimated: bool,
}

impl std::ops::AddAssign for Pair {
    fn add_assign(&mut self, other: Self) {
        for side in 0..2 {
            self.counts[side] = self.counts[side].saturating_add(other.counts[side]);
            self.values[side] += other.values[side];
        }
        self.expected += other.expected;
        self.estimated |= other.estimated;
    }
}

/// Sums both sides by `key`.
fn pairs<K: Ord>([a, b]: [&Side; 2], per: Per, key: impl Fn(&Sample) -> K) -> BTreeMap<K, Pair> {
    // Calls are compared within one operation, so that a different mix of operations shows no change.
    let mut cells = BTreeMap::<_, Pair>::new();
    for (index, side) in [a, b].into_iter().enumerate() {
        for sample in &side.profile.samples {
            let mut pair = Pair {
                estimated: sample.estimated,
                ..Pair::default()
            };
            (pair.counts[index], pair.values[index]) = (sample.count, sample.value as f64);
            *cells
                .entry((key(sample), sample.operation.clone()))
                .or_default() += pair;
        }
    }
    sum_by(cells.into_iter().map(|((key, _), mut pair)| {
        let scale = match pair.counts {
            [before, after] if per == Per::Call && before.min(after) > 0 => {
                after as f64 / before as f64
            }
            _ => b.divisor(per) / a.divisor(per),
        };
        pair.expected = pair.values[0] * scale;
        (key, pair)
    }))
}

fn rows(
    sides @ [a, b]: [&Side; 2],
    per: Per,
    name: impl Fn(&Sample) -> Option<Arc<str>>,
) -> Vec<Row> {
    let pairs = pairs(sides, per, |sample| (name(sample), sample.labels.clone()));
    let whole: f64 = pairs.values().map(|pair| pair.expected).sum();
    let row = |((name, labels), pair): ((Option<Arc<str>>, Labels), Pair)| {
        let ([a_count, b_count], values, expected) = (pair.counts, pair.values, pair.expected);
        let divisor = |side: &Side, count: u64| {
            if per == Per::Call {
                count.max(1) as f64
            } else {
                side.divisor(per)
            }
        };
        let after = (values[1] > 0.0).then(|| values[1] / divisor(b, b_count));
        let before = match after {
            Some(_) => expected / divisor(b, b_count),
            None => values[0] / divisor(a, a_count),
        };
        let before = (before > 0.0).then_some(before);
        let change = before
            .zip(after)
            .map(|(before, after)| after / before - 1.0);
        let impact = (values[1] - expected) / whole;
        Some(Row {
            name: name?,
            labels,
            a: before,
            b: after,
            change,
            impact,
            a_count,
            b_count,
            estimated: pair.estimated,
        })
    };
    let mut rows = Vec::from_iter(pairs.into_iter().filter_map(row));
    rows.sort_by(|a, b| b.impact.abs().total_cmp(&a.impact.abs()));
    rows
}

/// The figures for the whole of each side, and the greatest change among those that are per `per`.
pub fn measures([a, b]: [&Side; 2], per: Per) -> (Vec<Measure>, f64) {
    let kind = a.profile.profile_type;
    let measure = |of, per, a: f64, b: f64| Measure {
        of,
        per,
        a,
        b,
        change: b / a - 1.0,
    };
    let of_pair = |of, per, pair: Pair| {
        let divisor = b.divisor(per);
        measure(of, per, pair.expected / divisor, pair.values[1] / divisor)
    };
    let of_profile = |per| {
        let all = pairs([a, b], per, |_| ()).remove(&()).unwrap_or_default();
        of_pair(kind.name(), per, all)
    };
    let mut measures = Vec::new();
    let mut is_profile_tested = true;
    if let Some((a_ns, b_ns)) = a
        .step_period_ns
        .zip(b.step_period_ns)
        .filter(|_| per == Per::Step)
    {
        measures.push(measure("elapsed", per, a_ns, b_ns));
        // A collective grows when its rank gets faster and waits. What it really costs is in the elapsed time.
        let parts = pairs([a, b], per, |sample| {
            kind == ProfileType::GpuTime
                && sample.operation.as_deref().is_some_and(is_communication)
        });
        if let Some(compute) = parts
            .get(&false)
            .filter(|it| parts.len() > 1 && it.expected > 0.0)
        {
            measures.push(of_pair("compute", per, *compute));
            is_profile_tested = false;
        }
    }
    if !matches!(per, Per::Call | Per::Second) {
        measures.push(of_profile(per));
    }
    measures.extend([of_profile(Per::Call), of_profile(Per::Second)]);
    let is_tested = |it: &&Measure| it.per == per && (is_profile_tested || it.of != kind.name());
    let tested = measures.iter().filter(is_tested);
    let change = tested.map(|it| it.change).fold(f64::MIN, f64::max);
    measures.push(measure(
        "calls",
        Per::Second,
        a.calls as f64 / a.seconds,
        b.calls as f64 / b.seconds,
    ));
    (measures, change)
}

impl Comparison {
    pub(super) fn new(mut a: Side, mut b: Side, per: Per, notes: Vec<String>) -> Self {
        // A kernel must have one name on both sides, and not that of the kernel that it replaced.
        let samples = a.profile.samples.iter().chain(&b.profile.samples);
        let short_names = Arc::new(ShortNames::of(
            samples.filter_map(|it| it.operation.clone()),
        ));
        for sample in a.profile.samples.iter_mut().chain(&mut b.profile.samples) {
            sample.short_names = short_names.clone();
        }
        let (kind, sides) = (a.profile.profile_type, [&a, &b]);
        let (measures, change) = measures(sides, per);
        Self {
            format_version: FORMAT_VERSION,
            profile_type: kind.name(),
            unit: kind.unit(),
            per,
            change,
            notes,
            measures,
            kernels: rows(sides, per, |sample| sample.operation.clone()),
            functions: rows(sides, per, |sample| {
                Some(SourceLine::of(sample.stack.frames()).function_only().into())
            }),
            short_names,
            a,
            b,
        }
    }

    /// Sums the samples of both sides by `key`.
    pub fn sum_by<K: Ord>(&self, key: impl Fn(&Sample) -> K) -> BTreeMap<K, Pair> {
        pairs([&self.a, &self.b], self.per, key)
    }

    /// Whether B is more than `threshold` percent above A. It is an error if so much is missing from
    /// a side that the answer could be wrong.
    pub fn exceeds(&self, threshold: f64) -> Result<bool, Error> {
        let Self { a, b, .. } = self;
        if let Some(defect) = a.defect.as_ref().or(b.defect.as_ref()) {
            return Err(Error::Incomplete(defect.clone()));
        }
        let too_much_lost = |side: &Side| {
            let share = percent(side.lost_share);
            Error::Incomplete(format!(
                "{} lost {share} of its GPU operations",
                side.selection
            ))
        };
        if let Some(side) = [a, b].into_iter().find(|side| side.lost_share > 0.5) {
            return Err(too_much_lost(side));
        }
        // The margin keeps rounding from failing two sides that are the same.
        let exceeds = |change: f64| change > threshold / 100.0 + 1e-9;
        if exceeds(self.change) {
            return Ok(true);
        }
        // Lost work makes B look cheaper, except per call. B passes only if it would with that work.
        let with_lost_work = (1.0 + self.change) * (1.0 - a.lost_share) / (1.0 - b.lost_share);
        if self.per != Per::Call && exceeds(with_lost_work - 1.0) {
            return Err(too_much_lost(b));
        }
        Ok(false)
    }
}
