//! Chooses the steps that a trace lists, and the times whose events it should keep.

use std::cmp::Reverse;

use foldhash::{HashMap, HashSet};
use gpufl_store::ProcessId;

use super::model::{Loop, Step};
use crate::math::intervals::Span;
use crate::math::sums::ranked;
use crate::steps::{self, Phase};

const SLOWEST_STEPS: usize = 4;
/// Lighter loops get no detail of their own.
const DETAILED_LOOPS: usize = 4;
/// How many other ranks get detail for a step of the heaviest loop, before all others do.
const DETAILED_PEERS: usize = 7;
/// A run with no loop is shown in this many evenly spaced parts.
const PARTS: u64 = 8;

/// A time whose events are wanted.
#[derive(Clone, Copy, Debug)]
pub struct Excerpt {
    /// Whose events. `None` stands for all processes.
    pub process: Option<ProcessId>,
    pub span: Span,
}

/// One loop of several processes, with about `max_steps` steps at most.
pub fn steps(alike: &[&steps::Loop], places: &HashMap<ProcessId, usize>, max_steps: usize) -> Loop {
    let all = alike.iter().flat_map(|it| {
        let process = places[&it.process];
        it.steps.iter().enumerate().map(move |(number, step)| Step {
            process,
            number,
            span: step.span,
            busy_ns: step.busy_ns,
            collective_ns: 0,
            operations: step.operations,
            phase: step.phase,
        })
    });
    let mut all = Vec::from_iter(all);
    let key = |step: &Step| (step.process, step.number);
    all.sort_by_key(key);

    let by_length = ranked(&all, |step| step.span.ns());
    let mut usual = by_length.clone();
    if usual.iter().any(|step| step.phase == Phase::Steady) {
        usual.retain(|step| step.phase == Phase::Steady);
    }
    let typical = usual[usual.len() / 2];
    // Ranks wait for one another, so a step that is slow in one is slow in all.
    let mut numbers = HashSet::from_iter([typical.number]);
    let longest = by_length.into_iter().filter(|it| numbers.insert(it.number));
    let mut slowest = Vec::from_iter(longest.take(SLOWEST_STEPS));
    slowest.extend(usual.first().filter(|it| numbers.insert(it.number)));
    slowest.retain(|step| step.span.ns() > typical.span.ns());

    let stride = all.len().div_ceil(max_steps.max(1));
    let run = |step: &Step| (step.process, step.number / stride);
    let runs = all.chunk_by(|a, b| run(a) == run(b));
    let longest = runs.filter_map(|run| run.iter().min_by_key(|it| Reverse(it.span.ns())));
    let named = slowest.iter().copied().chain([typical]);
    let mut steps = Vec::from_iter(longest.chain(named).copied());
    steps.sort_by_key(key);
    steps.dedup_by_key(|step| key(step));
    let index = |step: &Step| steps.partition_point(|other| key(other) < key(step));
    Loop {
        kind: alike[0].kind,
        stride,
        typical: index(typical),
        slowest: slowest.into_iter().map(index).collect(),
        steps,
    }
}

/// The times to keep, with the most wanted first. The last is the whole run, so one that has no more
/// than `max_events` of its `events` is kept whole.
pub fn excerpts(
    loops: &[Loop],
    processes: &[ProcessId],
    whole: Span,
    events: u64,
    max_events: usize,
) -> Vec<Excerpt> {
    let of_step = |step: &Step| {
        // A giant step must leave room for the others.
        let part = (max_events as f64 / 4.0 / step.operations as f64).min(1.0);
        let ns = (step.span.ns() as f64 * part) as u64;
        let start = step.span.start.saturating_sub_unsigned(ns / 16);
        Excerpt {
            process: Some(processes[step.process]),
            span: Span::lasting(start, ns.saturating_add(ns / 8)),
        }
    };
    let of_all = |span| Excerpt {
        process: None,
        span,
    };
    let mut excerpts = Vec::new();
    // Each loop's typical step comes before any loop's slowest.
    for turn in 0..SLOWEST_STEPS + 2 {
        excerpts.extend(loops.iter().take(DETAILED_LOOPS).filter_map(|it| {
            let index = [&it.typical].into_iter().chain(&it.slowest).nth(turn)?;
            Some(of_step(&it.steps[*index]))
        }));
    }
    if let Some(main) = loops.first() {
        let chosen = Vec::from_iter(excerpts.iter().map(|it| of_all(it.span)));
        for index in [&main.typical].into_iter().chain(main.slowest.first()) {
            let number = main.steps[*index].number;
            let peers = main.steps.iter().filter(|step| step.number == number);
            excerpts.extend(peers.take(DETAILED_PEERS + 1).map(of_step));
        }
        excerpts.extend(chosen);
        let from = main.steps[main.typical].span.start;
        excerpts.push(of_all(Span::new(from, whole.end)));
    } else {
        let period = whole.ns() / PARTS;
        let part = (max_events as f64 / 3.0 / events as f64).min(1.0);
        excerpts.extend((0..PARTS).map(|at| {
            let start = whole.start.saturating_add_unsigned(at * period);
            of_all(Span::lasting(start, (period as f64 * part) as u64))
        }));
    }
    excerpts.push(of_all(Span::ALL));
    excerpts
}
