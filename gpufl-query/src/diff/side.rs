//! One side of a comparison: its profile, and how much work that stands for.

use std::collections::{BTreeMap, BTreeSet};

use gpufl_store::{ProcessId, ProfileType, Table, range_path};
use regex::Regex;
use serde::Serialize;

use crate::losses::LostWork;
use crate::math::intervals::Span;
use crate::math::sums::{sum_by, total};
use crate::profile::read_checked;
use crate::scan::{Plan, Scan, scan_with};
use crate::selection::is_named;
use crate::source::Source;
use crate::time::readable;
use crate::totals::Tally;
use crate::{Error, Profile, Query, Selection};

/// The names of NVTX ranges that are taken for steps where none is named, best first.
const STEP_RANGES: [&str; 5] = ["train_step", "training_step", "iteration", "step", "iter"];

/// What values are divided by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Per {
    /// Each kernel against its own earlier mean.
    Call,
    /// Each second that a process was traced, from its first event to its last.
    Second,
    /// Each time that a range or kernel occurs.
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

/// What occurs once in each step.
#[derive(Clone, Debug)]
pub enum Step {
    /// An NVTX range of this name.
    Range(String),
    /// A kernel that matches.
    Kernel(Regex),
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
    /// How many processes have selected work.
    pub processes: usize,
    /// The share of its GPU operations that were lost.
    pub lost_share: f64,
    #[serde(skip)]
    pub(super) missing: LostWork,
    /// Why it cannot be held to a threshold: it is damaged, or was cut short.
    #[serde(skip)]
    pub(super) defect: Option<String>,
    /// Up to when aggregates stand in for its raw events.
    #[serde(skip)]
    aggregated: Span,
    #[serde(skip)]
    pub(super) step_period_ns: Option<f64>,
    #[serde(skip)]
    pub(super) profile: Profile,
}

impl Side {
    pub(super) fn read(source: &mut Source, query: &Query) -> Result<Self, Error> {
        let kind = query.profile_type;
        let (profile, scanned) = read_checked(source, query)?;
        let missing = scanned.missing(source, &Plan::for_profile(kind))?;
        let totals = &scanned.totals;
        let processes = BTreeSet::from_iter(totals.profile(kind).map(|(origin, _)| origin.process));
        Ok(Self {
            selection: source.describe(),
            total: total(profile.samples.iter().map(|sample| sample.value)),
            calls: total(profile.samples.iter().map(|sample| sample.count)),
            seconds: active_ns(&scanned).max(1) as f64 / 1e9,
            steps: None,
            processes: processes.len(),
            lost_share: missing.share(),
            missing,
            defect: None,
            aggregated: totals.aggregated,
            step_period_ns: None,
            profile,
        })
    }

    /// Those of [`STEP_RANGES`] that occur more than once, as this side spells them.
    pub(super) fn step_ranges(&self, source: &mut Source) -> Result<Vec<String>, Error> {
        if !self.aggregated.is_empty() {
            return Ok(Vec::new());
        }
        let selection = Selection {
            range: None,
            ..source.selection.clone()
        };
        let ranges = scan_with(source, selection, &Plan::of(Table::Ranges))?
            .totals
            .ranges
            .into_iter();
        let repeated = ranges.filter(|(_, tally)| tally.events() > 1);
        let names = BTreeSet::from_iter(repeated.map(|((_, name, _), _)| source.names.text(name)));
        let spelled = |step| names.iter().find(|name| name.eq_ignore_ascii_case(step));
        let found = STEP_RANGES.into_iter().filter_map(spelled);
        Ok(found.map(|name| name.to_string()).collect())
    }

    /// Counts the steps, ignoring the filters by kernel and by range. Where it can, it gives the time from
    /// the start of the first step to that of the last, which holds only whole steps.
    pub(super) fn count_steps(
        &mut self,
        source: &mut Source,
        step: &Step,
    ) -> Result<Option<Span>, Error> {
        if matches!(step, Step::Range(_)) && !self.aggregated.is_empty() {
            return Err(Error::Usage(format!(
                "the ranges before {} have expired, were left out or are damaged: count steps by --step-kernel, or add --since",
                readable(self.aggregated.end)
            )));
        }

        let (plan, pattern, what) = match step {
            Step::Range(name) => (
                Plan::of(Table::Ranges),
                None,
                format!("range called {name}"),
            ),
            Step::Kernel(pattern) => (
                Plan::for_profile(ProfileType::Launches),
                Some(pattern.clone()),
                format!("kernel that matches {pattern}"),
            ),
        };
        let selection = Selection {
            range: None,
            kernel: pattern,
            ..source.selection.clone()
        };
        let totals = scan_with(source, selection, &plan)?.totals;

        let by_process: BTreeMap<ProcessId, Tally> = match step {
            Step::Kernel(_) => sum_by(
                totals
                    .profile(ProfileType::Launches)
                    .map(|(origin, tally)| (origin.process, tally)),
            ),
            Step::Range(wanted) => sum_by(totals.ranges.iter().filter_map(
                |((process, name, domain), tally)| {
                    let domain = domain
                        .map(|domain| source.names.text(domain))
                        .unwrap_or_default();
                    let range = range_path([(&*domain, &*source.names.text(*name))]);
                    is_named(&range, wanted).then_some((*process, *tally))
                },
            )),
        };
        let steps = total(by_process.values().map(Tally::events));
        if steps == 0 {
            return Err(source.nothing_selected(&what));
        }
        let intervals = steps.saturating_sub(by_process.len() as u64);
        let elapsed_ns = total(by_process.values().map(|tally| tally.starts.ns()));
        // An aggregate gives only the interval in which a step began, which is too coarse.
        let is_known = intervals > 0 && elapsed_ns > 0 && totals.aggregated.is_empty();
        self.step_period_ns = is_known.then(|| elapsed_ns as f64 / intervals as f64);
        self.steps = Some(steps);
        let starts = by_process.values().map(|tally| tally.starts);
        let earliest = |a: Span, b: Span| Span::new(a.start.min(b.start), a.end.min(b.end));
        let is_exact = is_known && !by_process.values().any(|tally| tally.estimated);
        Ok(starts
            .reduce(earliest)
            .filter(|span| is_exact && !span.is_empty()))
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
