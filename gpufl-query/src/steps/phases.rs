//! Divides a process's time into phases.

use gpufl_store::ProcessId;

use super::causes::{Explainer, beyond};
use super::model::{Loop, LoopKind, Phase, Stretch};
use crate::math::intervals::Span;

/// The stretches of `life`, in order and with nothing between them.
pub fn divide(
    process: ProcessId,
    loops: &[Loop],
    life: Span,
    explainer: &Explainer,
) -> Vec<Stretch> {
    let parts = loops.iter().filter(|it| it.kind != LoopKind::Request);
    let mut steps =
        Vec::from_iter(parts.flat_map(|it| it.steps.iter().map(|step| (step, it.kind))));
    steps.sort_by_key(|(step, _)| step.span);

    let mut spans = Vec::<(Phase, Span)>::new();
    let mut add = |phase: Phase, span: Span| match spans.last_mut() {
        _ if span.is_empty() => {}
        Some((last, known)) if *last == phase => known.end = span.end,
        _ => spans.push((phase, span)),
    };
    let (mut at, mut previous) = (life.start, None);
    for (step, kind) in steps {
        let between = match previous {
            None => Phase::StartUp,
            // A server waits for requests in its steady state too.
            Some(Phase::Steady) if (kind, step.phase) == (LoopKind::Prefill, Phase::Steady) => {
                Phase::Steady
            }
            Some(_) => Phase::Other,
        };
        let before = Span::new(at, step.span.start);
        let (ns, compiling) = explainer.compiling(before);
        if between != Phase::Steady && !compiling.is_empty() && ns >= compiling.ns() / 2 {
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
    add(Phase::Exit, Span::new(at, life.end));

    let stretch = |(phase, span)| Stretch {
        process,
        phase,
        span,
        causes: match phase {
            Phase::Steady => Vec::new(),
            _ => beyond(explainer.account(span, 0..0), &[]),
        },
    };
    spans.into_iter().map(stretch).collect()
}
