//! One side of a comparison: its profile, and how much work that stands for.

use std::collections::BTreeSet;

use serde::Serialize;

use super::steps::Counted;
use crate::losses::LostWork;
use crate::math::intervals::Span;
use crate::math::sums::total;
use crate::profile::read_checked;
use crate::scan::{Plan, Scan};
use crate::source::Source;
use crate::{Error, Profile, Query};

/// What values are divided by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Per {
    /// Each kernel against its own earlier mean.
    Call,
    /// Each second that a process was traced, from its first event to its last.
    Second,
    /// Each step of the steady state.
    Step,
    /// Each process that has selected work.
    Process,
    /// Nothing: the sums as they are.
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

/// One side of a comparison.
#[derive(Debug, Serialize)]
pub struct Side {
    /// The directory and the filters.
    pub selection: String,
    /// The sum of its profile.
    pub total: u64,
    /// How many events are in its profile.
    pub calls: u64,
    /// Its active time, summed over its processes, so that one rank compares with many.
    pub seconds: f64,
    /// How many steps it has, if they were counted.
    pub steps: Option<u64>,
    /// Whether these figures are of its steady steps alone.
    pub steady_state: bool,
    /// How many processes have selected work.
    pub processes: usize,
    /// The share of its GPU operations that were lost.
    pub lost_share: f64,
    #[serde(skip)]
    pub(super) missing: LostWork,
    /// Why it cannot be held to a threshold: it is damaged, or was cut short.
    #[serde(skip)]
    pub(super) defect: Option<String>,
    #[serde(skip)]
    pub(super) step_period_ns: Option<f64>,
    #[serde(skip)]
    pub(super) profile: Profile,
}

impl Side {
    /// Reads the time of `steps`, or else all. `missing` is what all of it lost, if that is known.
    pub(super) fn read(
        source: &mut Source,
        query: &Query,
        steps: Option<&Counted>,
        missing: Option<LostWork>,
    ) -> Result<Self, Error> {
        let kind = query.profile_type;
        let plan = Plan {
            during: steps.and_then(|steps| steps.during.clone()),
            ..Plan::for_profile(kind)
        };
        let (profile, scanned) = read_checked(source, query, &plan)?;
        let missing = missing.map_or_else(|| scanned.missing(source, &plan), Ok)?;
        let totals = &scanned.totals;
        let processes = BTreeSet::from_iter(totals.profile(kind).map(|(origin, _)| origin.process));
        Ok(Self {
            selection: source.describe(),
            total: total(profile.samples.iter().map(|sample| sample.value)),
            calls: total(profile.samples.iter().map(|sample| sample.count)),
            seconds: active_ns(&scanned).max(1) as f64 / 1e9,
            steps: steps.map(|steps| steps.steps),
            steady_state: plan.during.is_some(),
            processes: processes.len(),
            lost_share: missing.share(),
            missing,
            defect: source.defect(),
            step_period_ns: steps.and_then(|steps| steps.period_ns),
            profile,
        })
    }

    pub(super) fn divisor(&self, per: Per) -> f64 {
        match per {
            Per::Call => self.calls.max(1) as f64,
            Per::Second => self.seconds,
            Per::Step => self.steps.unwrap_or(1) as f64,
            Per::Process => self.processes as f64,
            Per::Total => 1.0,
        }
    }
}

/// Each process's time from its first event to its last, less the time that it was not traced.
fn active_ns(scanned: &Scan) -> u64 {
    total(scanned.totals.process_spans.iter().map(|(id, span)| {
        let untraced_ns = scanned.coverage.processes.get(id).map_or(0, |covered| {
            let known: Span = span.intersect(covered.span);
            known.ns() - covered.traced.ns_inside(known)
        });
        if untraced_ns < span.ns() {
            span.ns() - untraced_ns
        } else {
            span.ns()
        }
    }))
}
