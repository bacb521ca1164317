//! Findings about long gaps that recur before one line.

use gpufl_store::Frame;

use super::context::{Context, SiteGroup};
use super::evidence::{deepest, is_loader, mentions};
use super::finding::{Candidate, FindingKind};
use super::rests::MIN_BUSY_SHARE;
use super::stalls::keep_workers;
use crate::frames::SourceLine;
use crate::math::sums::{heaviest, total};
use crate::steps::{Activity, Phase};
use crate::timeline::Symptom;
use crate::totals::Tally;

/// The weight of a sample that fills its gap.
const WHOLE_GAP: f64 = 1e6;
const MIN_SAMPLES: f64 = 8.0;
/// A loader runs the dataset through this file.
const FETCHER: &str = "torch/utils/data/_utils/fetch.py";
/// It maps and unmaps the shared memory in which workers hand over a batch.
const SHARED_MEMORY: &str = "at::MapAllocator";

/// What CPU samples found the feeding thread doing in some gaps. Each gap weighs the same.
struct Samples<'a> {
    stacks: Vec<(&'a [Frame], u64)>,
    /// The share of a gap that they fill.
    share: f64,
}

impl<'a> Samples<'a> {
    fn new(context: &Context<'a>, symptom: Symptom, sites: &SiteGroup) -> Self {
        let long_gaps = &context.analysis.steady_timeline().long_gaps;
        let gaps = sites
            .origins
            .iter()
            .filter_map(|(origin, _)| long_gaps.get(&(symptom, *origin)));
        let stacks =
            Vec::from_iter(gaps.flat_map(|gaps| &gaps.sampled).map(|(origin, share)| {
                (context.analysis.frames(origin), (share * WHOLE_GAP) as u64)
            }));
        let gaps = total(stacks.iter().map(|(_, weight)| *weight)) as f64 / WHOLE_GAP;
        let share = (gaps / sites.occurrences.count as f64).min(1.0);
        Self { stacks, share }
    }

    fn is_busy(&self) -> bool {
        self.share >= MIN_BUSY_SHARE
    }

    fn are_mostly(&self, is_wanted: impl Fn(&[Frame]) -> bool) -> bool {
        let votes = self
            .stacks
            .iter()
            .map(|(frames, weight)| (is_wanted(frames), *weight));
        heaviest(votes) == Some(true)
    }

    fn mostly_mention(&self, part: &str) -> bool {
        self.is_busy()
            && self.are_mostly(|frames| frames.iter().any(|frame| mentions(frame, &[part])))
    }

    fn main_line(&self) -> Option<SourceLine> {
        heaviest(
            self.stacks
                .iter()
                .map(|(frames, weight)| (SourceLine::of(frames), *weight)),
        )
    }

    /// The user's line that takes batches from a loader.
    fn loader_line(&self) -> Option<SourceLine> {
        heaviest(self.stacks.iter().filter_map(|(frames, weight)| {
            let loader = frames.iter().position(is_loader)?;
            Some((SourceLine::of(&frames[..loader]), *weight))
        }))
    }
}

pub fn long_gaps(context: &Context) -> Vec<Candidate> {
    let mut candidates = Vec::new();
    for symptom in [Symptom::GapBeforeUpload, Symptom::LongGap] {
        for (line, sites) in context.sites_by(symptom, |origin| context.analysis.line(origin)) {
            if context.is_in_loop(symptom, &sites) {
                candidates.extend(candidate(context, symptom, line, &sites));
            }
        }
    }
    candidates
}

fn candidate(
    context: &Context,
    symptom: Symptom,
    line: SourceLine,
    sites: &SiteGroup,
) -> Option<Candidate> {
    let samples = Samples::new(context, symptom, sites);
    let explained_ns = explained_ns(context, sites, &samples);
    let ns = sites.occurrences.ns.saturating_sub(explained_ns);
    if ns <= explained_ns {
        return None;
    }
    let is_upload = symptom == Symptom::GapBeforeUpload;
    let (kind, advice) = diagnose(context, sites, &samples, &line, is_upload);
    let (times, mean) = sites.times_and_mean();
    let what = if is_upload {
        "copied data to it"
    } else {
        "gave it work"
    };
    let mut evidence =
        format!("The GPU stood idle {times} times, for {mean} on average, until this line {what}.");
    if samples.is_busy() {
        let place = deepest(&samples.stacks, Some(&line));
        evidence += &format!(
            " For about {:.0}% of a gap, the thread was on a CPU{}.",
            samples.share * 100.0,
            place
                .map(|place| format!(", chiefly in {place}"))
                .unwrap_or_default(),
        );
    } else if would_be_sampled(context, sites) {
        evidence += " The thread was off the CPU for most of that time.";
    } else {
        evidence += " There are too few CPU samples to say why.";
    }
    Some(Candidate {
        source: Some(line),
        evidence,
        advice,
        ..context.candidate(kind, ns, sites.processes())
    })
}

fn diagnose(
    context: &Context,
    sites: &SiteGroup,
    samples: &Samples,
    line: &SourceLine,
    is_upload: bool,
) -> (FindingKind, String) {
    use FindingKind::{LoaderRestarts, SlowHostCode, StarvedInput};
    let is_loading = |frames: &[Frame]| Activity::of(frames) == Some(Activity::LoadingData);
    let is_starting = |frames: &[Frame]| Activity::of(frames) == Some(Activity::StartingWorkers);
    let loader = samples.loader_line().unwrap_or_else(|| line.clone());
    let busy_line = samples.main_line().filter(|_| samples.is_busy());
    let has_loader = (sites.processes().iter())
        .any(|it| context.sampled.get(it).is_some_and(|it| it.has_loader));
    let by_symptom = if is_upload {
        StarvedInput
    } else {
        SlowHostCode
    };

    // Starting workers is mostly sleep, so any share of the gaps will do.
    if samples.are_mostly(is_starting) {
        return (LoaderRestarts, keep_workers(&loader));
    }
    if samples.mostly_mention(FETCHER) {
        let advice = format!(
            "The DataLoader that {loader} reads has no workers, so it makes each batch in this thread. Give it num_workers and pin_memory=True."
        );
        return (StarvedInput, advice);
    }
    if samples.mostly_mention(SHARED_MEMORY) || samples.is_busy() && samples.are_mostly(is_loading)
    {
        let advice = format!(
            "This thread receives and frees the workers' batches. Give the DataLoader behind {loader} pin_memory=True, which moves that to another thread."
        );
        return (by_symptom, advice);
    }
    match busy_line {
        // Where a loader makes the batches, other code before the copy is not a part of the input.
        Some(busy) if is_upload && !has_loader => (
            StarvedInput,
            format!(
                "Prepare the next batch while the GPU works: move {busy} to loader workers or to a thread that prefetches, or do it on the GPU."
            ),
        ),
        Some(busy) => (
            SlowHostCode,
            format!(
                "Speed up what {busy} runs, or move it to another thread. The gpu-idle flame graph shows it."
            ),
        ),
        None if is_upload => (
            StarvedInput,
            format!(
                "Prepare the next batch for {line} while the GPU works: add loader workers, prefetch, or move preprocessing to the GPU."
            ),
        ),
        None => (
            SlowHostCode,
            format!(
                "Speed up what runs before {line}, or move it to another thread. The gpu-idle flame graph shows it."
            ),
        ),
    }
}

/// Whether these gaps are long enough that a busy thread would have left samples in them.
fn would_be_sampled(context: &Context, sites: &SiteGroup) -> bool {
    let processes = sites.processes();
    let time: Tally = processes
        .iter()
        .filter_map(|it| Some(context.sampled.get(it)?.time))
        .sum();
    time.value > 0 && sites.occurrences.ns as f64 * time.count / time.value as f64 >= MIN_SAMPLES
}

/// The part of the gaps that has a finding of its own: compiling, checkpoints and restarts.
fn explained_ns(context: &Context, sites: &SiteGroup, samples: &Samples) -> u64 {
    let (processes, mut ns) = (sites.processes(), 0u64);
    for activity in [
        Activity::Compiling,
        Activity::Checkpointing,
        Activity::StartingWorkers,
    ] {
        let is_it = |frames: &[Frame]| Activity::of(frames) == Some(activity);
        if activity == Activity::Compiling && samples.are_mostly(is_it) {
            return sites.occurrences.ns;
        }
        if samples.stacks.iter().any(|(frames, _)| is_it(frames)) {
            let own = context
                .delays
                .iter()
                .filter(|it| it.is(activity) && processes.contains(&it.process));
            ns = ns.saturating_add(total(
                own.filter(|it| it.phase == Phase::Steady).map(|it| it.ns),
            ));
        }
    }
    ns
}
