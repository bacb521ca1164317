//! Finds a loop's slow steps, and decides which steps are its steady state.

use std::collections::BTreeSet;

use super::causes::{Explainer, beyond};
use super::draft::Draft;
use super::model::{LoopKind, Phase, SlowStep};
use crate::launches::Activity;
use crate::math::sums::{group_by, median, ranked};
use crate::pytorch::is_communication;
use crate::source::Names;

/// A step is slow if it exceeds the median by half, by this much, and by several times the spread.
const MIN_EXCESS_NS: u64 = 1_000_000;
const MIN_DEVIATIONS: u64 = 5;
/// Only the slowest are explained. Where there are more, being slow is a part of the steady state.
const MAX_SLOW: usize = 1000;
/// How many usual steps a slow one is compared with.
const BASELINE_STEPS: usize = 8;
/// A stall that comes back this often is no accident.
const MIN_RETURNS: usize = 3;
/// More slow steps in a row than this are a change of pace, and not one event.
const MAX_EVENT_STEPS: usize = 4;

/// Gives each step its phase, and returns the slow ones.
pub fn judge(draft: &mut Draft, explainer: &Explainer, names: &Names) -> Vec<SlowStep> {
    keep_checkpoints_whole(draft, explainer);
    let mut slow = find(draft, explainer);
    mark_compiling(draft, &mut slow, explainer);
    mark_warm_up(draft, &slow);

    let periodic = periodic(
        &Vec::from_iter(slow.iter().map(|it| it.index)),
        draft.steps.len(),
    );
    let later = slow.iter_mut();
    let later = later.filter(|it| !it.recurs && draft.steps[it.index].phase == Phase::Steady);
    let by_cause = group_by(later.map(|step| {
        let cause = step.causes.first();
        (cause.map(|it| (it.is_idle, it.line.clone())), step)
    }));
    for steps in by_cause.into_values() {
        let indices = Vec::from_iter(steps.iter().map(|step| step.index));
        let recurs = events(&indices) >= MIN_RETURNS || indices.len() > MAX_EVENT_STEPS;
        for step in steps {
            // More work on the GPU is still work. A collective is long when it waits for a rank.
            let is_held_up = step.causes.first().is_some_and(|cause| {
                cause.is_idle
                    || cause.activity == Some(Activity::Checkpointing)
                    || (cause.origin.operation).is_some_and(|it| is_communication(&names.text(it)))
            });
            step.recurs = recurs || periodic.contains(&step.index);
            if is_held_up && !step.recurs {
                draft.steps[step.index].phase = Phase::Stall;
            }
        }
    }
    slow
}

/// Writing a checkpoint goes on after its last copy. That time belongs to the step that saved.
fn keep_checkpoints_whole(draft: &mut Draft, explainer: &Explainer) {
    for at in 1..draft.steps.len() {
        let (before, span) = (draft.steps[at - 1].span, draft.steps[at].span);
        if before.end == span.start {
            let ns = explainer.at_start(span, Activity::Checkpointing);
            let edge = span.start.saturating_add_unsigned(ns).min(span.end);
            (draft.steps[at - 1].span.end, draft.steps[at].span.start) = (edge, edge);
        }
    }
}

/// How many stretches of neighbours these steps make.
fn events(indices: &[usize]) -> usize {
    indices.chunk_by(|a, b| a + 1 == *b).count()
}

/// The steps among `slow`, which is in order, that come twice or more at a fixed interval through
/// the whole loop. Samples may find each at another line, yet they are the same event.
fn periodic(slow: &[usize], count: usize) -> BTreeSet<usize> {
    let mut found = BTreeSet::new();
    // An epoch's start slows its first step, and its end slows the last.
    for (first, period) in slow
        .iter()
        .flat_map(|first| [(*first, *first), (*first, first + 1)])
    {
        let series = (first..count - 1).step_by(period.max(1));
        if period > MAX_EVENT_STEPS
            && series.len() > 1
            && series.clone().all(|at| slow.binary_search(&at).is_ok())
        {
            found.extend(series);
        }
    }
    found
}

fn compiles(draft: &Draft, index: usize, explainer: &Explainer) -> bool {
    let span = draft.steps[index].span;
    explainer.compiling(span).0 >= MIN_EXCESS_NS.max(span.ns() / 4)
}

/// Compiling is outside the steady state, unless the job is still at it near its end.
fn mark_compiling(draft: &mut Draft, slow: &mut [SlowStep], explainer: &Explainer) {
    let slow = slow
        .iter_mut()
        .filter(|it| compiles(draft, it.index, explainer));
    let slow = Vec::from_iter(slow);
    let (indices, count) = (
        Vec::from_iter(slow.iter().map(|it| it.index)),
        draft.steps.len(),
    );
    let never_ends = indices.last().is_some_and(|last| *last >= count * 3 / 4)
        && (events(&indices) > MIN_RETURNS || indices.len() > MAX_EVENT_STEPS.max(count / 2));
    for step in slow {
        step.recurs = never_ends && step.index > 0;
        if !step.recurs {
            draft.steps[step.index].phase = Phase::Compiling;
        }
    }
}

/// The slow steps at the start warm up, and so do those right after a compilation.
fn mark_warm_up(draft: &mut Draft, slow: &[SlowStep]) {
    let steps = &mut draft.steps;
    // A first step with nothing to be timed from lacks the wait for its input.
    let is_untimed = !draft.kind.is_timed_alone() && !draft.follows_cut_step && steps.len() > 2;
    if is_untimed && steps[0].phase == Phase::Steady {
        steps[0].phase = Phase::StartUp;
    }
    let mut in_a_row = 0;
    for slow in slow.iter().filter(|slow| !slow.recurs) {
        let before = slow
            .index
            .checked_sub(1)
            .map_or(Phase::StartUp, |at| steps[at].phase);
        let is_more_work =
            draft.kind == LoopKind::Prefill && slow.causes.first().is_some_and(|it| !it.is_idle);
        let is_attached = slow.index == 0 && draft.follows_cut_step;
        let most = match before {
            Phase::StartUp => MAX_EVENT_STEPS.max(steps.len() / 20).min(steps.len() / 2),
            Phase::Compiling => MAX_EVENT_STEPS,
            _ => 0,
        };
        let step = &mut steps[slow.index];
        if step.phase == Phase::Steady && in_a_row < most && !is_more_work && !is_attached {
            (step.phase, in_a_row) = (before, in_a_row + 1);
        } else {
            in_a_row = 0;
        }
    }
}

fn find(draft: &Draft, explainer: &Explainer) -> Vec<SlowStep> {
    let steps = &draft.steps;
    let ns = |index: usize| steps[index].span.ns();
    let all = 0..steps.len();
    let (compiling, plain): (Vec<_>, Vec<_>) = all.partition(|at| compiles(draft, *at, explainer));
    let usual_ns = median(plain.iter().copied().map(ns));
    let deviation = median(plain.iter().map(|index| ns(*index).abs_diff(usual_ns)));
    let least = MIN_EXCESS_NS
        .max(usual_ns / 2)
        .max(deviation.saturating_mul(MIN_DEVIATIONS));
    let excess = |index: usize| ns(index).saturating_sub(usual_ns);

    let account = |index: usize| {
        explainer.account(
            steps[index].span,
            draft.positions[index].clone(),
            &draft.line,
        )
    };
    let usual = Vec::from_iter(
        plain
            .iter()
            .filter(|index| ns(**index).abs_diff(usual_ns) <= deviation),
    );
    let spaced = usual
        .iter()
        .step_by(usual.len().div_ceil(BASELINE_STEPS).max(1));
    let baseline = Vec::from_iter(spaced.map(|index| account(**index)));
    // One stray sample in a compiler's library does not make a step of the usual length slow.
    let compiling = compiling
        .into_iter()
        .filter(|index| excess(*index) > ns(*index) / 5);
    let slow = plain.iter().copied().filter(|index| excess(*index) > least);
    let mut slow = ranked(slow.chain(compiling), |index| excess(*index));
    slow.truncate(MAX_SLOW);
    slow.sort_unstable();
    let explain = |index| SlowStep {
        index,
        excess_ns: excess(index),
        recurs: false,
        causes: beyond(account(index), &baseline, excess(index)),
    };
    slow.into_iter().map(explain).collect()
}
