//! The report's loops, phases and steady state.

use std::sync::Arc;

use gpufl_store::{FrameKind, ProfileType};
use serde::Serialize;

use crate::analysis::Analysis;
use crate::frames::{SourceLine, short_label};
use crate::math::sketch::Quantiles;
use crate::math::sums::{group_by, median, ranked, total};
use crate::source::ProcessRef;
use crate::steps::{self, Activity, LoopKind, Phase};
use crate::time::rfc3339;
use crate::timeline::busy_share;
use crate::units::share;

const MAX_CAUSES: usize = 5;

/// One loop, with every process of a job that runs it.
#[derive(Debug, Serialize)]
pub struct Loop {
    /// What a turn of it is.
    pub kind: LoopKind,
    /// The NVTX range that marks its steps.
    pub range: Option<String>,
    /// The function that holds a step, at its line with the most work.
    pub source: SourceLine,
    /// How many processes run it.
    pub processes: usize,
    /// Its whole steps, in the process that has the most.
    pub count: u64,
    /// Those of them that are in the steady state.
    pub steady_count: u64,
    /// The time of all its steps, in all its processes.
    pub total_ns: u64,
    /// The spread of the steady steps' times. It is exact.
    #[serde(flatten)]
    pub duration: Quantiles,
    /// The median time in which a GPU ran the work of a steady step.
    pub median_busy_ns: u64,
    /// The part of the steady steps in which a GPU ran their work.
    pub busy_share: f64,
    /// The mean number of kernels and copies in a steady step.
    pub operations: u64,
    /// Whether it was traced in windows, so that only the steps that fitted in one are counted.
    pub sampled: bool,
    /// The slow steps, with the greatest excess first.
    pub slow: Vec<SlowStep>,
}

/// A step that took much longer than the usual one.
#[derive(Debug, Serialize)]
pub struct SlowStep {
    /// Its place among the whole steps, from zero.
    pub step: usize,
    /// Its process.
    #[serde(flatten)]
    pub process_ref: ProcessRef,
    /// When it began, in RFC 3339.
    pub start: String,
    /// Its time.
    pub duration_ns: u64,
    /// Its time beyond the usual step's.
    pub excess_ns: u64,
    /// The phase that it counts in.
    pub phase: Phase,
    /// Whether other steps are slow for the same reason.
    pub recurs: bool,
    /// Where its excess went.
    pub causes: Vec<Cause>,
}

/// Where some time went.
#[derive(Debug, Serialize)]
pub struct Cause {
    /// Whether the GPU was idle, and not running this line's work.
    pub idle: bool,
    /// What the thread was doing, if its stack says.
    pub activity: Option<Activity>,
    /// Whether CPU samples found the thread there. If not, it is the launch that ended the gaps.
    pub on_cpu: bool,
    /// The user's line.
    pub source: SourceLine,
    /// The deepest Python frame of its heaviest stack, in a library too.
    pub frame: Option<String>,
    /// On the GPU, the heaviest kernel or copy.
    pub operation: Option<Arc<str>>,
    /// The time.
    pub total_ns: u64,
}

/// One phase. Its times are means over the processes that have a steady state.
#[derive(Debug, Serialize)]
pub struct PhaseTime {
    /// Which it is.
    pub phase: Phase,
    /// Its time.
    pub total_ns: u64,
    /// Its share of the processes' time.
    pub share: f64,
    /// What its long gaps went to.
    pub causes: Vec<Cause>,
}

/// The sums over the steady state. A process that has none is in them whole.
#[derive(Debug, Serialize)]
pub struct SteadyState {
    /// The time in which some operation ran, summed over GPUs.
    pub busy_ns: u64,
    /// The time in which none ran.
    pub idle_ns: u64,
    /// The busy share of the time in which every process on a GPU was traced, if there is any.
    pub busy_share: Option<f64>,
    /// The durations of the selected operations.
    pub gpu_time_ns: u64,
    /// The time that threads were blocked on a GPU.
    pub wait_ns: u64,
}

fn cause(analysis: &Analysis, cause: &steps::Cause) -> Cause {
    let mut frames = analysis.frames(&cause.origin).iter();
    Cause {
        frame: frames
            .rfind(|frame| frame.kind == FrameKind::Python)
            .map(short_label),
        idle: cause.is_idle,
        on_cpu: cause.is_sampled,
        activity: cause.activity,
        source: cause.line.clone(),
        operation: analysis.text(cause.origin.operation),
        total_ns: cause.ns,
    }
}

pub fn loops(analysis: &Analysis) -> Vec<Loop> {
    let rows = analysis.steps.alike(&analysis.source).into_iter();
    let rows = rows.map(|alike| {
        let usual = alike.iter().flat_map(|it| it.usual());
        let mut times = Vec::from_iter(usual.clone().map(|step| step.span.ns()));
        times.sort_unstable();
        let at = |share: f64| times[((times.len() as f64 * share).ceil() as usize).max(1) - 1];
        let longest = alike
            .iter()
            .max_by_key(|it| it.steps.len())
            .unwrap_or(&alike[0]);
        let slow = alike
            .iter()
            .flat_map(|it| it.slow.iter().map(move |slow| (it, slow)));
        let slow = ranked(slow, |(_, slow)| slow.excess_ns).into_iter();
        let slow = slow.map(|(it, slow)| SlowStep {
            step: slow.index,
            process_ref: analysis.source.process_ref(it.process),
            start: rfc3339(it.steps[slow.index].span.start),
            duration_ns: it.steps[slow.index].span.ns(),
            excess_ns: slow.excess_ns,
            phase: it.steps[slow.index].phase,
            recurs: slow.recurs,
            causes: slow.causes.iter().map(|it| cause(analysis, it)).collect(),
        });
        Loop {
            kind: longest.kind,
            range: longest.range.clone(),
            source: longest.line.clone(),
            processes: foldhash::HashSet::from_iter(alike.iter().map(|it| it.process)).len(),
            count: longest.steps.len() as u64,
            steady_count: longest.steady().count() as u64,
            total_ns: total(alike.iter().map(|it| it.total_ns())),
            duration: Quantiles {
                min_ns: at(0.0),
                median_ns: at(0.5),
                p90_ns: at(0.9),
                p99_ns: at(0.99),
                max_ns: at(1.0),
            },
            median_busy_ns: median(usual.clone().map(|step| step.busy_ns)),
            busy_share: share(
                total(usual.clone().map(|step| step.busy_ns)),
                total(times.iter().copied()),
            )
            .min(1.0),
            operations: total(usual.map(|step| step.operations)) / times.len() as u64,
            sampled: alike.iter().any(|it| it.is_sampled),
            slow: slow.collect(),
        }
    });
    rows.collect()
}

pub fn phases(analysis: &Analysis) -> Vec<PhaseTime> {
    let stretches = &analysis.steps.phases;
    let processes = stretches.chunk_by(|a, b| a.process == b.process).count() as u64;
    let whole_ns = total(stretches.iter().map(|it| it.span.ns()));
    let row = |(phase, stretches): (Phase, Vec<&steps::Stretch>)| {
        let ns = total(stretches.iter().map(|it| it.span.ns()));
        let causes = stretches.iter().flat_map(|it| &it.causes);
        let causes = group_by(causes.map(|it| ((it.activity, &it.line), it))).into_values();
        let causes = causes.map(|alike| Cause {
            total_ns: total(alike.iter().map(|it| it.ns)) / processes,
            ..cause(analysis, alike[0])
        });
        let mut causes = ranked(causes, |it| it.total_ns);
        causes.truncate(MAX_CAUSES);
        PhaseTime {
            phase,
            total_ns: ns / processes,
            share: share(ns, whole_ns),
            causes,
        }
    };
    let by_phase = group_by(stretches.iter().map(|it| (it.phase, it)));
    by_phase.into_iter().map(row).collect()
}

pub fn steady_state(analysis: &Analysis) -> Option<SteadyState> {
    analysis.steady.as_ref()?;
    let devices = analysis.steady_timeline().devices.iter();
    let busy_ns = total(devices.clone().flat_map(|it| &it.busy.ns).copied());
    let idle_ns = total(devices.flat_map(|it| &it.idle.ns).copied());
    let sum = |kind| analysis.steady_totals().sum(kind).value;
    Some(SteadyState {
        busy_ns,
        idle_ns,
        busy_share: busy_share(&analysis.steady_timeline().devices),
        gpu_time_ns: sum(ProfileType::GpuTime),
        wait_ns: sum(ProfileType::SyncWait),
    })
}
