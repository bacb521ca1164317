//! Findings about short gaps: launches that come too late, and waits that empty the queue.

use gpufl_store::FrameKind;

use super::context::{Context, SiteGroup};
use super::evidence::{mentions, model_call, mostly};
use super::finding::{Candidate, FindingKind};
use crate::math::sums::{heaviest, total};
use crate::steps::{Loop, LoopKind};
use crate::timeline::Symptom;
use crate::totals::Tally;
use crate::units::{count, duration};

/// A loop of launches leaves at least this many gaps.
const MIN_SHORT_GAPS: u64 = 100;
/// The least that tracing adds to a launch on an H200's host, from native code and from PyTorch. The
/// job does not lose that part of a gap when it runs alone.
const TRACING_NS: [u64; 2] = [2_500, 5_000];

/// Many short gaps, wherever in a job they are, each ended by a launch that came too late.
pub fn launch_bound(context: &Context) -> Vec<Candidate> {
    let jobs = context.sites_by(Symptom::ShortGap, |origin| context.job(origin.process));
    let loops = jobs
        .into_values()
        .filter(|sites| sites.occurrences.count >= MIN_SHORT_GAPS);
    loops
        .filter_map(|sites| late_launches(context, &sites))
        .collect()
}

fn late_launches(context: &Context, sites: &SiteGroup) -> Option<Candidate> {
    let own_ns = sites.origins.iter().map(|(origin, gaps)| {
        let mut frames = context.analysis.frames(origin).iter();
        let is_python = frames.any(|frame| frame.kind == FrameKind::Python);
        gaps.count * TRACING_NS[usize::from(is_python)]
    });
    let lost_ns = sites.occurrences.ns.saturating_sub(total(own_ns));
    let mut candidate = context.candidate(FindingKind::LaunchBound, lost_ns, sites.processes());
    let work = context
        .work()
        .filter(|(origin, _)| candidate.processes.contains(&origin.process));
    let work: Tally = work.map(|(_, tally)| tally).sum();
    let (stacks, line) = (
        sites.stacks(context.analysis),
        sites.main_line(context.analysis)?,
    );
    let call = model_call(&stacks).unwrap_or_else(|| line.clone());
    let (times, mean) = sites.times_and_mean();
    let gaps = format!(
        "The GPU ran out of work {times} times, and waited {mean} on average for the next launch. An operation takes {} on average.{}",
        duration(work.value as f64 / work.count.max(1.0)),
        mostly("The late launches are chiefly from", &stacks, Some(&line)),
    );
    let mut frames = stacks.iter().flat_map(|(frames, _)| *frames);
    let is_compiled = frames.any(|frame| mentions(frame, &["torch/_inductor/"]));
    match context.main_loop(&candidate.processes) {
        Some(decode) if decode.kind == LoopKind::Decode => {
            candidate.title = "Launch-bound decode";
            candidate.evidence = format!("{} {gaps}", each_token(decode));
            candidate.advice = format!(
                "Replay each token as one CUDA graph: at {call}, use a static KV cache and torch.compile(mode=\"reduce-overhead\"), or a serving engine that does. Batching requests also shares the launches."
            );
        }
        _ if is_compiled => {
            candidate.evidence = gaps;
            candidate.advice = format!(
                "Compile more of the step around {call}, with mode=\"reduce-overhead\" so that it replays CUDA graphs, or raise the batch size."
            );
        }
        _ => {
            candidate.evidence = gaps;
            candidate.advice = format!(
                "Launch fewer, larger kernels from {call}: capture the loop in a CUDA graph, fuse it (torch.compile), or raise the batch size."
            );
        }
    }
    candidate.source = Some(line);
    Some(candidate)
}

fn each_token(decode: &Loop) -> String {
    let steps = decode.usual().count().max(1) as f64;
    format!(
        "A token takes {}, in which the GPU runs {} operations for {}.",
        duration(total(decode.usual().map(|step| step.span.ns())) as f64 / steps),
        count(total(decode.usual().map(|step| step.operations)) as f64 / steps),
        duration(total(decode.usual().map(|step| step.busy_ns)) as f64 / steps),
    )
}

/// Waits that empty the GPU's queue. The gaps after a wait count against it up to its own length,
/// since the thread could have queued that much work in the meantime.
pub fn waits(context: &Context) -> Vec<Candidate> {
    let analysis = context.analysis;
    let lines = context.sites_by(Symptom::GapAfterWait, |origin| analysis.line(origin));
    let candidate = |(line, sites): (_, SiteGroup)| {
        let origins = sites.origins.iter();
        let api =
            heaviest(origins.map(|(origin, gaps)| (analysis.driver_function(origin), gaps.ns)));
        let (times, mean) = sites.times_and_mean();
        Candidate {
            evidence: format!(
                "{} emptied the GPU's queue {times} times. Each time, the GPU then stood idle for {mean} on average.{}",
                api.flatten().as_deref().unwrap_or("A wait"),
                mostly("The wait is in", &sites.stacks(analysis), Some(&line)),
            ),
            advice: format!(
                "At {line}, keep the value on the GPU and read it every so many steps. In PyTorch, .item(), .cpu(), print, `if tensor` and copies without non_blocking=True all wait."
            ),
            source: Some(line),
            ..context.candidate(
                FindingKind::WaitInLoop,
                sites.occurrences.ns,
                sites.processes(),
            )
        }
    };
    let recurring = lines.into_iter().filter(|(_, sites)| sites.recurs());
    recurring.map(candidate).collect()
}
