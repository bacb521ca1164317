//! Divides a process's time into phases.

use gpufl_store::ProcessId;

use super::causes::{Explainer, beyond};
use super::model::{Cause, Loop, LoopKind, Phase, Stretch};
use crate::frames::SourceLine;
use crate::launches::Activity;
use crate::math::intervals::Span;
use crate::math::sums::{heaviest, total};

/// A request is steady unless a quarter of its time is in another phase.
pub fn judge_requests(loops: &mut [Loop]) {
    let parts = loops
        .iter()
        .filter(|it| matches!(it.kind, LoopKind::Prefill | LoopKind::Decode));
    let unusual = parts
        .flat_map(|it| &it.steps)
        .filter(|step| step.phase != Phase::Steady);
    let mut unusual = Vec::from_iter(unusual.map(|step| (step.span, step.phase)));
    unusual.sort_unstable();
    for requests in loops.iter_mut().filter(|it| it.kind == LoopKind::Request) {
        for request in &mut requests.steps {
            let before = |time| unusual.partition_point(|(span, _)| span.start < time);
            let inside = &unusual[before(request.span.start)..before(request.span.end)];
            let times = inside.iter().map(|(span, phase)| (*phase, span.ns()));
            let is_steady = total(times.clone().map(|it| it.1)) < request.span.ns() / 4;
            request.phase = heaviest(times)
                .filter(|_| !is_steady)
                .unwrap_or(Phase::Steady);
        }
    }
}

/// The stretches of `life`, in order and with nothing between them.
pub fn divide(
    process: ProcessId,
    loops: &[Loop],
    life: Span,
    explainer: &Explainer,
) -> Vec<Stretch> {
    let parts = loops.iter().filter(|it| it.kind != LoopKind::Request);
    let mut steps =
        Vec::from_iter(parts.flat_map(|it| it.steps.iter().map(|step| (step, it.is_apart))));
    steps.sort_by_key(|(step, _)| step.span);
    // So little time at an end is the rest of a step that the recording cut.
    let at_end = |span: Span, next_to: Span, phase| {
        if span.ns() / 2 < next_to.ns() {
            Phase::Other
        } else {
            phase
        }
    };
    let last = steps.iter().rfind(|(step, _)| step.phase == Phase::Steady);
    let last = last.map_or(life, |(step, _)| step.span);

    let mut spans = Vec::<(Phase, Span)>::new();
    let mut add = |phase: Phase, span: Span| match spans.last_mut() {
        _ if span.is_empty() => {}
        Some((last, known)) if *last == phase => known.end = span.end,
        _ => spans.push((phase, span)),
    };
    let (mut at, mut previous) = (life.start, None);
    for (step, is_apart) in steps {
        let before = Span::new(at, step.span.start);
        let between = match previous {
            None if step.phase == Phase::Steady => at_end(before, step.span, Phase::StartUp),
            None => Phase::StartUp,
            // A server waits for requests in its steady state too.
            Some(_) if is_apart => Phase::Steady,
            Some(_) => Phase::Other,
        };
        let (ns, compiling) = explainer.compiling(before);
        if !compiling.is_empty() && ns >= compiling.ns() / 2 {
            add(between, Span::new(at, compiling.start));
            add(Phase::Compiling, compiling);
            at = compiling.end;
        }
        add(between, Span::new(at, step.span.start));
        add(
            step.phase,
            Span::new(at.max(step.span.start), step.span.end),
        );
        (at, previous) = (at.max(step.span.end), Some(step.phase));
    }
    let rest = Span::new(at, life.end);
    add(at_end(rest, last, Phase::Exit), rest);

    let stretch = |(phase, span): (Phase, Span)| {
        let account =
            (phase != Phase::Steady).then(|| explainer.account(span, 0..0, &SourceLine::of(&[])));
        let mut causes = beyond(account.unwrap_or_default(), &[], span.ns());
        // No launch ends the last gap, so only a known activity says anything about it.
        causes.retain(|cause| phase != Phase::Exit || cause.activity.is_some());
        Stretch {
            process,
            phase,
            span,
            causes,
        }
    };
    spans.into_iter().map(stretch).collect()
}

/// Where the `selected` time cuts a process's, that end may lie anywhere in its life. What would be
/// its start-up is taken to be so only if it shows imports or weights being set up.
pub fn cut_by(stretches: &mut [Stretch], selected: Span) {
    for stretch in stretches {
        let sets_up = |cause: &Cause| {
            matches!(
                cause.activity,
                Some(Activity::Importing | Activity::Initializing)
            )
        };
        let is_cut = match stretch.phase {
            Phase::StartUp => {
                stretch.span.start <= selected.start && !stretch.causes.iter().any(sets_up)
            }
            Phase::Exit => stretch.span.end >= selected.end,
            _ => false,
        };
        if is_cut {
            stretch.phase = Phase::Other;
        }
    }
}
