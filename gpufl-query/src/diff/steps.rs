//! How many steps each side of a comparison has, and which of its time they are.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashMap;
use gpufl_store::{ProcessId, ProfileType};

use crate::losses::LostWork;
use crate::math::intervals::Spans;
use crate::math::sums::{group_by, median, sum_by, total};
use crate::scan::{Plan, Scan, scan, scan_with};
use crate::source::Source;
use crate::steps::{Loop, LoopKind, MINOR_SHARE, Marker, Phase, Steps};
use crate::time::readable;
use crate::totals::Tally;
use crate::units::duration;
use crate::{Error, Selection};

/// One side, read whole.
pub struct Survey {
    steps: Steps,
    scanned: Scan,
    pub missing: LostWork,
}

/// The steps that a side is divided by.
pub struct Counted {
    pub steps: u64,
    /// The time that a step takes, with its share of any other loops.
    pub period_ns: Option<f64>,
    /// The time of those steps, unless the side must be read whole.
    pub during: Option<Arc<HashMap<ProcessId, Spans>>>,
}

impl Survey {
    pub fn read(source: &mut Source, marker: Option<&Marker>) -> Result<Self, Error> {
        let plan = Plan {
            launches: true,
            ..Plan::for_profile(ProfileType::GpuIdle)
        };
        let mut scanned = scan(source, &plan)?;
        let stacks = source.stacks(Some(&scanned.stack_ids()))?;
        Ok(Self {
            steps: Steps::find(source, &mut scanned, &stacks, marker)?,
            missing: scanned.missing(source, &plan)?,
            scanned,
        })
    }

    pub fn has_ranges(&self) -> bool {
        self.loops().any(|it| it.range.is_some())
    }

    fn has_expired(&self) -> bool {
        !self.scanned.totals.aggregated.is_empty()
    }

    /// The loops that have steady steps, with the most time first.
    fn loops(&self) -> impl Iterator<Item = &Loop> + Clone {
        let loops = self.steps.loops.iter();
        loops.filter(|it| it.kind != LoopKind::Request && it.steady().next().is_some())
    }

    /// The kinds of loop that can stand for the side's work, with the most time first. There are none
    /// unless one job does that work, and all of it in loops. Windows miss long steps, so they count
    /// only `if_sampled`.
    pub fn kinds(&self, source: &Source, if_sampled: bool) -> Vec<LoopKind> {
        let loops = self.loops().filter(|it| match it.is_sampled {
            true => if_sampled,
            false => !it.is_bare && self.steps.has_steady_state(it.process),
        });
        let times = self.scanned.totals.profile(ProfileType::GpuTime);
        let times = sum_by(times.map(|(origin, tally)| (origin.process, tally.value as f64)));
        let least = times.values().sum::<f64>() * MINOR_SHARE;
        let mut major = times
            .iter()
            .filter(|(_, ns)| **ns >= least)
            .map(|(id, _)| *id);
        let jobs = BTreeSet::from_iter(major.clone().map(|id| source.catalog.job(id)));
        let are_in_loops = major.all(|id| loops.clone().any(|it| it.process == id));
        let is_usable = are_in_loops && jobs.len() <= 1 && !self.has_expired();
        let mut kinds = Vec::from_iter(loops.filter(|_| is_usable).map(|it| it.kind));
        kinds.dedup();
        kinds
    }

    /// The steady steps of each process's main loop, which is of `kind` if that is given.
    pub fn count(&self, kind: Option<LoopKind>) -> Option<Counted> {
        let (mut steps, mut during) = (0, HashMap::default());
        for (process, loops) in group_by(self.loops().map(|it| (it.process, it))) {
            let main = loops
                .iter()
                .find(|it| kind.is_none_or(|kind| it.kind == kind));
            // A script may run the same step from two loops, to warm up and then to measure.
            let identity = |it: &Loop| (it.kind, median(it.steady().map(|step| step.operations)));
            let same = loops
                .iter()
                .filter(|it| main.is_some_and(|main| identity(main) == identity(it)));
            steps += same.flat_map(|it| it.steady()).count() as u64;
            let mut spans =
                Vec::from_iter(loops.iter().flat_map(|it| it.steady()).map(|it| it.span));
            spans.sort_unstable();
            during.insert(process, Spans::from_iter(spans));
        }
        let ns = total(
            self.loops()
                .flat_map(Loop::steady)
                .map(|step| step.span.ns()),
        );
        (steps > 0).then(|| Counted {
            steps,
            period_ns: Some(ns as f64 / steps as f64).filter(|ns| *ns > 0.0),
            during: Some(Arc::new(during)),
        })
    }

    /// The steps that the user has named.
    pub fn count_marked(&self, source: &mut Source, marker: &Marker) -> Result<Counted, Error> {
        let is_sampled = self.steps.loops.iter().any(|it| it.is_sampled);
        let pattern = match marker {
            Marker::Kernel(pattern) => pattern,
            Marker::Range(_) if self.has_expired() => {
                return Err(Error::Usage(format!(
                    "the ranges before {} have expired, were left out or are damaged: count steps by --step-kernel, or add --since",
                    readable(self.scanned.totals.aggregated.end)
                )));
            }
            Marker::Range(name) => {
                let what = format!("range called {name} that holds a whole step");
                return self
                    .count(None)
                    .ok_or_else(|| source.nothing_selected(&what));
            }
        };
        // Weights and aggregates count a kernel where no single steps can be told apart.
        let found = self
            .count(None)
            .filter(|_| !is_sampled && !self.has_expired());
        let plan = Plan {
            during: found.as_ref().and_then(|found| found.during.clone()),
            ..Plan::for_profile(ProfileType::Launches)
        };
        let selection = Selection {
            range: None,
            kernel: Some(pattern.clone()),
            ..source.selection.clone()
        };
        let totals = scan_with(source, selection, &plan)?.totals;
        let launches = totals.profile(ProfileType::Launches);
        let launches = sum_by(launches.map(|(origin, tally)| (origin.process, tally)));
        let steps = total(launches.values().map(Tally::events));
        if steps == 0 {
            return Err(source.nothing_selected(&format!("kernel that matches {pattern}")));
        }
        let (ns, turns) = match &found {
            Some(found) => (found.period_ns.unwrap_or(0.0) * found.steps as f64, steps),
            // An aggregate gives only the interval in which a step began, which is too coarse.
            None if self.has_expired() => (0.0, 0),
            None => (
                total(launches.values().map(|tally| tally.starts.ns())) as f64,
                steps.saturating_sub(launches.len() as u64),
            ),
        };
        Ok(Counted {
            steps,
            period_ns: (ns > 0.0 && turns > 0).then(|| ns / turns as f64),
            during: plan.during,
        })
    }

    /// The names of all its operations.
    pub fn operations(&self, source: &Source) -> BTreeSet<Arc<str>> {
        let work = self.scanned.totals.profile(ProfileType::GpuTime);
        work.filter_map(|(origin, _)| Some(source.text(origin.operation?)))
            .collect()
    }

    /// What a comparison of steady steps does not see of this side, which is called `side`.
    pub fn left_out(&self, side: &str) -> Option<String> {
        if self.steps.loops.iter().any(|it| it.is_sampled) {
            return Some(format!(
                "{side} was traced in windows, so only the steps that fitted in one are compared."
            ));
        }
        let phases = &self.steps.phases;
        let processes = phases.chunk_by(|a, b| a.process == b.process).count() as f64;
        let names = [
            (Phase::StartUp, "start-up"),
            (Phase::Compiling, "compiling"),
            (Phase::Stall, "stalls"),
        ];
        let parts = Vec::from_iter(names.into_iter().filter_map(|(phase, name)| {
            let ns = total(
                phases
                    .iter()
                    .filter(|it| it.phase == phase)
                    .map(|it| it.span.ns()),
            );
            (ns > 0).then(|| format!("{} of {name}", duration(ns as f64 / processes)))
        }));
        (!parts.is_empty()).then(|| format!("Left out of {side}: {}.", parts.join(", ")))
    }
}
