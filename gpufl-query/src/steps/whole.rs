//! Drops the steps that were not seen whole.

use super::candidates::Program;
use super::draft::Draft;
use super::model::LoopKind;
use crate::math::intervals::{Span, Spans};
use crate::math::sums::median;

/// Keeps the steps that lie in one of the `seen` stretches, and that its ends have not cut.
pub fn keep_whole(program: &Program, draft: &mut Draft, seen: &Spans) {
    let (sequence, steps) = (program.sequence, &draft.steps);
    let stretches = Vec::from_iter(seen.inside(Span::ALL));
    let place = |index: usize| {
        let span = steps[index].span;
        let at = stretches.partition_point(|it| it.end <= span.start);
        // Work that was launched in a stretch may run past its end.
        let next = stretches.get(at + 1).map_or(i64::MAX, |it| it.start);
        let tid = sequence.launches[draft.positions[index].start].tid;
        let thread = sequence.is_by_thread.then_some(tid);
        (stretches.get(at)?.contains(span.start) && span.end <= next).then_some((at, thread))
    };
    let places = Vec::from_iter((0..steps.len()).map(place));
    let is_first = |at: usize| at == 0 || places[at - 1] != places[at];
    let is_last = |at: usize| places.get(at + 1) != Some(&places[at]);

    let placed = (0..steps.len()).filter(|at| places[*at].is_some());
    let inner = placed.clone().filter(|at| !is_first(*at) && !is_last(*at));
    let usual_ns = median(inner.clone().map(|at| steps[at].span.ns()));
    let operations = |at: usize| steps[at].operations;
    let fewest = inner
        .map(operations)
        .min()
        .or(placed.map(operations).max())
        .unwrap_or(0);
    // Two steps away from an end, nothing was cut. A first step may well do less than the others.
    let is_clear = |start, end| usual_ns > 0 && Span::new(start, end).ns() / 2 > usual_ns;
    let is_whole = |at: &usize| {
        let Some(stretch) = places[*at].map(|(at, _)| stretches[at]) else {
            return false;
        };
        let span = steps[*at].span;
        let before = sequence.launches[..draft.positions[*at].start].last();
        let follows_set_up = before.is_some_and(|launch| {
            *at == 0
                && stretch.contains(launch.launched)
                && !draft.body.contains(&sequence.line_of(launch))
        });
        let has_start = !is_first(*at) || follows_set_up || is_clear(stretch.start, span.start);
        let has_end = !is_last(*at) || is_clear(span.end, stretch.end);
        // Requests differ in length, so one that runs at the end may be cut however much it has done.
        let is_open = draft.kind == LoopKind::Request && span.end > stretch.end;
        has_start && has_end || operations(*at) >= fewest && !is_open
    };
    let whole = Vec::from_iter((0..steps.len()).filter(is_whole));
    draft.follows_cut_step |= whole.first().is_some_and(|first| *first > 0);
    draft.keep(whole);
}
