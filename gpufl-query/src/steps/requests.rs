//! Tells requests from epochs, and splits each into its prefill and its decode steps.

use std::ops::Range;

use super::candidates::{Candidate, Program};
use super::cut::cut;
use crate::launches::{Line, Role};
use crate::math::sums::{median, total};

/// The positions of the launches of each turn.
#[derive(Default)]
pub struct Requests {
    pub requests: Vec<Range<usize>>,
    pub prefills: Vec<Range<usize>>,
    pub decodes: Vec<Range<usize>>,
    /// The lines of a prefill, if it does not share those of a decode step.
    pub prefill_lines: Option<Vec<usize>>,
}

/// Splits the turns of `outer`, if they are requests and those of `inner` their tokens.
pub fn split(program: &Program, outer: &Candidate, inner: &Candidate) -> Option<Requests> {
    if program.trains(&outer.body) {
        return None;
    }
    let sequence = program.sequence;
    let own = Vec::from_iter(outer.body.iter().copied().filter(|line| !inner.runs(*line)));
    let main = program.heaviest(&inner.body)?;
    let model = |line: &Line| line.frames[line.outside_model..].to_vec();
    let main_model = model(&sequence.lines[main]);
    let is_named = program.lines(&outer.body).any(|line| line.generates);
    let is_like_pass = program.weight(&own) / outer.turns.len() as u64 * 2
        >= program.weight(&inner.body) / inner.turns.len() as u64;
    let runs_same_model =
        (program.lines(&own)).any(|line| line.role == Role::Forward && model(line) == main_model);
    // Prefill runs the model from a line of its own, or else it is the inner loop's first turn.
    let has_own_line =
        runs_same_model || is_named && is_like_pass && sequence.lines[main].role != Role::Forward;

    let (tokens, mut split) = (cut(program, inner), Requests::default());
    for request in cut(program, outer) {
        let from = inner.turns.partition_point(|at| *at < request.start);
        let to = inner.turns.partition_point(|at| *at < request.end);
        let Some(first) = tokens[from..to].first() else {
            continue;
        };
        let is_decode = has_own_line && first.clone().any(|at| program.line_at(at) == main);
        let decodes = tokens[from + usize::from(!is_decode)..to].iter();
        let decodes = Vec::from_iter(decodes.map(|token| {
            let (start, end) = (token.start.max(request.start), token.end.min(request.end));
            let last = (start..end).rfind(|at| inner.runs(program.line_at(*at)));
            start..if token.end < request.end {
                end
            } else {
                last.map_or(end, |at| at + 1)
            }
        }));
        let prefill_end = decodes.first().map_or(request.end, |first| first.start);
        split.prefills.push(request.start..prefill_end);
        split.decodes.extend(decodes);
        split.requests.push(request);
    }
    let busy_ns = |steps: &[Range<usize>]| {
        let launches = steps.iter().map(|step| &sequence.launches[step.clone()]);
        median(launches.map(|all| total(all.iter().map(|launch| launch.busy_ns))))
    };
    let starts_heavy = !is_like_pass && busy_ns(&split.prefills) / 2 > busy_ns(&split.decodes);
    // A pipeline that runs an encoder and then denoises may be called `generate` too.
    let is_other_model = |line: &Line| {
        line.role == Role::Forward && line.callers() != sequence.lines[main].callers()
    };
    let is_same_call = is_named && !program.lines(&own).any(is_other_model);
    split.prefill_lines = has_own_line.then_some(own);
    (has_own_line || is_same_call || starts_heavy).then_some(split)
}
