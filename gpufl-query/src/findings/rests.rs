//! Tells a server's waits for requests from gaps that are its own fault.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashSet;
use gpufl_store::{Frame, FrameKind, ProcessId, ProfileType};

use super::evidence::mentions;
use crate::analysis::Analysis;
use crate::frames::is_backward;
use crate::math::intervals::Spans;
use crate::math::sums::{sum_by, total};
use crate::source::Origin;
use crate::steps::{Activity, LoopKind, Phase, Steps};
use crate::timeline::Symptom;

/// With less of its gaps on a CPU than this, a thread was waiting for something else.
pub const MIN_BUSY_SHARE: f64 = 0.25;
/// Libraries that run a model and cannot train it.
const INFERENCE_LIBRARIES: &[&str] = &["libnvinfer", "libonnxruntime", "libggml"];
/// What calls a server's handlers. FastAPI runs those that are not `async` in AnyIO's threads.
const SERVERS: &[&str] = &[
    "/uvicorn/",
    "/gunicorn/",
    "/flask/",
    "/aiohttp/web",
    "/grpc/_server.py",
    "/ray/serve/",
    "/socketserver.py",
    "/anyio/_backends/",
];

pub struct Rests {
    /// The call sites whose long gaps are rests.
    pub sites: HashSet<(Symptom, Origin)>,
    /// The part of each server's steady state in which it rests, summed over its GPUs.
    pub ns: BTreeMap<ProcessId, u64>,
}

impl Rests {
    /// A server that mostly sleeps or spins before a call has kept up with its requests. But in a process that
    /// `has_loader`, a sleep before a copy is a wait for the loader.
    pub fn find(analysis: &Analysis, has_loader: impl Fn(ProcessId) -> bool) -> Self {
        let (timeline, servers) = (analysis.steady_timeline(), servers(analysis));
        let (mut sites, mut ns) = (HashSet::default(), BTreeMap::<_, u64>::new());
        for (key @ (symptom, origin), gaps) in &timeline.long_gaps {
            let all = timeline.symptoms[key];
            // Long rests can lie among short, busy gaps, and so can one long compilation among rests.
            let work = (gaps.sampled.iter()).filter(|(sample, _)| {
                Activity::of(analysis.frames(sample)) != Some(Activity::AwaitingRequests)
            });
            let work = work.map(|(_, share)| share).sum::<f64>();
            // What lies around a spin in its loop is sampled too.
            let spins = work < gaps.sampled.values().sum::<f64>() / 2.0;
            let sleeps = spins
                || gaps.on_cpu_ns < all.ns as f64 / 2.0
                || work < MIN_BUSY_SHARE * all.count as f64;
            let is_loading = *symptom == Symptom::GapBeforeUpload && has_loader(origin.process);
            if servers.contains(&origin.process) && sleeps && !is_loading {
                sites.insert(*key);
                if analysis.steps.has_steady_state(origin.process) {
                    *ns.entry(origin.process).or_default() += all.ns;
                }
            }
        }
        let between = between_requests(&analysis.steps);
        let usages = timeline.usages.iter();
        ns.extend(sum_by(
            usages.filter_map(|it| Some((it.process, *between.get(&it.process)?))),
        ));
        Self { sites, ns }
    }
}

/// The processes that run a model or answer requests, and do not train. A graph's stack shows what was captured.
fn servers(analysis: &Analysis) -> BTreeSet<ProcessId> {
    let (mut models, mut trainers) = (BTreeSet::new(), BTreeSet::new());
    for found in &analysis.steps.loops {
        match found.kind {
            LoopKind::Training => _ = trainers.insert(found.process),
            LoopKind::Other => {}
            _ => _ = models.insert(found.process),
        }
    }
    let is_model = |frame: &Frame| match frame.kind {
        FrameKind::Python => {
            frame.function.rsplit('.').next() == Some("forward") || mentions(frame, SERVERS)
        }
        kind => kind == FrameKind::Module || mentions(frame, INFERENCE_LIBRARIES),
    };
    for (origin, _) in analysis.steady_totals().profile(ProfileType::GpuTime) {
        let frames = analysis.frames(origin);
        if trainers.contains(&origin.process) || is_backward(frames) {
            trainers.insert(origin.process);
        } else if !models.contains(&origin.process) && frames.iter().any(is_model) {
            models.insert(origin.process);
        }
    }
    &models - &trainers
}

/// The time in the steady state in which a process whose steps are requests ran none.
fn between_requests(steps: &Steps) -> BTreeMap<ProcessId, u64> {
    let servers = steps.loops.iter().filter(|it| it.is_apart);
    let mut working = BTreeMap::from_iter(servers.map(|it| (it.process, Spans::default())));
    for found in &steps.loops {
        if let Some(spans) = working.get_mut(&found.process) {
            found.steps.iter().for_each(|step| spans.insert(step.span));
        }
    }
    let steady = steps.phases.iter().filter(|it| it.phase == Phase::Steady);
    sum_by(steady.filter_map(|it| {
        let rests = working.get(&it.process)?.outside(it.span);
        Some((it.process, total(rests.into_iter().map(|rest| rest.ns()))))
    }))
}
