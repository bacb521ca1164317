//! Compilers that run again for new shapes. A first compilation is no fault, and shows in the phases.

use std::collections::BTreeSet;

use gpufl_store::{Frame, ProcessId, ProfileType};

use super::context::{Context, MIN_REPEATS};
use super::delays::{Delay, first_steps, name_steps, of_loop};
use super::evidence::{mentions, mostly};
use super::finding::{Candidate, FindingKind};
use crate::math::sums::{group_by, heaviest, total};
use crate::source::Origin;
use crate::steps::{Activity, LoopKind, Phase};
use crate::timeline::Symptom;
use crate::units::duration;

/// Compiling for the backward pass, for dynamic shapes and for CUDA graphs takes this many steps.
const WARM_UP_STEPS: usize = 4;
const MIN_RECOMPILE_NS: u64 = 100_000_000;
/// A library also compiles for the first evaluation, and for an epoch's last, smaller batch.
const MIN_LIBRARY_RECOMPILES: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Compiler {
    TorchCompile,
    Triton,
    Xla,
    CudnnAttention,
    Cudnn,
    Other,
}

impl Compiler {
    /// The outermost one, since `torch.compile` runs Triton, and cuDNN runs NVRTC.
    fn of(frames: &[Frame]) -> Self {
        let compiles =
            |frame: &&Frame| Activity::of(std::slice::from_ref(frame)) == Some(Activity::Compiling);
        let first = frames.iter().find(compiles);
        let is = |parts: &[&str]| first.is_some_and(|frame| mentions(frame, parts));
        let has = |parts: &[&str]| frames.iter().any(|frame| mentions(frame, parts));
        if is(&["torch/_dynamo/", "torch/_inductor/", "torch/_functorch/"]) {
            Self::TorchCompile
        } else if is(&["triton/"]) {
            Self::Triton
        } else if is(&["jax/", "xla::"]) {
            Self::Xla
        } else if has(&["cudnn_attention", "cudnn_SDP"]) {
            Self::CudnnAttention
        } else if has(&["libcudnn", "cudnn_frontend::"]) {
            Self::Cudnn
        } else {
            Self::Other
        }
    }

    fn runs_in(self, frames: &[Frame]) -> bool {
        Activity::of(frames) == Some(Activity::Compiling) && Self::of(frames) == self
    }

    fn name(self) -> &'static str {
        match self {
            Self::TorchCompile => "torch.compile",
            Self::Triton => "Triton",
            Self::Xla => "XLA",
            Self::CudnnAttention | Self::Cudnn => "cuDNN",
            Self::Other => "A run-time compiler",
        }
    }

    /// How to keep it from compiling again.
    fn for_new_shapes(self) -> &'static str {
        match self {
            Self::TorchCompile => {
                "Or compile with dynamic=True. TORCH_LOGS=recompiles says what changed."
            }
            Self::Triton => {
                "Or take what varies out of the kernel's tl.constexpr arguments and its autotune key."
            }
            Self::Xla => "JAX_EXPLAIN_CACHE_MISSES=1 says what changed.",
            Self::CudnnAttention => {
                "Or choose another attention back end there, with torch.nn.attention.sdpa_kernel."
            }
            Self::Cudnn => "Where shapes must vary, leave torch.backends.cudnn.benchmark off.",
            Self::Other => "Or run each shape once before the work begins.",
        }
    }

    /// Libraries compile a little in any job.
    fn is_library(self) -> bool {
        matches!(self, Self::CudnnAttention | Self::Cudnn | Self::Other)
    }
}

pub fn compiling(context: &Context) -> Vec<Candidate> {
    let costs = costs(context).into_iter().map(|(origin, ns)| {
        let compiler = Compiler::of(context.analysis.frames(&origin));
        ((context.job(origin.process), compiler), (origin, ns))
    });
    let compilers = group_by(costs).into_iter();
    compilers
        .filter_map(|((_, compiler), costs)| candidate(context, compiler, &costs))
        .collect()
}

/// The idle time that went to compiling, and the GPU time that went to tuning.
fn costs(context: &Context) -> Vec<(Origin, u64)> {
    let (steps, totals) = (&context.analysis.steps, context.analysis.totals());
    let outside = steps.phases.iter().flat_map(|stretch| &stretch.causes);
    let loops = steps
        .loops
        .iter()
        .filter(|it| it.kind != LoopKind::Request && context.has_steady_state(it.process));
    let inside = loops.flat_map(|it| {
        it.slow
            .iter()
            .filter(|step| it.steps[step.index].phase == Phase::Steady)
    });
    let causes = outside.chain(inside.flat_map(|step| &step.causes));
    let causes =
        causes.filter(|cause| cause.is_idle && cause.activity == Some(Activity::Compiling));

    // Without phases, only the time that samples found in the compiler is known.
    let idle = totals
        .profile(ProfileType::GpuIdle)
        .filter(|(origin, _)| !context.has_steady_state(origin.process));
    let idle = idle.map(|(origin, time)| (*origin, time.value));
    let work = totals.profile(ProfileType::GpuTime);
    let sites = idle.chain(work.map(|(origin, time)| (*origin, context.observed_ns(origin, time))));
    let sites = sites.filter(|(origin, _)| context.activity(origin) == Some(Activity::Compiling));
    causes
        .map(|cause| (cause.origin, cause.ns))
        .chain(sites)
        .collect()
}

fn candidate(context: &Context, compiler: Compiler, costs: &[(Origin, u64)]) -> Option<Candidate> {
    let analysis = context.analysis;
    let processes = BTreeSet::from_iter(costs.iter().map(|(origin, _)| origin.process));
    let is_own = |delay: &&Delay| {
        processes.contains(&delay.process)
            && delay.is(Activity::Compiling)
            && Compiler::of(analysis.frames(&delay.cause.origin)) == compiler
    };
    let is_late = |delay: &&Delay| {
        delay
            .steps
            .as_ref()
            .is_some_and(|(_, run)| *run.end() >= WARM_UP_STEPS)
    };
    let again = Vec::from_iter(context.delays.iter().filter(is_own).filter(is_late));

    let ns = total(costs.iter().map(|(_, ns)| *ns));
    let mut stacks = context.samples(&processes);
    stacks.retain(|(frames, _)| compiler.runs_in(frames));
    let lines = costs
        .iter()
        .map(|(origin, ns)| (analysis.line(origin), *ns));
    // A compiler's own threads have no line of the program.
    let line = heaviest(lines.clone().filter(|(line, _)| line.file.is_some()))
        .or_else(|| heaviest(lines))?;
    let mut evidence = format!(
        "{} compiled and tuned for {} in all. ",
        compiler.name(),
        duration(ns as f64)
    );
    let (stake_ns, one_off) = match name_steps(&again) {
        Some(steps) => {
            let runs = again.iter().filter_map(|delay| delay.steps.clone());
            let times = runs.flat_map(|(_, run)| run).count();
            (!compiler.is_library() || times >= MIN_LIBRARY_RECOMPILES * processes.len())
                .then_some(())?;
            evidence +=
                &format!("It compiled again at {steps}, which usually means that a shape changed.");
            let requests = analysis
                .steps
                .loops
                .iter()
                .filter(|it| it.kind == LoopKind::Request);
            let requests = Vec::from_iter(requests.flat_map(of_loop));
            let waiting = name_steps(&Vec::from_iter(requests.iter().filter(is_own)));
            evidence.extend(waiting.map(|requests| format!(" That held up {requests}.")));
            let ns = total(again.iter().map(|delay| delay.ns));
            (ns, again.iter().all(|delay| delay.phase != Phase::Steady))
        }
        None => {
            evidence += "It compiled again and again for the same call, which usually means that a shape changes.";
            (recurring_ns(context, compiler, &processes), false)
        }
    };
    (stake_ns >= MIN_RECOMPILE_NS).then_some(())?;
    let whole_ns = context.working_ns(&processes).max(stake_ns);
    Some(Candidate {
        evidence: evidence + &mostly("The time is chiefly in", &stacks, Some(&line)),
        advice: format!(
            "Pad the inputs of {line} to a few fixed shapes. {}",
            compiler.for_new_shapes()
        ),
        steps: first_steps(&again),
        one_off,
        source: Some(line),
        processes,
        ..Candidate::new(FindingKind::Compiling, stake_ns, whole_ns)
    })
}

/// In processes with no steady state: the compiling before calls that have to wait for it time after time.
fn recurring_ns(context: &Context, compiler: Compiler, processes: &BTreeSet<ProcessId>) -> u64 {
    let analysis = context.analysis;
    let sites = analysis
        .timeline()
        .long_gaps
        .iter()
        .filter(|((symptom, origin), _)| {
            *symptom != Symptom::LongGapAfterWait
                && processes.contains(&origin.process)
                && !context.has_steady_state(origin.process)
                && !context.is_in_delay(origin)
        });
    let calls = group_by(sites.map(|(site, gaps)| {
        let own = gaps
            .sampled
            .iter()
            .filter(|(origin, _)| compiler.runs_in(analysis.frames(origin)));
        let (times, all) = (
            own.map(|(_, share)| share).sum::<f64>(),
            analysis.timeline().symptoms[site],
        );
        (
            (site.1.process, site.1.stack),
            (times, all.ns as f64 * (times / all.count as f64).min(1.0)),
        )
    }));
    total(calls.into_values().filter_map(|parts| {
        let (times, ns) = parts
            .iter()
            .fold((0.0, 0.0), |sum, it| (sum.0 + it.0, sum.1 + it.1));
        (times >= MIN_REPEATS as f64).then_some(ns as u64)
    }))
}
