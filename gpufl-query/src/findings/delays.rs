//! Lists what held up a loop now and then: its slow steps, and the pauses between loops.

use std::ops::RangeInclusive;

use gpufl_store::ProcessId;

use crate::math::sums::total;
use crate::steps::{Activity, Cause, Loop, LoopKind, Phase, Steps};
use crate::units::counted;

/// How many runs of steps the evidence lists.
const MAX_LISTED: usize = 4;

/// Slow steps in a row that have one cause, or one pause.
pub struct Delay<'a> {
    pub process: ProcessId,
    /// The loop and its steps. A pause has none.
    pub steps: Option<(&'a Loop, RangeInclusive<usize>)>,
    /// That of its last step.
    pub phase: Phase,
    /// The greatest cause of its first step.
    pub cause: &'a Cause,
    /// The time beyond the usual.
    pub ns: u64,
}

impl Delay<'_> {
    pub fn is(&self, activity: Activity) -> bool {
        self.cause.activity == Some(activity)
    }
}

pub fn find(steps: &Steps) -> Vec<Delay<'_>> {
    // A request holds the steps of two other loops.
    let loops = steps.loops.iter().filter(|it| it.kind != LoopKind::Request);
    let mut delays = Vec::from_iter(loops.flat_map(of_loop));
    for pause in steps.phases.iter().filter(|it| it.phase == Phase::Other) {
        delays.extend(pause.causes.first().map(|cause| Delay {
            process: pause.process,
            steps: None,
            phase: pause.phase,
            cause,
            ns: cause.ns,
        }));
    }
    delays
}

pub fn of_loop(turns: &Loop) -> Vec<Delay<'_>> {
    let slow = turns.slow.iter();
    let slow = Vec::from_iter(slow.filter_map(|step| Some((step, step.causes.first()?))));
    let runs = slow.chunk_by(|(a, first), (b, second)| {
        // Without samples, the writing after a checkpoint's last copy is a gap with no cause.
        let is_tail =
            first.activity == Some(Activity::Checkpointing) && second.is_idle && !second.is_sampled;
        a.index + 1 == b.index
            && (is_tail || first.activity.is_some() && first.activity == second.activity)
    });
    Vec::from_iter(runs.map(|run| {
        let (first, cause) = run[0];
        let last = first.index + run.len() - 1;
        Delay {
            process: turns.process,
            steps: Some((turns, first.index..=last)),
            phase: turns.steps[last].phase,
            cause,
            ns: total(run.iter().map(|(step, _)| step.excess_ns)),
        }
    }))
}

/// The delays of the loop that lost most. Ranks have the same ones, and loops count their steps apart.
fn of_main_loop<'a>(delays: &[&Delay<'a>]) -> Vec<(&'a Loop, RangeInclusive<usize>)> {
    let in_steps = delays.iter().filter(|delay| delay.steps.is_some());
    let longest = in_steps.clone().max_by_key(|delay| delay.ns);
    let main = longest.and_then(|delay| Some(delay.steps.as_ref()?.0));
    let runs = in_steps.filter_map(|delay| delay.steps.clone());
    Vec::from_iter(runs.filter(|(turns, _)| main.is_some_and(|main| std::ptr::eq(*turns, main))))
}

/// The step at which each began.
pub fn first_steps(delays: &[&Delay]) -> Vec<usize> {
    let runs = of_main_loop(delays);
    runs.iter().map(|(_, run)| *run.start()).collect()
}

/// Such as `training step 40`, or `decode steps 0 to 30 and 62`. A run of two is one event and its tail.
pub fn name_steps(delays: &[&Delay]) -> Option<String> {
    let runs = of_main_loop(delays);
    let is_long = |run: &RangeInclusive<usize>| run.end() - run.start() > 2;
    let noun = runs.first()?.0.kind.noun();
    // One more number is shorter than "1 other".
    let listed = MAX_LISTED + usize::from(runs.len() == MAX_LISTED + 1);
    let mut names = Vec::from_iter(runs.iter().take(listed).map(|(_, run)| match is_long(run) {
        true => format!("{} to {}", run.start(), run.end()),
        false => run.start().to_string(),
    }));
    if runs.len() > listed {
        names.push(counted((runs.len() - listed) as u64, "other"));
    }
    Some(match names.split_last()? {
        (only, []) if is_long(&runs[0].1) => format!("{noun}s {only}"),
        (only, []) => format!("{noun} {only}"),
        (last, rest) => format!("{noun}s {} and {last}", rest.join(", ")),
    })
}
