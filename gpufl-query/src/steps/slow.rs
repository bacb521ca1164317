//! Finds a loop's slow steps, and decides which steps are its steady state.

use super::causes::{Explainer, beyond};
use super::loops::Draft;
use super::model::{LoopKind, Phase, SlowStep};
use crate::kernel_name::is_collective;
use crate::launches::Activity;
use crate::math::sums::{group_by, median, ranked};
use crate::source::Names;

/// A step is slow if it exceeds the median by half, by this much, and by several times the spread.
const MIN_EXCESS_NS: u64 = 1_000_000;
const MIN_DEVIATIONS: u64 = 5;
/// Only the slowest are explained. Where there are more, being slow is a part of the steady state.
const MAX_SLOW: usize = 1000;
/// How many usual steps a slow one is compared with.
const BASELINE_STEPS: usize = 8;

/// Gives each step its phase, and returns the slow ones.
pub fn judge(draft: &mut Draft, explainer: &Explainer, names: &Names) -> Vec<SlowStep> {
    for step in &mut draft.steps {
        let (ns, _) = explainer.compiling(step.span);
        if ns >= MIN_EXCESS_NS && ns >= step.span.ns() / 4 {
            step.phase = Phase::Compiling;
        }
    }
    let mut slow = find(draft, explainer);
    let count = draft.steps.len();
    // The first step has no step before it to be timed from, so it is never a usual one.
    let is_slow = |index: &usize| slow.iter().any(|step| step.index == *index);
    let warm_up = 1 + (1..=count / 4).take_while(is_slow).count();
    let warm_up = match draft.kind {
        LoopKind::Request | LoopKind::Prefill | LoopKind::Decode => usize::from(is_slow(&0)),
        _ if count < 3 => 0,
        _ => warm_up,
    };
    for step in draft.steps.iter_mut().take(warm_up) {
        if step.phase == Phase::Steady {
            step.phase = Phase::StartUp;
        }
    }

    let later = slow.iter_mut();
    let later = later.filter(|step| draft.steps[step.index].phase == Phase::Steady);
    let by_cause = group_by(later.map(|step| {
        let cause = step.causes.first();
        (cause.map(|it| (it.is_idle, it.line.clone())), step)
    }));
    let is_idle = |step: &SlowStep| step.causes.first().is_some_and(|cause| cause.is_idle);
    let idle = Vec::from_iter(
        by_cause
            .values()
            .flatten()
            .filter(|it| is_idle(it))
            .map(|it| it.index),
    );
    let is_periodic = is_periodic(idle, count);
    for steps in by_cause.into_values() {
        let recurs = steps.len() >= 3 || is_periodic && is_idle(steps[0]);
        for step in steps {
            // More work on the GPU is still work. A collective is long when it waits for a rank.
            let is_held_up = step.causes.first().is_some_and(|cause| {
                cause.is_idle
                    || cause.activity == Some(Activity::Checkpointing)
                    || (cause.origin.operation).is_some_and(|it| is_collective(&names.text(it)))
            });
            step.recurs = recurs;
            if is_held_up && !recurs {
                draft.steps[step.index].phase = Phase::Stall;
            }
        }
    }
    slow
}

/// Whether these steps come at a fixed interval from the start of the loop to its end.
fn is_periodic(mut indices: Vec<usize>, count: usize) -> bool {
    indices.sort_unstable();
    let [first, second, ..] = indices[..] else {
        return false;
    };
    let period = second - first;
    indices.windows(2).all(|pair| pair[1] - pair[0] == period)
        && first <= period
        && count - indices[indices.len() - 1] <= period
}

fn find(draft: &Draft, explainer: &Explainer) -> Vec<SlowStep> {
    let steps = &draft.steps;
    let compiles = |index: usize| steps[index].phase == Phase::Compiling;
    let ns = |index: usize| steps[index].span.ns();
    let plain = (0..steps.len()).filter(|index| !compiles(*index));
    let usual_ns = median(plain.clone().map(ns));
    let deviation = median(plain.clone().map(|index| ns(index).abs_diff(usual_ns)));
    let least = (usual_ns / 2)
        .max(MIN_EXCESS_NS)
        .max(deviation.saturating_mul(MIN_DEVIATIONS));
    let excess = |index: usize| ns(index).saturating_sub(usual_ns);

    let account =
        |index: usize| explainer.account(steps[index].span, draft.positions[index].clone());
    let usual = Vec::from_iter(plain.filter(|index| ns(*index).abs_diff(usual_ns) <= deviation));
    let spaced = usual
        .iter()
        .step_by(usual.len().div_ceil(BASELINE_STEPS).max(1));
    let baseline = Vec::from_iter(spaced.map(|index| account(*index)));
    let slow = (0..steps.len()).filter(|index| excess(*index) > least || compiles(*index));
    let mut slow = ranked(slow, |index| excess(*index));
    slow.truncate(MAX_SLOW);
    slow.sort_unstable();
    let explain = |index| SlowStep {
        index,
        excess_ns: excess(index),
        recurs: false,
        causes: beyond(account(index), &baseline),
    };
    slow.into_iter().map(explain).collect()
}
