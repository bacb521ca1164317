//! Says where the time of a step or a stretch went.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;

use foldhash::HashMap;
use gpufl_store::{ProcessId, Stack, StackId};

use super::model::Cause;
use crate::frames::SourceLine;
use crate::launches::{Activity, IdlePart, Sequence};
use crate::math::intervals::Span;
use crate::math::sums::{ranked, total};
use crate::source::{Name, Origin};

const MAX_CAUSES: usize = 5;

/// Whether the GPU was idle, what the thread was doing, and the user's line.
type Key = (bool, Option<Activity>, SourceLine);
/// Whether the GPU was idle, whether the thread was sampled, the stack and the operation.
type Place = (bool, bool, Option<StackId>, Option<Name>);

/// Time by cause, each with the time of its heaviest stack.
pub type Account = BTreeMap<Key, (Cause, u64)>;

/// What each stack says. It is worked out when first needed, and once for all processes.
pub struct Stacks<'a> {
    stacks: &'a HashMap<StackId, Stack>,
    known: RefCell<HashMap<StackId, (Option<Activity>, SourceLine)>>,
}

impl<'a> Stacks<'a> {
    pub fn new(stacks: &'a HashMap<StackId, Stack>) -> Self {
        Self {
            stacks,
            known: RefCell::default(),
        }
    }

    fn describe(&self, id: Option<StackId>) -> Option<(Option<Activity>, SourceLine)> {
        let frames = self.stacks.get(&id?)?.frames();
        let mut known = self.known.borrow_mut();
        Some(
            known
                .entry(id?)
                .or_insert_with(|| (Activity::of(frames), SourceLine::of(frames)))
                .clone(),
        )
    }

    fn is(&self, id: Option<StackId>, activity: Activity) -> bool {
        self.describe(id)
            .is_some_and(|(known, _)| known == Some(activity))
    }
}

pub struct Explainer<'a> {
    process: ProcessId,
    sequence: &'a Sequence,
    stacks: &'a Stacks<'a>,
    is_thinned: bool,
    /// For each of the sequence's idle parts, the stack that it is put under.
    blamed: Vec<(Option<StackId>, bool)>,
}

impl<'a> Explainer<'a> {
    pub fn new(process: ProcessId, sequence: &'a Sequence, stacks: &'a Stacks<'a>) -> Self {
        let mut explainer = Self {
            process,
            sequence,
            stacks,
            is_thinned: sequence.sites.iter().any(|site| site.is_muted()),
            blamed: Vec::new(),
        };
        let gaps = sequence.idle.chunk_by(|a, b| a.gap == b.gap);
        explainer.blamed = gaps.flat_map(|gap| explainer.blame(gap)).collect();
        explainer
    }

    /// A thread that compiles or saves also sleeps, on other processes or on the disk. If that is most
    /// of what the samples of a gap show, the rest of the gap goes to it too.
    fn blame(&self, gap: &[IdlePart]) -> Vec<(Option<StackId>, bool)> {
        let sampled = gap.iter().filter(|part| !part.sampled.is_empty());
        let sampled_ns = total(sampled.clone().map(|part| part.ns));
        let sleepers = [
            Activity::Compiling,
            Activity::Checkpointing,
            Activity::StartingWorkers,
        ];
        let main = sleepers.into_iter().find_map(|activity| {
            let own = sampled
                .clone()
                .filter(|part| self.stacks.is(part.stack, activity));
            let ns = total(own.clone().map(|part| part.ns));
            let is_main = ns > sampled_ns / 2 && ns >= gap[0].gap.ns() / 20;
            own.max_by_key(|part| part.ns).filter(|_| is_main)
        });
        let blame = |part: &IdlePart| match main {
            Some(main) if part.sampled.is_empty() => (main.stack, true),
            _ => (part.stack, !part.sampled.is_empty()),
        };
        gap.iter().map(blame).collect()
    }

    /// The indices of the idle parts whose gaps overlap `span`.
    fn parts(&self, span: Span) -> impl Iterator<Item = usize> {
        let idle = &self.sequence.idle;
        let from = idle.partition_point(|part| part.gap.end <= span.start);
        (from..idle.len()).take_while(move |at| idle[*at].gap.start < span.end)
    }

    /// How much of an idle part falls in `span`.
    fn ns_inside(&self, at: usize, span: Span) -> u64 {
        let part = &self.sequence.idle[at];
        let whole = if part.sampled.is_empty() {
            part.gap
        } else {
            part.sampled.intersect(part.gap)
        };
        (part.ns as f64 * whole.intersect(span).ns() as f64 / whole.ns().max(1) as f64) as u64
    }

    /// The idle time in `span` that went to compiling, and from when until when.
    pub fn compiling(&self, span: Span) -> (u64, Span) {
        let (mut ns, mut reach) = (0u64, Span::default());
        for at in self.parts(span) {
            if self.stacks.is(self.blamed[at].0, Activity::Compiling) {
                ns = ns.saturating_add(self.ns_inside(at, span));
                reach = reach.hull(self.sequence.idle[at].sampled);
            }
        }
        (ns, reach.intersect(span))
    }

    /// Whether a CPU sample found the thread at work in an idle part. To spin for a request is no work.
    fn is_work(&self, at: usize) -> bool {
        let (stack, is_sampled) = self.blamed[at];
        is_sampled && !self.stacks.is(stack, Activity::AwaitingRequests)
    }

    /// The time of the long gaps in `span` in which no CPU sample shows work.
    pub fn resting_ns(&self, span: Span) -> u64 {
        let parts = self.parts(span).filter(|at| !self.is_work(*at));
        total(parts.map(|at| self.ns_inside(at, span)))
    }

    /// The CPU time that the samples of work in the long gaps of `span` stand for.
    pub fn cpu_ns(&self, span: Span) -> u64 {
        let parts = self.parts(span).filter(|at| self.is_work(*at));
        total(parts.map(|at| self.sequence.idle[at].cpu_ns))
    }

    /// Whether a `DataLoader` ran in any long gap.
    pub fn has_loader(&self) -> bool {
        let activities = [Activity::LoadingData, Activity::StartingWorkers];
        let mut stacks = self.blamed.iter().map(|part| part.0);
        stacks.any(|stack| activities.iter().any(|it| self.stacks.is(stack, *it)))
    }

    /// The time that `activity` has in the gap that `span` begins with.
    pub fn at_start(&self, span: Span, activity: Activity) -> u64 {
        let parts = self.parts(Span::lasting(span.start, 1));
        let parts = parts.filter(|at| self.stacks.is(self.blamed[*at].0, activity));
        total(parts.map(|at| self.ns_inside(at, span)))
    }

    /// Where the time of `span` went: its long gaps, and the launches at `positions`. What has no
    /// stack of its own goes to `line`.
    pub fn account(&self, span: Span, positions: Range<usize>, line: &SourceLine) -> Account {
        let mut places = HashMap::<Place, u64>::default();
        let mut add = |place, ns: u64| {
            let sum = places.entry(place).or_default();
            *sum = sum.saturating_add(ns);
        };
        let mut long = Vec::new();
        for at in self.parts(span) {
            let (stack, is_sampled) = self.blamed[at];
            add((true, is_sampled, stack, None), self.ns_inside(at, span));
            long.push(self.sequence.idle[at].gap.intersect(span));
        }
        long.dedup();
        let (mut end, mut long) = (span.start, long.into_iter().peekable());
        for launch in &self.sequence.launches[positions] {
            let site = &self.sequence.sites[launch.site as usize];
            // In a thinned log, the time may be that of any launch which this one stands for.
            let is_own = !self.is_thinned || launch.operations == 1;
            let stack = site.origin.stack.filter(|_| is_own);
            let operation = site.origin.operation.filter(|_| is_own);
            let mut idle_ns = Span::new(end, launch.end)
                .ns()
                .saturating_sub(launch.busy_ns);
            while let Some(gap) = long.next_if(|gap| gap.end <= launch.end) {
                idle_ns = idle_ns.saturating_sub(gap.ns());
            }
            add((false, false, stack, operation), launch.busy_ns);
            add((true, false, stack, None), idle_ns);
            end = end.max(launch.end);
        }

        let mut places = Vec::from_iter(places.into_iter().filter(|(_, ns)| *ns > 0));
        places.sort_by_key(|(place, _)| (place.2, place.1));
        let mut account = Account::new();
        for ((is_idle, is_sampled, stack, operation), ns) in places {
            let (activity, line) = self
                .stacks
                .describe(stack)
                .unwrap_or_else(|| (None, line.clone()));
            let origin = Origin {
                stack,
                operation,
                ..Origin::of_process(self.process)
            };
            let new = Cause {
                is_idle,
                activity,
                line: line.clone(),
                origin,
                is_sampled,
                ns: 0,
            };
            let (cause, heaviest) = account.entry((is_idle, activity, line)).or_insert((new, 0));
            cause.ns = cause.ns.saturating_add(ns);
            if ns > *heaviest {
                (cause.origin, cause.is_sampled, *heaviest) = (origin, is_sampled, ns);
            }
        }
        account
    }
}

/// The greatest causes in `account`, less the mean that each has in the `usual` accounts. None
/// exceeds `most_ns`, although several GPUs may have been idle at once.
pub fn beyond(account: Account, usual: &[Account], most_ns: u64) -> Vec<Cause> {
    let causes = account.into_iter().map(|(key, (mut cause, _))| {
        let ns = total(usual.iter().filter_map(|it| Some(it.get(&key)?.0.ns)));
        cause.ns = cause.ns.saturating_sub(ns / usual.len().max(1) as u64);
        cause
    });
    let mut causes = ranked(causes, |cause| cause.ns);
    let least = causes.first().map_or(0, |cause| cause.ns / 20);
    causes.retain(|cause| cause.ns > least);
    causes.truncate(MAX_CAUSES);
    for cause in &mut causes {
        cause.ns = cause.ns.min(most_ns);
    }
    causes
}
