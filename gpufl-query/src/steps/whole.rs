//! Drops the steps that were not seen whole.

use super::candidates::Program;
use super::loops::Draft;
use super::model::LoopKind;
use crate::math::intervals::{Span, Spans};
use crate::math::sums::median;

/// Keeps the steps that lie in one of the `seen` stretches, and that its ends have not cut.
pub fn keep_whole(program: &Program, draft: &mut Draft, seen: &Spans) {
    let launches = &program.sequence.launches;
    let stretches = Vec::from_iter(seen.inside(Span::ALL));
    let place = |span: Span| {
        let at = stretches.partition_point(|it| it.end <= span.start);
        let last_start = span.end.saturating_sub(1);
        // The last operation may run past the end of the selected time.
        let next = stretches.get(at + 1).map_or(i64::MAX, |it| it.start);
        (stretches.get(at)?.contains(span.start) && last_start < next).then_some(at)
    };
    let places = Vec::from_iter(draft.steps.iter().map(|step| place(step.span)));
    let is_first = |at: usize| at == 0 || places[at - 1] != places[at];
    let is_last = |at: usize| places.get(at + 1) != Some(&places[at]);

    let inner =
        (0..places.len()).filter(|at| places[*at].is_some() && !is_first(*at) && !is_last(*at));
    let usual_ns = median(inner.clone().map(|at| draft.steps[at].span.ns()));
    let fewest = inner.clone().map(|at| draft.steps[at].operations).min();
    let fewest = fewest
        .or(draft.steps.iter().map(|step| step.operations).max())
        .unwrap_or(0);
    let is_whole = |at: usize| {
        let (step, positions) = (&draft.steps[at], &draft.positions[at]);
        let Some(stretch) = places[at].map(|at| stretches[at]) else {
            return false;
        };
        // A first step may do less than the others. It is whole if something is known to precede it.
        let is_clear = |ns: u64| usual_ns > 0 && ns / 2 > usual_ns;
        let follows_other_work = launches[..positions.start].last().is_some_and(|before| {
            stretch.contains(before.launched)
                && !draft.body.contains(&program.sequence.line_of(before))
        });
        let has_start = !is_first(at)
            || follows_other_work
            || is_clear(Span::new(stretch.start, step.span.start).ns());
        let has_end = !is_last(at) || is_clear(Span::new(step.span.end, stretch.end).ns());
        let is_request = draft.kind == LoopKind::Request;
        has_start && has_end
            || step.operations >= fewest && !(is_request && step.span.end > stretch.end)
    };
    let keep = Vec::from_iter((0..places.len()).map(is_whole));
    let (mut for_steps, mut for_positions) = (keep.iter(), keep.iter());
    draft.steps.retain(|_| for_steps.next() == Some(&true));
    draft
        .positions
        .retain(|_| for_positions.next() == Some(&true));
}
