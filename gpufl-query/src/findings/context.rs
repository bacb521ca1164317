//! What the rules share: how long each process ran, and its call sites by symptom.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;
use gpufl_store::{Frame, ProcessId, ProfileType};

use super::delays::{self, Delay};
use super::evidence::is_loader;
use super::finding::{Candidate, FindingKind};
use super::rests::Rests;
use crate::analysis::Analysis;
use crate::frames::{SourceLine, without_capture};
use crate::math::intervals::Span;
use crate::math::sums::{heaviest, sum_by, total};
use crate::source::{Name, Origin};
use crate::steps::{Activity, Loop, LoopKind, Phase};
use crate::timeline::{Occurrences, Symptom};
use crate::totals::Tally;
use crate::units::{count, duration};

/// What happens less often is start-up or an accident, not a loop.
pub const MIN_REPEATS: u64 = 8;
/// Compiling and tuning leave fewer long gaps than this at one line.
const MAX_WARM_UP_GAPS: u64 = 100;

pub struct Context<'a> {
    pub analysis: &'a Analysis,
    pub delays: Vec<Delay<'a>>,
    /// The processes that a checkpoint delayed.
    checkpointers: BTreeSet<ProcessId>,
    /// The processes that have CPU samples.
    pub sampled: BTreeMap<ProcessId, Sampled>,
    /// The part of each process's operations that the timeline has. Weights and aggregates give the rest.
    observed: BTreeMap<ProcessId, f64>,
    /// The length of each steady state.
    steady_ns: BTreeMap<ProcessId, u64>,
    /// That length for each GPU of a process. Without a steady state, it is the GPU time plus the
    /// recurring gaps. Shares are of this, and not of wall time, which start-up would dilute.
    running_ns: HashMap<ProcessId, u64>,
    rests: Rests,
    /// The number of operations, by process and GPU.
    operations: HashMap<(ProcessId, Option<Name>), u64>,
}

/// What the CPU samples of a process show.
#[derive(Default)]
pub struct Sampled {
    /// Their number and their time.
    pub time: Tally,
    pub has_loader: bool,
}

fn sampled(analysis: &Analysis) -> BTreeMap<ProcessId, Sampled> {
    let mut processes = BTreeMap::<_, Sampled>::new();
    for (origin, time) in analysis.totals().profile(ProfileType::CpuTime) {
        let seen = processes.entry(origin.process).or_default();
        seen.time += time;
        seen.has_loader = seen.has_loader || analysis.frames(origin).iter().any(is_loader);
    }
    processes
}

fn observed(analysis: &Analysis) -> BTreeMap<ProcessId, f64> {
    let usages = analysis.steady_timeline().usages.iter();
    let seen = sum_by(usages.map(|usage| (usage.process, usage.operations as f64)));
    let work = analysis.steady_totals().profile(ProfileType::GpuTime);
    let all = sum_by(work.map(|(origin, time)| (origin.process, time.count)));
    let part = |(process, all): (_, f64)| {
        (
            process,
            seen.get(&process).map_or(0.0, |seen| (seen / all).min(1.0)),
        )
    };
    all.into_iter().map(part).collect()
}

/// The sites that show one symptom, taken together.
#[derive(Default)]
pub struct SiteGroup {
    pub occurrences: Occurrences,
    pub origins: Vec<(Origin, Occurrences)>,
}

impl SiteGroup {
    pub fn processes(&self) -> BTreeSet<ProcessId> {
        self.origins
            .iter()
            .map(|(origin, _)| origin.process)
            .collect()
    }

    /// Their stacks, each with the time that it loses.
    pub fn stacks<'a>(&self, analysis: &'a Analysis) -> Vec<(&'a [Frame], u64)> {
        let origins = self.origins.iter();
        origins
            .map(|(origin, lost)| (analysis.frames(origin), lost.ns))
            .collect()
    }

    /// How often it happened, and how long it took on average.
    pub fn times_and_mean(&self) -> (String, String) {
        let times = self.occurrences.count.max(1) as f64;
        (count(times), duration(self.occurrences.ns as f64 / times))
    }

    /// The source line that loses most.
    pub fn main_line(&self, analysis: &Analysis) -> Option<SourceLine> {
        heaviest(
            self.origins
                .iter()
                .map(|(origin, lost)| (analysis.line(origin), lost.ns)),
        )
    }

    /// Whether it happens often enough to be in a loop.
    pub fn recurs(&self) -> bool {
        self.occurrences.count >= MIN_REPEATS
    }
}

impl<'a> Context<'a> {
    pub fn new(analysis: &'a Analysis) -> Self {
        let mut operations = HashMap::default();
        for usage in &analysis.steady_timeline().usages {
            operations.insert((usage.process, Some(usage.device)), usage.operations);
        }
        let delays = delays::find(&analysis.steps);
        let checkpoints = delays.iter().filter(|it| it.is(Activity::Checkpointing));
        let steady = analysis
            .steps
            .phases
            .iter()
            .filter(|it| it.phase == Phase::Steady);
        let sampled = sampled(analysis);
        let has_loader = |process| sampled.get(&process).is_some_and(|it| it.has_loader);
        let mut context = Self {
            rests: Rests::find(analysis, has_loader),
            sampled,
            observed: observed(analysis),
            analysis,
            checkpointers: checkpoints.map(|delay| delay.process).collect(),
            delays,
            steady_ns: sum_by(steady.map(|stretch| (stretch.process, stretch.span.ns()))),
            running_ns: HashMap::default(),
            operations,
        };
        let mut times = Vec::from_iter(analysis.steady_timeline().usages.iter().map(|usage| {
            let steady_ns = context.steady_ns.get(&usage.process);
            (
                usage.process,
                steady_ns.copied().unwrap_or(usage.running_ns),
            )
        }));
        for symptom in [
            Symptom::GapBeforeUpload,
            Symptom::LongGap,
            Symptom::LongGapAfterWait,
        ] {
            let lines = context.sites_by(symptom, |origin| analysis.line(origin));
            let recurring = lines
                .into_values()
                .filter(|sites| context.is_in_loop(symptom, sites))
                .flat_map(|sites| sites.origins)
                .filter(|(origin, _)| !context.has_steady_state(origin.process));
            times.extend(recurring.map(|(origin, occurrences)| (origin.process, occurrences.ns)));
        }
        for (process, ns) in times {
            let sum = context.running_ns.entry(process).or_default();
            *sum = sum.saturating_add(ns);
        }
        context
    }

    pub fn sites_by<K: Ord>(
        &self,
        wanted: Symptom,
        key: impl Fn(&Origin) -> K,
    ) -> BTreeMap<K, SiteGroup> {
        let mut groups = BTreeMap::<K, SiteGroup>::new();
        let symptoms = &self.analysis.steady_timeline().symptoms;
        for (site @ (symptom, origin), &(mut occurrences)) in symptoms {
            if *symptom != wanted || self.is_in_delay(origin) || self.rests.sites.contains(site) {
                continue;
            }
            // A server has to wait for its answer, and the long gap after that is its rest.
            let long = (Symptom::LongGapAfterWait, *origin);
            if *symptom == Symptom::GapAfterWait && self.rests.sites.contains(&long) {
                occurrences.ns -= symptoms[&long].ns;
                occurrences.count = occurrences.count.saturating_sub(symptoms[&long].count);
                occurrences.longest_ns = occurrences.longest_ns.min(occurrences.ns);
            }
            let occurrences = match symptom {
                Symptom::ShortGap | Symptom::UnusedSms => occurrences,
                _ if self.has_steady_state(origin.process) => occurrences,
                _ => occurrences.without_outlier(),
            };
            if occurrences.count > 0 {
                let sites = groups.entry(key(origin)).or_default();
                sites.occurrences.merge(occurrences);
                sites.origins.push((*origin, occurrences));
            }
        }
        groups
    }

    /// Whether long gaps are spread over a quarter or more of a process's operations. The gaps of
    /// warm-up are not: they come in one burst at the start.
    pub fn is_in_loop(&self, symptom: Symptom, sites: &SiteGroup) -> bool {
        let mut reach = HashMap::<_, Span>::default();
        for (origin, _) in &sites.origins {
            if let Some(gaps) = self
                .analysis
                .steady_timeline()
                .long_gaps
                .get(&(symptom, *origin))
            {
                let span = reach.entry((origin.process, origin.device)).or_default();
                *span = span.hull(gaps.operations);
            }
        }
        let is_spread = |(place, span): (_, &Span)| {
            self.operations
                .get(place)
                .is_some_and(|all| span.ns() >= all / 4)
        };
        sites.recurs()
            && (reach.is_empty()
                || sites.occurrences.count >= MAX_WARM_UP_GAPS
                || reach.iter().any(is_spread))
    }

    pub fn running_ns(&self, processes: impl Iterator<Item = ProcessId>) -> u64 {
        total(
            BTreeSet::from_iter(processes)
                .iter()
                .filter_map(|id| self.running_ns.get(id).or(self.steady_ns.get(id)).copied()),
        )
    }

    /// Their running time, with the compiling and the stalls that the steady state leaves out.
    pub fn working_ns(&self, processes: &BTreeSet<ProcessId>) -> u64 {
        let phases = self.analysis.steps.phases.iter();
        let phases = phases.filter(|it| processes.contains(&it.process) && it.phase != Phase::Exit);
        let spans = phases.map(|stretch| match stretch.phase {
            Phase::StartUp => total(
                stretch
                    .causes
                    .iter()
                    .filter(|it| it.activity == Some(Activity::Compiling))
                    .map(|it| it.ns),
            ),
            _ => stretch.span.ns(),
        });
        let usages = self.analysis.timeline().usages.iter();
        let others = usages
            .filter(|it| processes.contains(&it.process) && !self.has_steady_state(it.process));
        total(spans.chain(others.map(|usage| usage.span.ns())))
    }

    /// A candidate for time that `processes` lose as they run.
    pub fn candidate(
        &self,
        kind: FindingKind,
        ns: u64,
        processes: BTreeSet<ProcessId>,
    ) -> Candidate {
        use FindingKind::*;
        let mut whole_ns = self.running_ns(processes.iter().copied());
        // A quiet server's rests would hide what its requests lose. Only these can lie in a rest.
        if !matches!(
            kind,
            WaitInLoop | StarvedInput | SlowHostCode | LoaderRestarts
        ) {
            let rests = processes.iter().filter_map(|it| self.rests.ns.get(it));
            whole_ns = whole_ns.saturating_sub(total(rests.copied()));
        }
        Candidate {
            processes,
            ..Candidate::new(kind, ns, whole_ns)
        }
    }

    pub fn has_steady_state(&self, process: ProcessId) -> bool {
        self.steady_ns.contains_key(&process)
    }

    /// The part of some GPU time that fell in the running time, which leaves out what was not traced.
    pub fn observed_ns(&self, origin: &Origin, time: Tally) -> u64 {
        (time.value as f64 * self.observed.get(&origin.process).unwrap_or(&0.0)) as u64
    }

    /// The GPU time of the steady state, by call site.
    pub fn work(&self) -> impl Iterator<Item = (&'a Origin, Tally)> + use<'a> {
        self.analysis.steady_totals().profile(ProfileType::GpuTime)
    }

    /// The loop in which these processes spend most time. For a server, that is prefill or decode.
    pub fn main_loop(&self, processes: &BTreeSet<ProcessId>) -> Option<&'a Loop> {
        let loops = self.analysis.steps.loops.iter();
        let own =
            loops.filter(|it| it.kind != LoopKind::Request && processes.contains(&it.process));
        own.max_by_key(|it| total(it.usual().map(|step| step.span.ns())))
    }

    pub fn mean_step_ns(&self, processes: &BTreeSet<ProcessId>) -> Option<u64> {
        let main = self.main_loop(processes).filter(|it| !it.is_bare)?;
        // A loop that holds little of the work does not say what a step is.
        let steps = main
            .usual()
            .filter(|_| main.is_sampled || self.has_steady_state(main.process));
        // A step includes the wait for its input, unless it is known to be a part of a request.
        let has_rests = !main.is_apart && main.kind != LoopKind::Decode;
        let rest_ns = self.rests.ns.get(&main.process).filter(|_| has_rests);
        let ns = total(steps.clone().map(|step| step.span.ns()));
        ns.saturating_sub(rest_ns.copied().unwrap_or(0))
            .checked_div(steps.count() as u64)
    }

    /// The stacks of the CPU samples of `processes`, each with its time.
    pub fn samples(&self, processes: &BTreeSet<ProcessId>) -> Vec<(&'a [Frame], u64)> {
        let samples = self.analysis.totals().profile(ProfileType::CpuTime);
        let own = samples.filter(|(origin, _)| processes.contains(&origin.process));
        Vec::from_iter(own.map(|(origin, time)| (self.analysis.frames(origin), time.value)))
    }

    /// What the thread was doing at a call. The capture of a graph says nothing of its replay.
    pub fn activity(&self, origin: &Origin) -> Option<Activity> {
        Activity::of(without_capture(self.analysis.frames(origin)))
    }

    /// Whether a call is a part of a checkpoint or of compiling, which have findings of their own.
    pub fn is_in_delay(&self, origin: &Origin) -> bool {
        match self.activity(origin) {
            Some(Activity::Compiling) => true,
            // Saving in every step is no delay, and is left to the other rules.
            Some(Activity::Checkpointing) => self.checkpointers.contains(&origin.process),
            _ => false,
        }
    }

    /// A key that the processes of one job share.
    pub fn job(&self, process: ProcessId) -> gpufl_store::Labels {
        self.analysis.source.catalog.job(process)
    }
}
