//! Compares two profiles. A is scaled to B's amount of work, so what is left is the change.

pub mod flame;
pub mod outline;
pub mod side;

use std::collections::BTreeMap;
use std::sync::Arc;

use gpufl_store::Labels;
use serde::Serialize;

use self::side::Side;
use crate::Sample;
use crate::analysis::model::FORMAT_VERSION;
use crate::frames::SourceLine;

/// What values are divided by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Per {
    /// Each kernel against its own earlier mean
    Call,
    /// Each second that a process was traced, from its first event to its last
    Second,
    /// Each time that a range or kernel occurs
    Step,
    /// Each process that has selected work
    Process,
    /// Nothing: the sums as they are
    Total,
}

impl Per {
    /// What follows a figure, as in "+5.0% per step".
    pub fn phrase(self) -> &'static str {
        match self {
            Self::Call => "per call",
            Self::Second => "per second",
            Self::Step => "per step",
            Self::Process => "per process",
            Self::Total => "in total",
        }
    }
}

/// The comparison. These are the JSON diff's fields, so their names are fixed.
#[derive(Debug, Serialize)]
pub struct Comparison<'a> {
    pub format_version: u32,
    pub profile_type: &'static str,
    pub unit: &'static str,
    pub per: Per,
    pub a: &'a Side,
    pub b: &'a Side,
    /// What a threshold tests: 0.2 is 20% more.
    pub change: f64,
    pub measures: Vec<Measure>,
    pub kernels: Vec<Row>,
    pub functions: Vec<Row>,
}

/// One figure for the whole of each side.
#[derive(Debug, Serialize)]
pub struct Measure {
    /// The profile type, `elapsed` (nanoseconds) or `calls`.
    pub of: &'static str,
    pub per: Per,
    pub a: f64,
    pub b: f64,
    pub change: f64,
}

#[derive(Debug, Serialize)]
pub struct Row {
    pub name: Arc<str>,
    pub labels: Labels,
    /// Divided as the comparison's `per` says. A side that does not have it is null.
    pub a: Option<f64>,
    pub b: Option<f64>,
    pub change: Option<f64>,
    /// Its part of the overall change.
    pub impact: f64,
    pub a_count: u64,
    pub b_count: u64,
    pub estimated: bool,
}

/// What some samples of both sides add up to.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pair {
    counts: [u64; 2],
    values: [f64; 2],
    /// What B's value would be, had nothing changed.
    expected: f64,
    estimated: bool,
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
    // Calls are compared within one operation, so that a different mix of them is no change.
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
    crate::analysis::sum_by(cells.into_iter().map(|((key, _), pair)| {
        let scale = match pair.counts {
            [before, after] if per == Per::Call && before.min(after) > 0 => {
                after as f64 / before as f64
            }
            _ => b.divisor(per) / a.divisor(per),
        };
        (
            key,
            Pair {
                expected: pair.values[0] * scale,
                ..pair
            },
        )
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
        let Pair {
            counts: [a_count, b_count],
            values,
            expected,
            estimated,
        } = pair;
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
            estimated,
        })
    };
    let mut rows = Vec::from_iter(pairs.into_iter().filter_map(row));
    rows.sort_by(|a, b| b.impact.abs().total_cmp(&a.impact.abs()));
    rows
}

pub fn compare<'a>(a: &'a Side, b: &'a Side, per: Per) -> Comparison<'a> {
    let kind = a.profile.profile_type;
    let measure = |of, per, a: f64, b: f64| Measure {
        of,
        per,
        a,
        b,
        change: b / a - 1.0,
    };
    let of_profile = |per| {
        let all = pairs([a, b], per, |_| ()).remove(&()).unwrap_or_default();
        measure(
            kind.name(),
            per,
            all.expected / b.divisor(per),
            all.values[1] / b.divisor(per),
        )
    };
    let mut measures = Vec::new();
    if per == Per::Step {
        let periods = a.step_period_ns.zip(b.step_period_ns);
        measures.extend(periods.map(|(a, b)| measure("elapsed", Per::Step, a, b)));
    }
    if !matches!(per, Per::Call | Per::Second) {
        measures.push(of_profile(per));
    }
    measures.extend([of_profile(Per::Call), of_profile(Per::Second)]);
    let tested = measures.iter().filter(|measure| measure.per == per);
    let change = tested
        .map(|measure| measure.change)
        .fold(f64::MIN, f64::max);
    measures.push(measure(
        "calls",
        Per::Second,
        a.calls as f64 / a.seconds,
        b.calls as f64 / b.seconds,
    ));
    Comparison {
        format_version: FORMAT_VERSION,
        profile_type: kind.name(),
        unit: kind.unit(),
        per,
        a,
        b,
        change,
        measures,
        kernels: rows([a, b], per, |sample| sample.operation.clone()),
        functions: rows([a, b], per, |sample| {
            Some(SourceLine::of(sample.stack.frames()).function_only().into())
        }),
    }
}
