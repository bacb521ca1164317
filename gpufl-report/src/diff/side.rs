//! One side of a comparison: its profile, and how much work that stands for.

use std::collections::{BTreeMap, BTreeSet};

use gpufl_store::{ProcessId, ProfileType, Table, range_path};
use regex::Regex;
use serde::Serialize;

use super::Per;
use crate::analysis::{sum_by, total};
use crate::gather::losses::Missing;
use crate::gather::{Plan, Tally, gather};
use crate::math::intervals::Span;
use crate::profile::Reading;
use crate::selection::is_called;
use crate::source::Source;
use crate::words::time::readable;
use crate::{Error, Profile, Query};

/// The names of NVTX ranges that are taken for steps where none is named, best first.
const STEP_RANGES: [&str; 5] = ["train_step", "training_step", "iteration", "step", "iter"];

/// What occurs once in each step.
#[derive(Clone, Debug)]
pub enum Step {
    Range(String),
    Kernel(Regex),
}

#[derive(Debug, Serialize)]
pub struct Side {
    /// The directory and the filters.
    pub selection: String,
    pub total: u64,
    pub calls: u64,
    /// Summed over its processes, so that one rank compares with many.
    pub seconds: f64,
    pub steps: Option<u64>,
    pub processes: usize,
    /// The share of its GPU operations that were lost.
    pub lost_share: f64,
    #[serde(skip)]
    pub missing: Missing,
    /// Up to when aggregates stand in for its raw events.
    #[serde(skip)]
    aggregated: Span,
    #[serde(skip)]
    pub step_period_ns: Option<f64>,
    #[serde(skip)]
    pub profile: Profile,
}

impl Side {
    pub fn read(source: &mut Source, query: &Query) -> Result<Self, Error> {
        let kind = query.profile_type;
        let plan = Plan::for_profile(kind);
        let reading = Reading::new(source, plan.clone(), &query.group_by)?;
        let profile = reading.profile(source, kind, query.frames, &query.group_by);
        if profile.samples.is_empty() {
            return Err(source.nothing_selected(kind.name()));
        }
        let missing = reading.gathered.missing(source, &plan)?;
        let totals = &reading.gathered.totals;
        let processes = BTreeSet::from_iter(totals.profile(kind).map(|(origin, _)| origin.process));
        Ok(Self {
            selection: source.describe(),
            total: total(profile.samples.iter().map(|sample| sample.value)),
            calls: total(profile.samples.iter().map(|sample| sample.count)),
            seconds: active_ns(&reading).max(1) as f64 / 1e9,
            steps: None,
            processes: processes.len(),
            lost_share: missing.share(),
            missing,
            aggregated: totals.aggregated,
            step_period_ns: None,
            profile,
        })
    }

    /// Those of [`STEP_RANGES`] that occur more than once, as they are spelled here.
    pub fn step_ranges(&self, source: &mut Source) -> Result<Vec<String>, Error> {
        if !self.aggregated.is_empty() {
            return Ok(Vec::new());
        }
        let range = source.selection.range.take();
        let gathered = gather(source, &Plan::of(Table::Ranges));
        source.selection.range = range;
        let ranges = gathered?.totals.ranges.into_iter();
        let repeated = ranges.filter(|(_, tally)| tally.events() > 1);
        let names = BTreeSet::from_iter(repeated.map(|((_, name, _), _)| source.names.text(name)));
        let spelled = |step| names.iter().find(|name| name.eq_ignore_ascii_case(step));
        let found = STEP_RANGES.into_iter().filter_map(spelled);
        Ok(found.map(|name| name.to_string()).collect())
    }

    /// Steps are counted whatever --kernel and --range select.
    pub fn count_steps(&mut self, source: &mut Source, step: &Step) -> Result<(), Error> {
        if matches!(step, Step::Range(_)) && !self.aggregated.is_empty() {
            return Err(Error::Usage(format!(
                "the ranges before {} have expired, were left out or are damaged: count steps by --step-kernel, or add --since",
                readable(self.aggregated.end)
            )));
        }
        let selection = source.selection.clone();
        source.selection.range = None;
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
        source.selection.kernel = pattern;
        let totals = gather(source, &plan)?.totals;
        source.selection = selection;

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
                    is_called(&range, wanted).then_some((*process, *tally))
                },
            )),
        };
        let steps = total(by_process.values().map(Tally::events));
        if steps == 0 {
            return Err(source.nothing_selected(&what));
        }
        let intervals = steps.saturating_sub(by_process.len() as u64);
        let elapsed_ns = total(by_process.values().map(|tally| tally.starts.ns()));
        // Aggregates know when a step began only to the interval.
        let is_known = intervals > 0 && elapsed_ns > 0 && totals.aggregated.is_empty();
        self.step_period_ns = is_known.then(|| elapsed_ns as f64 / intervals as f64);
        self.steps = Some(steps);
        Ok(())
    }

    pub fn divisor(&self, per: Per) -> f64 {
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
fn active_ns(reading: &Reading) -> u64 {
    let gathered = &reading.gathered;
    total(gathered.totals.process_spans.iter().map(|(id, span)| {
        let untraced_ns = gathered.coverage.processes.get(id).map_or(0, |covered| {
            let known: Span = span.within(covered.span);
            known.ns() - covered.traced.ns_inside(known)
        });
        if untraced_ns < span.ns() {
            span.ns() - untraced_ns
        } else {
            span.ns()
        }
    }))
}
