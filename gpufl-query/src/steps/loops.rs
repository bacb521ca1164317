//! Finds the loops of one process, and the time of each step.

use std::ops::Range;

use gpufl_store::Frame;

use super::candidates::{Candidate, MIN_STEPS, Program};
use super::choose::choose;
use super::cut::cut;
use super::marks::Marks;
use super::model::{LoopKind, Marker, Phase, Step};
use super::requests;
use crate::frames::{SourceLine, is_user_code};
use crate::launches::{Launch, Role, Sequence};
use crate::math::intervals::Span;
use crate::math::sums::total;
use crate::source::Names;

/// A loop whose steps have not yet been judged.
pub struct Draft {
    pub kind: LoopKind,
    pub range: Option<String>,
    pub line: SourceLine,
    pub body: Vec<usize>,
    /// The positions of each step's launches.
    pub positions: Vec<Range<usize>>,
    pub steps: Vec<Step>,
}

impl Draft {
    fn new(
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
        }
    }
}

/// The user's innermost function that every line of `body` is under, at the heaviest one's line.
fn holder(program: &Program, body: &[usize]) -> SourceLine {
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
    SourceLine::of(if frames.iter().any(|frame| is_user_code(frame, frames)) {
        frames
    } else {
        &main.frames
    })
}

pub fn find(
    program: &Program,
    marker: Option<&Marker>,
    marks: Option<&Marks>,
    names: &Names,
) -> Vec<Draft> {
    let marked = match marker {
        Some(Marker::Kernel(pattern)) => {
            let sites = program
                .sequence
                .sites
                .iter()
                .map(|site| site.origin.operation);
            let matches =
                sites.map(|name| name.is_some_and(|it| pattern.is_match(&names.text(it))));
            marked_by_kernel(program, &Vec::from_iter(matches))
        }
        _ => marks.and_then(|marks| marks.cut(program)),
    };
    let (mut drafts, mut taken) = (Vec::new(), Vec::new());
    if let Some((candidate, positions)) = marked {
        drafts = vec![Draft::new(
            program,
            kind_of(program, &candidate.body),
            &candidate.body,
            positions,
        )];
        drafts[0].range = marks.map(|marks| marks.name.clone());
        taken = candidate.body;
    }
    let candidates = if marker.is_none() {
        program.candidates()
    } else {
        Vec::new()
    };
    for chosen in choose(program, &candidates, &taken) {
        let inner = chosen.steps;
        match (chosen.outer).and_then(|it| Some((it, requests::split(program, it, inner)?))) {
            Some((outer, split)) => drafts.extend([
                Draft::new(program, LoopKind::Request, &outer.body, split.requests),
                Draft::new(program, LoopKind::Prefill, &outer.body, split.prefills),
                Draft::new(program, LoopKind::Decode, &inner.body, split.decodes),
            ]),
            None => drafts.extend(by_kind(program, inner)),
        }
    }
    separate(&mut drafts);
    time(program.sequence, &mut drafts);
    drafts
}

fn marked_by_kernel(program: &Program, matches: &[bool]) -> Option<(Candidate, Vec<Range<usize>>)> {
    let launches = program.sequence.launches.iter().enumerate();
    let turns = launches.filter(|(_, launch)| matches[launch.site as usize]);
    let turns = Vec::from_iter(turns.map(|(at, _)| at));
    (turns.len() > 1).then(|| {
        let body = program.body(&turns);
        let candidate = Candidate {
            turns,
            sites: 1,
            body,
        };
        let positions = cut(program, &candidate);
        (candidate, positions)
    })
}

fn kind_of(program: &Program, lines: &[usize]) -> LoopKind {
    if program.trains(lines) {
        LoopKind::Training
    } else if program.has_role(lines, Role::Forward) {
        LoopKind::Inference
    } else {
        LoopKind::Other
    }
}

/// One loop, or two where the same lines both train and evaluate.
fn by_kind(program: &Program, candidate: &Candidate) -> Vec<Draft> {
    let lines = &program.sequence.lines;
    let trains = |step: &Range<usize>| {
        (step.clone()).any(|at| lines[program.line_at(at)].role == Role::Backward)
    };
    let (all, body) = (cut(program, candidate), &candidate.body);
    let (training, rest): (Vec<_>, Vec<_>) = all.iter().cloned().partition(trains);
    if training.len().min(rest.len()) < MIN_STEPS {
        return vec![Draft::new(program, kind_of(program, body), body, all)];
    }
    vec![
        Draft::new(program, LoopKind::Training, body, training),
        Draft::new(program, LoopKind::Inference, body, rest),
    ]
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

/// Ends each step where one of another loop begins, as when evaluation interrupts training.
fn separate(drafts: &mut [Draft]) {
    for pair in in_order(drafts).windows(2) {
        let ((_, draft, index), (next, ..)) = (pair[0], pair[1]);
        let step = &mut drafts[draft].positions[index];
        step.end = step.end.min(next);
    }
}

fn time(sequence: &Sequence, drafts: &mut [Draft]) {
    let launches = &sequence.launches;
    let is_work = |launch: &&Launch| launch.operations > 0;
    let step = |positions: &Range<usize>, after: Option<i64>| {
        let own = &launches[positions.clone()];
        let start = after.or_else(|| {
            let first = own.iter().find(is_work)?;
            let before = launches[..positions.start].iter().rfind(is_work);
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
    };
    for draft in drafts.iter_mut() {
        draft
            .positions
            .retain(|step| launches[step.clone()].iter().any(|it| it.operations > 0));
        if draft.kind == LoopKind::Request {
            draft.steps = draft.positions.iter().map(|at| step(at, None)).collect();
        }
    }
    let mut previous = None;
    for (start, draft, index) in in_order(drafts) {
        let draft = &mut drafts[draft];
        let follows = |(end, _): &(usize, i64)| *end == start && draft.kind != LoopKind::Prefill;
        let step = step(
            &draft.positions[index],
            previous.filter(follows).map(|it| it.1),
        );
        previous = Some((draft.positions[index].end, step.span.end));
        draft.steps.push(step);
    }
}
