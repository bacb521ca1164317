//! Takes a server's wait for each request out of its inference steps.

use super::candidates::{MIN_STEPS, Program};
use super::causes::Explainer;
use super::draft::{Draft, timed_alone};
use super::model::LoopKind;
use crate::launches::Role;
use crate::math::intervals::Span;
use crate::math::sums::total;

/// Begins each step with its first launch, if the thread mostly rests before that and has neither a
/// loader to wait for nor a model to train. Returns whether it did.
pub fn remove(program: &Program, draft: &mut Draft, explainer: &Explainer) -> bool {
    let mut lines = program.sequence.lines.iter();
    if draft.kind != LoopKind::Inference
        || lines.any(|line| matches!(line.role, Role::Backward | Role::Optimizer))
        || explainer.has_loader()
    {
        return false;
    }
    let alone = timed_alone(program, draft);
    let waits = draft.steps.iter().zip(&alone);
    let waits = waits.map(|(step, alone)| Span::new(step.span.start, alone.span.start));
    let half_ns = total(waits.clone().map(Span::ns)) / 2;
    let rests = (waits.clone()).filter(|wait| explainer.resting_ns(*wait) > wait.ns() / 2);
    // Most short waits have no sample even if the thread is busy in them, but together they have their share.
    let is_server = rests.clone().count() >= MIN_STEPS
        && total(rests.map(Span::ns)) > half_ns
        && total(waits.map(|wait| explainer.cpu_ns(wait))) <= half_ns;
    if is_server {
        draft.steps = alone;
    }
    is_server
}
