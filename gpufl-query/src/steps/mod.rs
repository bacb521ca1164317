//! Finds each process's loops and steps, and tells its steady state from the rest of its time.
//!
//! `candidates` lists the loops that the launches suggest, `choose` picks those whose turns are steps,
//! and `cut` finds where each step begins, unless `marks` knows. `whole` drops the steps that were
//! seen in part, `slow` judges the others, and `phases` divides the process's time by the result.

mod candidates;
mod causes;
mod choose;
mod cut;
mod draft;
mod loops;
mod marks;
pub mod model;
mod phases;
mod requests;
mod rests;
mod slow;
mod whole;

use std::cmp::Reverse;
use std::sync::Arc;

use foldhash::HashMap;
use gpufl_store::coverage_state::WINDOW;
use gpufl_store::{ProcessId, ProfileType, Stack, StackId};

use self::candidates::{MIN_STEPS, Program};
use self::causes::{Explainer, Stacks};
use self::marks::Marks;
pub use self::model::{Cause, Loop, LoopKind, Marker, Phase, Stretch};
use crate::Error;
use crate::coverage::ProcessCoverage;
pub use crate::launches::Activity;
use crate::launches::{Kind, Line, Role, Sequence};
use crate::math::intervals::{Span, Spans};
use crate::math::sums::{group_by, ranked, total};
use crate::scan::{Plan, Scan};
use crate::source::{Name, Names, Source};
use crate::totals::Totals;

/// A process with less of the GPU time than this needs no steps of its own.
pub const MINOR_SHARE: f64 = 0.05;

/// The loops and phases of the selected processes.
#[derive(Debug, Default)]
pub struct Steps {
    /// The heaviest first.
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
        let stacks = Stacks::new(stacks);
        let marks = marks::read(source, marker)?;
        for (process, mut sequence) in std::mem::take(&mut scanned.sequences) {
            found.overflowed += usize::from(sequence.has_overflowed);
            let marks = marks.get(&process);
            let covered = scanned.coverage.processes.get(&process);
            let mut states = covered
                .into_iter()
                .flat_map(|covered| covered.states.keys());
            let is_sampled = states.any(|(state, _)| state == WINDOW);
            // Weights outside windows mean that calls are missing all along.
            if sequence.is_weighted && !is_sampled || marker.is_some() && marks.is_none() {
                continue;
            }
            if marks.is_none() {
                sequence.separate_workers();
            }
            let process = Process {
                id: process,
                seen: seen(source, scanned, covered, &sequence),
                explainer: Explainer::new(process, &sequence, &stacks),
                sequence: &sequence,
                is_sampled,
            };
            let loops = process.loops(marks, &source.names);
            let mut phases = process.phases(&loops, marker.is_some());
            phases::cut_by(&mut phases, source.time_range);
            found.phases.extend(phases);
            found.loops.extend(loops);
        }
        found.loops.sort_by_cached_key(|it| Reverse(it.weight_ns()));
        Ok(found)
    }

    pub fn has_steady_state(&self, process: ProcessId) -> bool {
        self.phases.iter().any(|it| it.process == process)
    }

    /// The loops, with those that are the same in several processes of a job together. The heaviest
    /// come first.
    pub fn alike(&self, source: &Source) -> Vec<Vec<&Loop>> {
        let mut seen = HashMap::<_, usize>::default();
        let groups = group_by(self.loops.iter().map(|it| {
            let job = source.catalog.job(it.process);
            let key = (job, it.kind, &it.range, &it.line.function, &it.line.file);
            // Two loops of one process stay apart.
            let rank = seen.entry((it.process, key.clone())).or_default();
            *rank += 1;
            ((key, *rank), it)
        }));
        ranked(groups.into_values(), |alike| {
            total(alike.iter().map(|it| it.weight_ns()))
        })
    }

    /// `plan`, narrowed to the steady state of each process that has one. It is `None` if none has.
    pub fn steady(&self, plan: &Plan, totals: &Totals) -> Option<Plan> {
        let mut during = HashMap::<_, Spans>::default();
        for stretch in self.phases.iter().filter(|it| it.phase == Phase::Steady) {
            during
                .entry(stretch.process)
                .or_default()
                .insert(stretch.span);
        }
        for helper in helpers(totals, |process| during.contains_key(&process)) {
            during.insert(helper, Spans::default());
        }
        (!during.is_empty()).then(|| Plan {
            during: Some(Arc::new(during)),
            launches: false,
            ..plan.clone()
        })
    }
}

/// The processes that do next to nothing, on GPUs where others have a steady state. Left in, they
/// would have those GPUs count as idle all through start-up.
fn helpers(totals: &Totals, is_steady: impl Fn(ProcessId) -> bool) -> Vec<ProcessId> {
    let mut steady_ns = HashMap::<_, f64>::default();
    let mut others = HashMap::<_, HashMap<_, f64>>::default();
    for (origin, tally) in totals.profile(ProfileType::GpuTime) {
        let by_device = match is_steady(origin.process) {
            true => &mut steady_ns,
            false => others.entry(origin.process).or_default(),
        };
        *by_device.entry(origin.device).or_default() += tally.value as f64;
    }
    let is_minor = |(device, ns): (&Option<Name>, &f64)| {
        steady_ns
            .get(device)
            .is_some_and(|all| *ns < all * MINOR_SHARE)
    };
    others.retain(|_, by_device| by_device.iter().all(is_minor));
    others.into_keys().collect()
}

/// One process, as its steps are found.
struct Process<'a> {
    id: ProcessId,
    sequence: &'a Sequence,
    seen: Spans,
    explainer: Explainer<'a>,
    is_sampled: bool,
}

impl Process<'_> {
    fn loops(&self, marks: Option<&Marks>, names: &Names) -> Vec<Loop> {
        let program = Program::new(self.sequence);
        let mut loops = Vec::new();
        for mut draft in loops::find(&program, marks, self.is_sampled) {
            let is_apart = draft.kind.is_timed_alone()
                || self.sequence.is_by_thread
                || rests::remove(&program, &mut draft, &self.explainer);
            whole::keep_whole(&program, &mut draft, &self.seen);
            let is_marked = draft.range.is_some() || marks.is_some_and(|marks| marks.is_named);
            if draft.steps.len() >= if is_marked { 1 } else { MIN_STEPS } {
                let is_plain = |line: &Line| (line.kind, line.role) == (Kind::Kernel, Role::Other);
                let mut slow = slow::judge(&mut draft, &self.explainer, names);
                if self.is_sampled {
                    // Windows cannot show that something happened only once, nor in which step.
                    slow.clear();
                    let stalls = draft.steps.iter_mut().filter(|it| it.phase == Phase::Stall);
                    stalls.for_each(|step| step.phase = Phase::Steady);
                }
                loops.push(Loop {
                    slow,
                    is_apart,
                    is_bare: !is_marked
                        && draft.body.len() == 1
                        && program.lines(&draft.body).all(is_plain),
                    process: self.id,
                    kind: draft.kind,
                    range: draft.range,
                    line: draft.line,
                    steps: draft.steps,
                    is_sampled: self.is_sampled,
                });
            }
        }
        phases::judge_requests(&mut loops);
        loops
    }

    /// It has none if it has no steady state. Loops that hold little of its work do not give it one,
    /// unless the user has named them.
    fn phases(&self, loops: &[Loop], is_named: bool) -> Vec<Stretch> {
        let parts = loops.iter().filter(|it| it.kind != LoopKind::Request);
        let mut steps = parts.flat_map(|it| &it.steps);
        // Tuning and moving weights may take more of the GPU than a short loop does.
        let Sequence {
            launches, lines, ..
        } = self.sequence;
        let work = launches
            .iter()
            .filter(|it| lines[self.sequence.line_of(it)].is_step_work());
        let busy_ns = total(work.map(|launch| launch.busy_ns));
        let is_main = is_named || total(steps.clone().map(|it| it.busy_ns)) >= busy_ns / 2;
        if !is_main || self.is_sampled || !steps.any(|step| step.phase == Phase::Steady) {
            return Vec::new();
        }
        let life = self
            .seen
            .inside(Span::ALL)
            .fold(Span::default(), Span::hull);
        phases::divide(self.id, loops, life, &self.explainer)
    }
}

/// The selected time in which all of a process's work was recorded, and is still there.
fn seen(
    source: &Source,
    scanned: &Scan,
    covered: Option<&ProcessCoverage>,
    sequence: &Sequence,
) -> Spans {
    let work = sequence
        .launches
        .iter()
        .filter(|launch| launch.operations > 0);
    let work = work
        .map(|it| Span::new(it.launched, it.end))
        .fold(Span::default(), Span::hull);
    let Some(covered) = covered else {
        return Spans::from_iter([work]);
    };
    let raw = Span::new(scanned.totals.aggregated.end.min(work.start), i64::MAX);
    // A live store's coverage lags behind its events.
    let lag = Span::new(covered.span.end, work.end).intersect(source.time_range);
    let traced = covered.traced.inside(raw).chain([lag]);
    Spans::from_iter(traced.flat_map(|span| covered.lossy.outside(span)))
}
