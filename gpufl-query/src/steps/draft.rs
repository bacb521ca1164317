//! A loop whose steps have been cut, and gives them their times.

use std::ops::Range;

use gpufl_store::Frame;

use super::candidates::Program;
use super::model::{LoopKind, Phase, Step};
use crate::frames::SourceLine;
use crate::launches::Launch;
use crate::math::intervals::Span;
use crate::math::sums::total;

/// A loop whose steps have not yet been judged.
#[derive(Clone)]
pub struct Draft {
    pub kind: LoopKind,
    pub range: Option<String>,
    pub line: SourceLine,
    pub body: Vec<usize>,
    /// The positions of each step's launches.
    pub positions: Vec<Range<usize>>,
    pub steps: Vec<Step>,
    /// Whether its first step comes after one that the recording or the selection cut.
    pub follows_cut_step: bool,
}

impl Draft {
    pub fn new(
        program: &Program,
        kind: LoopKind,
        body: &[usize],
        positions: Vec<Range<usize>>,
    ) -> Self {
        Self {
            kind,
            range: None,
            line: holder(program, body),
            body: body.into(),
            positions,
            steps: Vec::new(),
            follows_cut_step: false,
        }
    }

    /// Keeps the steps at `indices`, in order of time.
    pub fn keep(&mut self, mut indices: Vec<usize>) {
        indices.sort_by_key(|at| self.steps[*at].span.start);
        self.steps = indices.iter().map(|at| self.steps[*at]).collect();
        self.positions = indices
            .iter()
            .map(|at| self.positions[*at].clone())
            .collect();
    }
}

/// The innermost function that every line of `body` is under, at the heaviest one's line.
pub fn holder(program: &Program, body: &[usize]) -> SourceLine {
    let Some(main) = program.heaviest(body).map(|at| &program.sequence.lines[at]) else {
        return SourceLine::of(&[]);
    };
    let shared = |frames: &[Frame]| {
        let same = frames
            .iter()
            .zip(&main.frames)
            .take_while(|(a, b)| a == b)
            .count();
        let next = frames.get(same).zip(main.frames.get(same));
        same + usize::from(next.is_some_and(|(a, b)| a.function == b.function))
    };
    let depths = program.lines(body).map(|line| shared(&line.frames));
    let depth = depths.filter(|depth| *depth > 0).min().unwrap_or(0);
    let frames = &main.frames[..depth.min(main.outside_model.max(1))];
    SourceLine::of(if frames.is_empty() {
        &main.frames
    } else {
        frames
    })
}

/// Every step but the requests, which hold others: its first position, its loop and its index.
fn in_order(drafts: &[Draft]) -> Vec<(usize, usize, usize)> {
    let mut order = Vec::new();
    for (at, draft) in drafts.iter().enumerate() {
        let steps = draft.positions.iter().enumerate();
        let steps = steps.filter(|_| draft.kind != LoopKind::Request);
        order.extend(steps.map(|(index, step)| (step.start, at, index)));
    }
    order.sort_unstable();
    order
}

fn is_work(launch: &&Launch) -> bool {
    launch.operations > 0
}

/// The step of the launches at `positions`. Without a `start`, it begins when its first work could.
fn step(launches: &[Launch], positions: Range<usize>, start: Option<i64>) -> Step {
    let (before, own) = (&launches[..positions.start], &launches[positions]);
    let start = start.or_else(|| {
        let first = own.iter().find(is_work)?;
        let before = before
            .iter()
            .rfind(is_work)
            .filter(|it| it.launched <= first.launched);
        let free = before
            .map_or(i64::MIN, |launch| launch.end)
            .max(first.launched);
        Some(free.min(first.end.saturating_sub_unsigned(first.busy_ns)))
    });
    let start = start.unwrap_or(i64::MIN);
    Step {
        span: Span::new(
            start,
            own.iter().map(|launch| launch.end).fold(start, i64::max),
        ),
        busy_ns: total(own.iter().map(|launch| launch.busy_ns)),
        operations: total(own.iter().map(|launch| launch.operations.into())),
        phase: Phase::Steady,
    }
}

/// Ends each step where one of another loop begins, as when evaluation interrupts training.
pub fn separate(drafts: &mut [Draft]) {
    for pair in in_order(drafts).windows(2) {
        let ((_, draft, index), (next, ..)) = (pair[0], pair[1]);
        let step = &mut drafts[draft].positions[index];
        step.end = step.end.min(next);
    }
}

/// Times the steps of a process's loops.
pub fn time(program: &Program, drafts: &mut [Draft]) {
    let launches = &program.sequence.launches;
    for draft in drafts.iter_mut() {
        draft
            .positions
            .retain(|step| launches[step.clone()].iter().any(|it| is_work(&it)));
        if draft.kind == LoopKind::Request {
            let requests = draft
                .positions
                .iter()
                .map(|at| step(launches, at.clone(), None));
            draft.steps = requests.collect();
        }
    }
    let mut previous = None::<(usize, i64)>;
    for (start, draft, index) in in_order(drafts) {
        let draft = &mut drafts[draft];
        let follows = match draft.kind {
            LoopKind::Decode => true,
            kind => !kind.is_timed_alone() && !program.sequence.is_by_thread,
        };
        let mut after = previous
            .filter(|(end, _)| follows && *end == start)
            .map(|it| it.1);
        if previous.is_none() && follows {
            let before = launches[..start].iter().rfind(is_work);
            let tail = before.filter(|it| draft.body.contains(&program.sequence.line_of(it)));
            (after, draft.follows_cut_step) = (tail.map(|it| it.end), tail.is_some());
        }
        let step = step(launches, draft.positions[index].clone(), after);
        previous = Some((draft.positions[index].end, step.span.end));
        draft.steps.push(step);
    }
}

/// Each step of a loop as if it began with its first launch.
pub fn timed_alone(program: &Program, draft: &Draft) -> Vec<Step> {
    let steps = draft.positions.iter();
    steps
        .map(|at| step(&program.sequence.launches, at.clone(), None))
        .collect()
}
