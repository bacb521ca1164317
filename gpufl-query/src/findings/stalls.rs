//! Findings about what holds up a few steps: checkpoints, other stalls, and loaders that restart.

use std::collections::BTreeSet;

use gpufl_store::{Frame, ProcessId};

use super::context::{Context, MIN_REPEATS};
use super::delays::{Delay, first_steps, name_steps};
use super::evidence::mostly;
use super::finding::{Candidate, FindingKind};
use crate::frames::SourceLine;
use crate::math::sums::{group_by, total};
use crate::steps::{Activity, Loop, LoopKind, Phase};
use crate::units::{counted, duration};

/// Any busy machine has shorter hiccups than this.
const MIN_STALL_NS: u64 = 250_000_000;
const MIN_CHECKPOINT_NS: u64 = 50_000_000;

/// The delays with one activity at one line.
struct Group<'a> {
    line: SourceLine,
    delays: Vec<&'a Delay<'a>>,
}

fn groups<'a>(
    context: &'a Context,
    is_wanted: impl Fn(&Delay) -> bool,
) -> impl Iterator<Item = Group<'a>> {
    let delays = context
        .delays
        .iter()
        .filter(|it| !matches!(it.phase, Phase::StartUp | Phase::Compiling));
    let delays = delays.filter(|delay| is_wanted(delay));
    let groups = group_by(delays.map(|it| ((it.cause.activity, it.cause.line.clone()), it)));
    groups
        .into_iter()
        .map(|((_, line), delays)| Group { line, delays })
}

impl Group<'_> {
    fn ns(&self) -> u64 {
        total(self.delays.iter().map(|delay| delay.ns))
    }

    fn mean_ns(&self) -> u64 {
        self.ns() / self.delays.len() as u64
    }

    /// How often it happened to one process.
    fn times(&self) -> u64 {
        let processes = group_by(self.delays.iter().map(|delay| (delay.process, ())));
        processes.values().map(Vec::len).max().unwrap_or(0) as u64
    }

    /// A cause keeps only its heaviest stack, so all the samples of its activity say more.
    fn stacks<'a>(
        &self,
        context: &Context<'a>,
        processes: &BTreeSet<ProcessId>,
    ) -> Vec<(&'a [Frame], u64)> {
        let activity = self.delays[0].cause.activity;
        let mut stacks = context.samples(processes);
        stacks.retain(|(frames, _)| activity.is_some() && Activity::of(frames) == activity);
        if stacks.is_empty() {
            let seen = self
                .delays
                .iter()
                .filter(|it| it.cause.is_sampled || activity.is_some());
            stacks.extend(seen.map(|it| (context.analysis.frames(&it.cause.origin), it.ns)));
        }
        stacks
    }

    /// `what` is what the thread was doing meanwhile.
    fn candidate(
        &self,
        context: &Context,
        kind: FindingKind,
        what: &str,
        advice: String,
    ) -> Candidate {
        let processes = BTreeSet::from_iter(self.delays.iter().map(|delay| delay.process));
        let mut candidate = context.candidate(kind, self.ns(), processes);
        let outside = self
            .delays
            .iter()
            .filter(|delay| delay.phase != Phase::Steady);
        candidate.whole_ns = candidate
            .whole_ns
            .saturating_add(total(outside.map(|it| it.ns)));
        let stacks = self.stacks(context, &candidate.processes);
        let mean = duration(self.mean_ns() as f64);
        let amount = match self.times() {
            1 => format!("once, for {mean}"),
            times => format!("{}, for {mean} on average", counted(times, "time")),
        };
        let when = name_steps(&self.delays)
            .map_or("between two loops".into(), |steps| format!("at {steps}"));
        Candidate {
            evidence: format!(
                "The job was held up {amount}, {when}, while the thread was {what}.{}",
                mostly("The time is chiefly in", &stacks, Some(&self.line)),
            ),
            one_off: self.times() < 2
                || self.delays.iter().all(|delay| delay.phase == Phase::Stall),
            steps: first_steps(&self.delays),
            source: Some(self.line.clone()),
            advice,
            ..candidate
        }
    }
}

pub fn keep_workers(line: &SourceLine) -> String {
    format!(
        "Give the DataLoader behind {line} persistent_workers=True, so that its workers outlive an epoch, and call iter() on it only once in each."
    )
}

pub fn loader_restarts(context: &Context) -> Vec<Candidate> {
    let restarts = groups(context, |delay| delay.is(Activity::StartingWorkers));
    // A second loader, such as that of an evaluation, has to start once.
    let restarts = restarts.filter(|group| group.times() > 1 || group.delays[0].steps.is_some());
    Vec::from_iter(restarts.map(|group| {
        let what = "starting a DataLoader's workers again, and waiting for their first batch";
        Candidate {
            // It comes back with every epoch, however few were recorded.
            one_off: false,
            ..group.candidate(
                context,
                FindingKind::LoaderRestarts,
                what,
                keep_workers(&group.line),
            )
        }
    }))
}

/// `gaps` are the candidates about long gaps, which may hold a stall that recurs.
pub fn stalls(context: &Context, gaps: &[Candidate]) -> Vec<Candidate> {
    let mut candidates = Vec::new();
    for group in groups(context, |delay| delay.is(Activity::Checkpointing)) {
        let advice = format!(
            "At {}, save in the background (torch.distributed.checkpoint.async_save), or less often.",
            group.line
        );
        let what = Activity::Checkpointing.phrase();
        candidates.extend((group.mean_ns() >= MIN_CHECKPOINT_NS).then(|| Candidate {
            title: "Stall for a checkpoint",
            // The cause is certain, so less of it is worth a word.
            least_share: 0.02,
            ..group.candidate(context, FindingKind::Stall, what, advice)
        }));
    }
    for group in groups(context, is_other_stall) {
        let holds_it = |gaps: &Candidate| {
            let is_same_job = gaps.processes.contains(&group.delays[0].process);
            is_same_job
                && group.delays[0].phase == Phase::Steady
                && gaps.at_stake_ns >= group.ns() / 2
        };
        if group.mean_ns() >= MIN_STALL_NS
            && group.times() < MIN_REPEATS
            && !gaps.iter().any(holds_it)
        {
            let (cause, line) = (group.delays[0].cause, &group.line);
            let (what, advice) = match cause.activity {
                Some(Activity::CollectingGarbage) => (
                    Activity::CollectingGarbage.phrase(),
                    format!(
                        "Call gc.freeze() before the loop at {line}, so that Python's collector skips what start-up made."
                    ),
                ),
                activity if cause.is_sampled => (
                    activity.map_or("running host code", Activity::phrase),
                    format!("Move what {line} runs out of the loop, or to another thread."),
                ),
                _ => (
                    "asleep or not sampled",
                    format!(
                        "Look at what the thread waits for before {line}, such as a file, a lock or a loader."
                    ),
                ),
            };
            candidates.push(group.candidate(context, FindingKind::Stall, what, advice));
        }
    }
    candidates
}

fn is_other_stall(delay: &Delay) -> bool {
    use Activity::{AwaitingRequests, Checkpointing, Compiling, StartingWorkers};
    let has_own_rule = matches!(
        delay.cause.activity,
        Some(Checkpointing | Compiling | StartingWorkers)
    );
    // A program that does not train may rest because nobody has asked it for anything.
    let is_at_work = delay.cause.is_sampled && delay.cause.activity != Some(AwaitingRequests);
    let is_fault = |(turns, _): &(&Loop, _)| is_at_work || turns.kind == LoopKind::Training;
    !has_own_rule && delay.cause.is_idle && delay.steps.as_ref().is_some_and(is_fault)
}
