//! Finds each process's loops and steps, and tells its steady state from the rest of its time.
//!
//! `candidates` lists the loops that the launches suggest, `choose` picks those whose turns are steps,
//! and `cut` finds where each step begins, unless `marks` knows. `whole` drops the steps that were
//! seen in part, `slow` judges the others, and `phases` divides the process's time by the result.

mod candidates;
mod causes;
mod choose;
mod cut;
mod loops;
mod marks;
pub mod model;
mod phases;
mod requests;
mod slow;
mod whole;

use std::cmp::Reverse;
use std::sync::Arc;

use foldhash::HashMap;
use gpufl_store::{ProcessId, Stack, StackId};

use self::candidates::{MIN_STEPS, Program};
use self::causes::Explainer;
pub use self::model::{Cause, Loop, LoopKind, Marker, Phase, Stretch};
use crate::Error;
pub use crate::launches::Activity;
use crate::launches::Sequence;
use crate::math::intervals::{Span, Spans};
use crate::math::sums::{group_by, ranked, total};
use crate::scan::{Plan, Scan};
use crate::source::Source;

/// The loops and phases of the selected processes.
#[derive(Debug, Default)]
pub struct Steps {
    /// With the most time first.
    pub loops: Vec<Loop>,
    /// By process, in order of time. A process has none if it has no steady state.
    pub phases: Vec<Stretch>,
    /// How many processes launched too much for their steps to be found.
    pub overflowed: usize,
}

impl Steps {
    /// Takes the launches out of a scan whose plan asked for them.
    pub fn find(
        source: &Source,
        scanned: &mut Scan,
        stacks: &HashMap<StackId, Stack>,
        marker: Option<&Marker>,
    ) -> Result<Self, Error> {
        let mut found = Self::default();
        let marks = marks::read(source, marker)?;
        for (process, sequence) in std::mem::take(&mut scanned.sequences) {
            found.overflowed += usize::from(sequence.has_overflowed);
            let seen = seen(source, scanned, process, &sequence);
            let program = Program::new(&sequence);
            let explainer = Explainer::new(process, &sequence, stacks);
            let is_sampled = sequence.is_weighted;
            let mut loops = Vec::new();
            for mut draft in loops::find(&program, marker, marks.get(&process), &source.names) {
                whole::keep_whole(&program, &mut draft, &seen);
                let is_marked = marker.is_some() || draft.range.is_some();
                if draft.steps.len() >= if is_marked { 1 } else { MIN_STEPS } {
                    loops.push(Loop {
                        slow: slow::judge(&mut draft, &explainer, &source.names),
                        process,
                        kind: draft.kind,
                        range: draft.range,
                        line: draft.line,
                        steps: draft.steps,
                        is_sampled,
                    });
                }
            }
            // Loops that hold little of the work do not say what the process is there for.
            let parts = loops.iter().filter(|it| it.kind != LoopKind::Request);
            let steps = parts.flat_map(|it| &it.steps);
            let busy_ns = total(sequence.launches.iter().map(|launch| launch.busy_ns));
            let is_main =
                marker.is_some() || total(steps.clone().map(|it| it.busy_ns)) >= busy_ns / 2;
            if is_main && !is_sampled && steps.clone().any(|step| step.phase == Phase::Steady) {
                let life = seen.inside(Span::ALL).fold(Span::default(), Span::hull);
                found
                    .phases
                    .extend(phases::divide(process, &loops, life, &explainer));
            }
            found.loops.extend(loops);
        }
        found.loops.sort_by_cached_key(|it| Reverse(it.total_ns()));
        Ok(found)
    }

    /// The loops, with those that are the same in several processes of a job together. The most time
    /// comes first.
    pub fn alike(&self, source: &Source) -> Vec<Vec<&Loop>> {
        let mut seen = HashMap::<_, usize>::default();
        let groups = group_by(self.loops.iter().map(|it| {
            let label = |key| source.catalog.process_label(it.process, key);
            let job = ["job_id", "service_name", "process"]
                .into_iter()
                .find_map(label);
            let key = (job, it.kind, &it.range, &it.line.function, &it.line.file);
            // Two loops of one process stay apart.
            let rank = seen.entry((it.process, key.clone())).or_default();
            *rank += 1;
            ((key, *rank), it)
        }));
        ranked(groups.into_values(), |alike| {
            total(alike.iter().map(|it| it.total_ns()))
        })
    }

    /// `plan`, narrowed to the steady state of each process that has one. It is `None` if none has.
    pub fn steady(&self, plan: &Plan) -> Option<Plan> {
        let mut during = HashMap::<_, Spans>::default();
        for stretch in self.phases.iter().filter(|it| it.phase == Phase::Steady) {
            during
                .entry(stretch.process)
                .or_default()
                .insert(stretch.span);
        }
        (!during.is_empty()).then(|| Plan {
            during: Some(Arc::new(during)),
            launches: false,
            ..plan.clone()
        })
    }
}

/// The selected time in which all of a process's work was recorded.
fn seen(source: &Source, scanned: &Scan, process: ProcessId, sequence: &Sequence) -> Spans {
    let work = sequence
        .launches
        .iter()
        .filter(|launch| launch.operations > 0);
    let work = work
        .map(|it| Span::new(it.launched, it.end))
        .fold(Span::default(), Span::hull);
    let Some(covered) = scanned.coverage.processes.get(&process) else {
        return Spans::from_iter([work]);
    };
    // A live store's coverage lags behind its events.
    let lag = Span::new(covered.span.end, work.end).intersect(source.time_range);
    let traced = covered.traced.inside(Span::ALL).chain([lag]);
    Spans::from_iter(traced.flat_map(|span| covered.lossy.outside(span)))
}
