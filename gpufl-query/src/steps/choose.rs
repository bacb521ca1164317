//! Chooses among nested loops the ones whose turns an engineer would call steps.
//!
//! It begins with the loop that covers the most work, and moves inwards for as long as that loop only
//! holds others, as an epoch does, or as the stretch between two lines of a log does.

use std::cmp::Reverse;

use super::candidates::{Candidate, Program};
use crate::launches::{Kind, Line, Role};
use crate::math::sums::median;

/// The share of a loop's time that inner loops must take for it to be no more than their holder.
const MIN_INNER_SHARE: f64 = 0.6;
/// The share of a process's time that a loop must take, unless it runs a model.
const MIN_SHARE: f64 = 0.1;

/// A loop whose turns are steps.
pub struct Chosen<'c> {
    pub steps: &'c Candidate,
    /// The nearest loop around it that does something of its own. Its turns may be requests.
    pub outer: Option<&'c Candidate>,
}

/// The loops among `candidates` that are worth reporting.
pub fn choose<'c>(program: &Program, candidates: &[&'c Candidate]) -> Vec<Chosen<'c>> {
    let outermost = disjoint(program, candidates).into_iter();
    let mut chosen = Vec::from_iter(outermost.flat_map(|it| descend(program, candidates, it)));
    chosen.retain(|Chosen { steps, .. }| {
        let computes = |line: &Line| matches!(line.kind, Kind::Kernel | Kind::Graph);
        // Copies alone are usually weights on their way in or out.
        let least = if program.lines(&steps.body).any(computes) {
            MIN_SHARE
        } else {
            1.0 - MIN_SHARE
        };
        program.share(&steps.body) >= least || program.runs_model(&steps.body)
    });
    chosen
}

/// The heaviest candidates that are not in one another's bodies.
fn disjoint<'c>(program: &Program, candidates: &[&'c Candidate]) -> Vec<&'c Candidate> {
    let mut ranked = Vec::from(candidates);
    ranked.sort_by_cached_key(|it| (Reverse(program.weight(&it.body)), it.turns.len()));
    let mut found = Vec::<&Candidate>::new();
    for candidate in ranked {
        let shared = candidate.body.iter().copied();
        let shared = shared.filter(|line| found.iter().any(|known| known.runs(*line)));
        let shared = Vec::from_iter(shared);
        if !shared.contains(&program.line_at(candidate.turns[0]))
            && program.weight(&shared) <= program.weight(&candidate.body) / 2
        {
            found.push(candidate);
        }
    }
    found
}

fn descend<'c>(program: &Program, all: &[&'c Candidate], outer: &'c Candidate) -> Vec<Chosen<'c>> {
    let inside = all.iter().copied().filter(|it| {
        it.turns.len() > outer.turns.len() && outer.runs(program.line_at(it.turns[0]))
    });
    let inside = Vec::from_iter(inside);
    let fuller = inside.iter().filter(|it| is_same_loop(outer, it));
    if let Some(fuller) = fuller.max_by_key(|it| (it.sites, it.turns.len())) {
        return descend(program, all, fuller);
    }

    let steps = inside
        .iter()
        .copied()
        .filter(|it| program.is_like_step(it) && median(outer.turns_of(it)) > 1);
    let steps = disjoint(program, &Vec::from_iter(steps));
    let is_inner = |line: &usize| steps.iter().any(|it| it.runs(*line));
    let (inner, own): (Vec<_>, Vec<_>) = outer.body.iter().copied().partition(is_inner);
    let share = program.weight(&inner) as f64 / program.weight(&outer.body) as f64;
    // With an optimizer of its own, it accumulates gradients over the inner turns. If those are whole steps,
    // that is only a scheduler, or an average of the weights.
    let holds_steps =
        program.has_role(&inner, Role::Backward) && program.has_role(&inner, Role::Optimizer);
    let is_step = program.has_role(&own, Role::Backward) || program.trains(&own) && !holds_steps;
    if is_step || !(share >= MIN_INNER_SHARE || program.runs_model(&inner)) {
        return vec![Chosen {
            steps: outer,
            outer: None,
        }];
    }
    let rest = inside
        .iter()
        .copied()
        .filter(|it| program.has_role(&it.body, Role::Forward) && !it.body.iter().any(is_inner));
    let rest = disjoint(program, &Vec::from_iter(rest));
    let loops = steps.iter().chain(&rest);
    let mut chosen = Vec::from_iter(loops.flat_map(|it| descend(program, all, it)));
    if let ([only], false) = (&mut chosen[..], own.is_empty()) {
        only.outer = only.outer.or(Some(outer));
    }
    chosen
}

/// Whether `fuller` is the same loop, marked by a launch that `partial`'s marker is missing from some
/// turns of. That happens when kernels change with their shapes, or are compiled again.
fn is_same_loop(partial: &Candidate, fuller: &Candidate) -> bool {
    let mut counts = partial.turns_of(fuller);
    counts.sort_unstable();
    let (median, most) = (counts[counts.len() / 2], counts[counts.len() - 1]);
    // A single site may just as well run twice in some turns.
    median == 1 && (most == 1 || fuller.sites > 1 || fuller.regularity() > partial.regularity())
        || partial.body == fuller.body && counts[0] != most && fuller.sites > partial.sites
}
