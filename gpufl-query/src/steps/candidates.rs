//! Every loop that a sequence of launches suggests, at any depth.

use std::cmp::Reverse;

use foldhash::{HashMap, HashSet};

use crate::launches::{Kind, Line, Role, Sequence};
use crate::math::sums::{group_by, median, total};
use crate::units::share;

/// What happens less often is not a loop.
pub const MIN_STEPS: usize = 3;
const MAX_CANDIDATES: usize = 128;
/// A layer may itself call one module up to three times, for queries, keys and values.
const MIN_LAYERS: usize = 4;
/// A loop has been left if other launches take the place of this many of its turns.
const MIN_BREAK_TURNS: u64 = 4;
/// How many turns of a loop are read to learn what it runs.
const SAMPLED_TURNS: usize = 48;
/// The most of the gap before a launch that adds to its weight. It lets launch-bound work count, but
/// not stalls.
const MAX_GAP_NS: u64 = 50_000;

/// A possible loop.
#[derive(Clone, Debug)]
pub struct Candidate {
    /// The positions of a launch that occurs once in each turn.
    pub turns: Vec<usize>,
    /// How many sites keep time with that one.
    pub sites: usize,
    /// The lines that most turns run, in order of index.
    pub body: Vec<usize>,
    /// Whether a turn holds a model's loop over its layers, and so is not a layer itself.
    pub has_layers: bool,
}

impl Candidate {
    pub fn runs(&self, line: usize) -> bool {
        self.body.binary_search(&line).is_ok()
    }

    /// The share of its turns that make about the usual number of launches.
    pub fn regularity(&self) -> f64 {
        let lengths = self.turns.windows(2).map(|turn| (turn[1] - turn[0]) as u64);
        let usual = median(lengths.clone());
        let regular = lengths
            .clone()
            .filter(|length| length.abs_diff(usual) <= usual / 4);
        share(regular.count() as u64, lengths.len() as u64)
    }

    /// How many turns of `inner` there are in each of its own.
    pub fn turns_of(&self, inner: &Self) -> Vec<u64> {
        let before = |at: usize| inner.turns.partition_point(|turn| *turn < at);
        let turns = self.turns.windows(2);
        Vec::from_iter(turns.map(|turn| (before(turn[1]) - before(turn[0])) as u64))
    }
}

/// A sequence, and what each of its lines adds up to.
pub struct Program<'a> {
    pub sequence: &'a Sequence,
    /// By line: about how much time it takes.
    pub weights: Vec<u64>,
    /// By line: the position of its last launch.
    last: Vec<usize>,
}

impl<'a> Program<'a> {
    pub fn new(sequence: &'a Sequence) -> Self {
        let lines = sequence.lines.len();
        let (mut weights, mut last, mut end) = (vec![0u64; lines], vec![0; lines], i64::MAX);
        for (at, launch) in sequence.launches.iter().enumerate() {
            let line = sequence.line_of(launch);
            last[line] = at;
            if launch.operations > 0 && sequence.lines[line].is_step_work() {
                let elapsed = launch.end.saturating_sub(end).max(0) as u64;
                let most = MAX_GAP_NS * u64::from(launch.operations);
                let weight = elapsed.clamp(launch.busy_ns, launch.busy_ns.saturating_add(most));
                weights[line] = weights[line].saturating_add(weight);
                end = launch.end;
            }
        }
        Self {
            sequence,
            weights,
            last,
        }
    }

    pub fn line_at(&self, position: usize) -> usize {
        self.sequence.line_of(&self.sequence.launches[position])
    }

    pub fn lines<'s>(&'s self, lines: &'s [usize]) -> impl Iterator<Item = &'a Line> + Clone + 's {
        lines.iter().map(|line| &*self.sequence.lines[*line])
    }

    pub fn weight(&self, lines: &[usize]) -> u64 {
        total(lines.iter().map(|line| self.weights[*line]))
    }

    /// The share of the whole weight that these lines have.
    pub fn share(&self, lines: &[usize]) -> f64 {
        share(self.weight(lines), total(self.weights.iter().copied()))
    }

    pub fn heaviest(&self, lines: &[usize]) -> Option<usize> {
        lines.iter().copied().max_by_key(|line| self.weights[*line])
    }

    pub fn has_role(&self, lines: &[usize], role: Role) -> bool {
        self.lines(lines).any(|line| line.role == role)
    }

    pub fn trains(&self, lines: &[usize]) -> bool {
        self.has_role(lines, Role::Backward) || self.has_role(lines, Role::Optimizer)
    }

    pub fn runs_model(&self, lines: &[usize]) -> bool {
        let is_pass = |line: &Line| matches!(line.role, Role::Forward | Role::Backward);
        self.lines(lines)
            .any(|line| is_pass(line) || line.kind == Kind::Graph)
    }

    /// Layers only launch kernels. A step also meets the host, runs a whole model, or does something
    /// with a model's output.
    pub fn is_like_step(&self, candidate: &Candidate) -> bool {
        let mut body = self.lines(&candidate.body);
        candidate.has_layers
            || body.clone().any(|line| line.kind != Kind::Kernel)
            || self.runs_model(&candidate.body) && body.any(|line| line.role != Role::Forward)
    }

    /// The loop that enters `inner` again and again, with other work in between. It may have no launch
    /// that runs only once.
    fn around(&self, inner: &Candidate) -> Option<Candidate> {
        let gaps = inner
            .turns
            .windows(2)
            .map(|turn| (turn[1] - turn[0]) as u64);
        let longest = median(gaps.clone()) * MIN_BREAK_TURNS;
        let entries = gaps
            .zip(&inner.turns[1..])
            .filter(|(gap, _)| *gap > longest);
        let turns = Vec::from_iter(
            [inner.turns[0]]
                .into_iter()
                .chain(entries.map(|(_, at)| *at)),
        );
        (turns.len() >= MIN_STEPS && turns.len() * 2 <= inner.turns.len()).then(|| Candidate {
            body: self.body(&turns),
            turns,
            sites: 0,
            has_layers: false,
        })
    }

    /// Where each site runs, and where each pass or optimizer is entered. The second kind stands in
    /// where every site repeats within a step, as in an optimizer that loops over its parameters.
    fn occurrences(&self) -> Vec<Vec<usize>> {
        let (sequence, mut calls) = (self.sequence, HashMap::default());
        let call_of = Vec::from_iter(sequence.lines.iter().map(|line| {
            let callers = line.callers();
            let next = sequence.sites.len() + calls.len();
            (line.role != Role::Other).then(|| *calls.entry((line.role, callers)).or_insert(next))
        }));
        let mut positions = vec![Vec::new(); sequence.sites.len() + calls.len()];
        let mut current = None;
        for (at, launch) in sequence.launches.iter().enumerate() {
            let line = sequence.line_of(launch);
            if sequence.lines[line].is_step_work()
                && !sequence.sites[launch.site as usize].is_muted()
            {
                positions[launch.site as usize].push(at);
                // Another thread may copy the next batch in the middle of a pass.
                if sequence.lines[line].kind != Kind::HostCopy && current != call_of[line] {
                    current = call_of[line];
                    current.inspect(|call| positions[*call].push(at));
                }
            }
        }
        positions
    }

    /// One candidate for each set of sites that run equally often and take turns.
    pub fn candidates(&self) -> Vec<Candidate> {
        let mut positions = self.occurrences();
        positions.retain(|turns| turns.len() >= MIN_STEPS);
        positions.sort_unstable();
        positions.dedup();
        let mut sets = Vec::new();
        for sites in group_by(positions.into_iter().map(|at| (at.len(), at))).into_values() {
            let mut open = Vec::<(Vec<usize>, usize)>::new();
            for turns in sites {
                let keeps_time = |first: &Vec<usize>| {
                    let end = turns.len() - 1;
                    turns[0] < first[1] && turns[end] > first[end] && turns[end - 1] < first[end]
                };
                match open.iter_mut().rev().take(8).find(|set| keeps_time(&set.0)) {
                    Some(set) => set.1 += 1,
                    None => open.push((turns, 1)),
                }
            }
            sets.extend(open);
        }
        sets.sort_by_key(|(turns, sites)| Reverse((*sites, turns.len())));
        sets.truncate(MAX_CANDIDATES);
        let candidates = sets.into_iter().map(|(turns, sites)| Candidate {
            body: self.body(&turns),
            has_layers: self.repeats_layers(&turns),
            turns,
            sites,
        });
        let (in_model, mut candidates): (Vec<_>, Vec<_>) =
            candidates.partition(|it| self.is_inside_model(it));
        for outer in &mut candidates {
            outer.has_layers |= in_model.iter().any(|inner| {
                inner.turns.len() >= outer.turns.len() * MIN_LAYERS
                    && inner.body.len() > 1
                    && inner.body.iter().all(|line| outer.runs(*line))
            });
        }
        let layers = candidates.iter().filter(|it| !self.is_like_step(it));
        let around = layers.filter_map(|it| self.around(it));
        // A launch of the outer loop's own marks it better.
        let is_new = |it: &Candidate| {
            candidates
                .iter()
                .all(|known| known.turns.len() != it.turns.len())
        };
        candidates.extend(Vec::from_iter(
            around.filter(|it| is_new(it) && !self.is_inside_model(it)),
        ));
        candidates.retain(|it| !self.may_be_layer(it));
        candidates
    }

    /// Whether its turns may be the equal layers of a model that has nothing else. Each of them then runs
    /// one submodule or several from one line, and only module frames would show where a pass ends.
    fn may_be_layer(&self, candidate: &Candidate) -> bool {
        let mut body = self.lines(&candidate.body);
        let Some(first) = body.clone().next() else {
            return false;
        };
        let mut sites = self.sequence.sites.iter();
        let is_named =
            sites.any(|site| site.module.is_some() && candidate.runs(site.line as usize));
        let is_submodule = |line: &Line| {
            (line.kind, line.role) == (Kind::Kernel, Role::Forward)
                && line
                    .submodule_callers()
                    .is_some_and(|it| Some(it) == first.submodule_callers())
        };
        !candidate.has_layers && !is_named && body.all(is_submodule)
    }

    /// Whether one turn after another runs the same layers, going by their modules.
    fn repeats_layers(&self, turns: &[usize]) -> bool {
        let modules = |turn: usize| {
            let launches = self.sequence.launches[turns[turn]..turns[turn + 1]].iter();
            let sites = launches.map(|launch| &self.sequence.sites[launch.site as usize]);
            HashSet::from_iter(sites.filter_map(|site| Some((site.line, site.module?))))
        };
        let middle = turns.len() / 2;
        let (first, second) = (modules(middle - 1), modules(middle));
        let by_line = group_by(first.intersection(&second).copied());
        by_line.values().any(|modules| modules.len() >= MIN_LAYERS)
    }

    /// The lines that run between most of these positions and the next.
    pub fn body(&self, turns: &[usize]) -> Vec<usize> {
        let count = turns.len().saturating_sub(1);
        let sampled = count.min(SAMPLED_TURNS);
        let mut seen = vec![(usize::MAX, 0); self.weights.len()];
        for sample in 0..sampled {
            // Neighbours are read together, so that the samples cannot keep time with an outer loop.
            let turn = (sample / 12 * 12 * count / sampled + sample % 12).min(count - 1);
            for at in turns[turn]..turns[turn + 1] {
                let (latest, times) = &mut seen[self.line_at(at)];
                *times += usize::from(std::mem::replace(latest, sample) != sample);
            }
        }
        let is_usual = |line: &usize| {
            seen[*line].1 * 4 >= sampled.max(1) * 3 && self.sequence.lines[*line].is_step_work()
        };
        (0..seen.len()).filter(is_usual).collect()
    }

    /// Whether it loops over layers or parameters: it is one pass or a part of one, and nothing else.
    fn is_inside_model(&self, candidate: &Candidate) -> bool {
        let mut body = self.lines(&candidate.body);
        let Some(first) = body.clone().next() else {
            return true;
        };
        if body.clone().all(|line| line.role == Role::Backward)
            || body.clone().all(|line| line.role == Role::Optimizer)
        {
            return true;
        }
        // A module's `forward` may generate: it runs a whole model and reads the result, again and again.
        if candidate.has_layers && body.clone().any(|line| line.kind != Kind::Kernel) {
            return false;
        }
        let is_same_call =
            |line: &Line| line.role == Role::Forward && line.callers() == first.callers();
        // A model may do some things only in its first call, so those do not count.
        let is_rest_of_call = |(index, line): (usize, &Line)| {
            self.last[index] > candidate.turns[MIN_STEPS - 1]
                && line.kind != Kind::Wait
                && line.is_step_work()
                && !candidate.runs(index)
                && is_same_call(line)
        };
        body.all(is_same_call)
            && self
                .sequence
                .lines
                .iter()
                .map(|line| &**line)
                .enumerate()
                .any(is_rest_of_call)
    }
}
