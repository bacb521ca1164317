//! Finds the loops of one process, and says what kind each is.

use std::ops::Range;

use super::candidates::{Candidate, MIN_STEPS, Program};
use super::choose::choose;
use super::cut::cut;
use super::draft::{Draft, holder, separate, time};
use super::marks::Marks;
use super::model::LoopKind;
use super::requests;
use crate::launches::Role;

/// The loop that `marks` gives, and unless the user named those, the others. Of a process that is
/// seen only `in_windows`, a loop may be all that shows of a longer step, so more is asked of it.
pub fn find(program: &Program, marks: Option<&Marks>, in_windows: bool) -> Vec<Draft> {
    let is_named = marks.is_some_and(|marks| marks.is_named);
    let candidates = if is_named {
        Vec::new()
    } else {
        program.candidates()
    };
    let (mut drafts, mut taken) = (Vec::new(), Vec::new());
    if let Some((marked, positions)) = marks.and_then(|marks| marks.cut(program)) {
        let holds_it = |outer: &&Candidate| {
            outer.turns.len() * 2 <= marked.turns.len()
                && outer.body.len() > marked.body.len()
                && marked.body.iter().all(|line| outer.runs(*line))
        };
        let outer = candidates.iter().filter(holds_it).max_by_key(|it| it.sites);
        (drafts, taken) = match outer.and_then(|it| Some((as_requests(program, it, &marked)?, it)))
        {
            Some((drafts, outer)) => (drafts, outer.body.clone()),
            None => (
                as_steps(program, &marked.body, positions),
                marked.body.clone(),
            ),
        };
        for draft in drafts
            .iter_mut()
            .filter(|draft| !draft.kind.is_timed_alone())
        {
            draft.range = marks.and_then(|marks| marks.range.clone());
        }
    }
    let is_free = |candidate: &&Candidate| {
        let middle = candidate.turns[candidate.turns.len() / 2];
        let launched = program.sequence.launches[middle].launched;
        let shared = Vec::from_iter(taken.iter().copied().filter(|line| candidate.runs(*line)));
        !shared.contains(&program.line_at(middle))
            && program.weight(&shared) <= program.weight(&candidate.body) / 2
            && !marks.is_some_and(|marks| marks.contains(launched))
    };
    for chosen in choose(program, &Vec::from_iter(candidates.iter().filter(is_free))) {
        let steps = chosen.steps;
        if !in_windows || program.is_like_step(steps) && program.share(&steps.body) >= 0.5 {
            let requests = chosen
                .outer
                .and_then(|outer| as_requests(program, outer, steps));
            drafts.extend(
                requests.unwrap_or_else(|| as_steps(program, &steps.body, cut(program, steps))),
            );
        }
    }
    separate(&mut drafts);
    let mut drafts = Vec::from_iter(drafts.into_iter().flat_map(|it| split_by_kind(program, it)));
    time(program, &mut drafts);
    drafts
}

fn as_requests(program: &Program, outer: &Candidate, inner: &Candidate) -> Option<Vec<Draft>> {
    let split = requests::split(program, outer, inner)?;
    let mut prefill = Draft::new(program, LoopKind::Prefill, &outer.body, split.prefills);
    if let Some(own) = split.prefill_lines {
        prefill.line = holder(program, &own);
    }
    Some(vec![
        prefill,
        Draft::new(program, LoopKind::Decode, &inner.body, split.decodes),
        Draft::new(program, LoopKind::Request, &outer.body, split.requests),
    ])
}

fn as_steps(program: &Program, body: &[usize], steps: Vec<Range<usize>>) -> Vec<Draft> {
    let kind = if program.trains(body) {
        LoopKind::Training
    } else if program.has_role(body, Role::Forward) {
        LoopKind::Inference
    } else {
        LoopKind::Other
    };
    vec![Draft::new(program, kind, body, steps)]
}

/// One loop, or two where the same lines both train and evaluate.
fn split_by_kind(program: &Program, draft: Draft) -> Vec<Draft> {
    let lines = &program.sequence.lines;
    let trains = |step: &Range<usize>| {
        (step.clone()).any(|at| lines[program.line_at(at)].role == Role::Backward)
    };
    let (training, rest): (Vec<_>, Vec<_>) = draft.positions.iter().cloned().partition(trains);
    let is_step = matches!(draft.kind, LoopKind::Training | LoopKind::Inference);
    if !is_step || training.len().min(rest.len()) < MIN_STEPS {
        return vec![draft];
    }
    let parts = [(LoopKind::Training, training), (LoopKind::Inference, rest)];
    parts
        .map(|(kind, positions)| Draft {
            kind,
            positions,
            ..draft.clone()
        })
        .into()
}
