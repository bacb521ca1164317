//! Cuts a sequence into steps, at the launch where the program jumps back to the top of its loop.

use std::cmp::Reverse;
use std::ops::Range;

use foldhash::HashMap;

use super::candidates::{Candidate, Program};
use crate::launches::Line;

/// How many launches of other lines may lie between the two ends of a jump that spans a turn's marker.
const MAX_LOOK_BACK: usize = 1000;

/// How much going from one line to the next looks like the loop's own jump: it happens in the
/// outermost function, goes furthest up its source, and leads to the line that ran first.
type Jump = (Reverse<usize>, i64, bool);

struct Cutter<'a> {
    program: &'a Program<'a>,
    /// By line: whether the loop runs it, under the same root as its main work. The lines of a thread
    /// that prefetches come at any point of a step.
    is_own: Vec<bool>,
    first_line: Option<usize>,
    jumps: HashMap<(usize, usize), Jump>,
}

impl Cutter<'_> {
    fn own(&self, range: Range<usize>) -> impl DoubleEndedIterator<Item = usize> {
        range.filter(|at| self.is_own[self.program.line_at(*at)])
    }

    /// The best jump to a launch in `range`, and the first launch that it leads to.
    fn best_jump(&mut self, range: Range<usize>) -> Option<(Jump, usize)> {
        let mut from = self
            .own(range.start.saturating_sub(MAX_LOOK_BACK)..range.start)
            .next_back()
            .map(|at| self.program.line_at(at));
        let mut best = None;
        for at in range {
            let to = self.program.line_at(at);
            if self.is_own[to]
                && let Some(from) = from.replace(to).filter(|from| *from != to)
            {
                let lines = &self.program.sequence.lines;
                let jump = *self.jumps.entry((from, to)).or_insert_with(|| {
                    let (depth, lines_up) = divergence(&lines[from], &lines[to]);
                    (Reverse(depth), lines_up, Some(to) == self.first_line)
                });
                best = best.max(Some((jump, Reverse(at))));
            }
        }
        best.map(|(jump, at)| (jump, at.0))
    }
}

/// The depth of the first frame that differs, and how far up its function's source `to` is.
fn divergence(from: &Line, to: &Line) -> (usize, i64) {
    let mut pairs = from.frames.iter().zip(&to.frames).enumerate();
    match pairs.find(|(_, (a, b))| a != b) {
        Some((depth, (a, b))) if a.function == b.function => {
            let [a, b] = [a, b].map(|frame| i64::from(frame.line.unwrap_or(0)));
            (depth, a - b)
        }
        Some((depth, _)) => (depth, 0),
        None => (from.frames.len().min(to.frames.len()), 0),
    }
}

/// The positions of each turn's launches. A turn runs up to the next one, and the last to the last
/// launch of the loop's lines.
pub fn cut(program: &Program, candidate: &Candidate) -> Vec<Range<usize>> {
    let (lines, turns) = (&program.sequence.lines, &candidate.turns);
    let root = |line: usize| {
        let line = &lines[line];
        (line.frames.first().filter(|_| line.is_python)).map(|frame| &frame.function)
    };
    let main = program.heaviest(&candidate.body).and_then(root);
    let is_own = (0..lines.len()).map(|line| candidate.runs(line) && root(line) == main);
    let mut cutter = Cutter {
        program,
        is_own: is_own.collect(),
        first_line: None,
        jumps: HashMap::default(),
    };
    let (first, last) = (turns[0], turns[turns.len() - 1]);
    let top = cutter.own(0..first).next().unwrap_or(first);
    cutter.first_line = Some(program.line_at(top));

    let between = turns.windows(2).map(|turn| {
        let best = cutter.best_jump(turn[0] + 1..turn[1] + 1);
        (best.map(|best| best.0), best.map_or(turn[1], |best| best.1))
    });
    let (jumps, starts): (Vec<_>, Vec<_>) = between.unzip();
    // A recording may begin with the end of a step, and end with the start of one.
    let usual = jumps[jumps.len() / 2];
    let mut turn_in = |range| {
        let best = cutter.best_jump(range);
        best.filter(|best| Some(best.0) == usual).map(|best| best.1)
    };
    let length = program.sequence.launches.len();
    let (start, limit) = (turn_in(0..first + 1), turn_in(last + 1..length));
    let start = start.unwrap_or(if usual.is_some() { top } else { first });
    let end = (last..limit.unwrap_or(length)).rfind(|at| candidate.runs(program.line_at(*at)));
    let edges = [&[start], &starts[..], &[end.unwrap_or(last) + 1]].concat();
    edges.windows(2).map(|edge| edge[0]..edge[1]).collect()
}
