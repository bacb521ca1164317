//! The few things most worth changing, each with its evidence and its source line.

mod copies;
mod gaps;
mod grid;
mod straggler;
mod throttling;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;
use gpufl_store::ProcessId;
use serde::Serialize;

use crate::analysis::model::Device;
use crate::analysis::{Analysis, total};
use crate::frames::SourceLine;
use crate::math::intervals::Span;
use crate::source::{Name, Origin};
use crate::timeline::{Repeats, Symptom};
use crate::words::units::share;

const MOST_FINDINGS: usize = 6;
/// Less than this is not worth anyone's time, whatever its share.
const LEAST_STAKE_NS: u64 = 5_000_000;
/// What happens less often is start-up or an accident, not a loop.
const LEAST_REPEATS: u64 = 8;
/// Compiling and tuning leave fewer long gaps than this at one line.
const MORE_THAN_WARM_UP: u64 = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    LaunchBound,
    WaitInLoop,
    PageableCopies,
    StarvedInput,
    SlowHostCode,
    SmallGrid,
    Straggler,
    Throttling,
}

impl Kind {
    /// The share of a job's time that must be at stake.
    fn least_share(self) -> f64 {
        match self {
            Self::WaitInLoop | Self::PageableCopies | Self::StarvedInput => 0.05,
            Self::SlowHostCode | Self::SmallGrid | Self::Straggler | Self::Throttling => 0.10,
            Self::LaunchBound => 0.15,
        }
    }

    fn title(self) -> &'static str {
        match self {
            Self::LaunchBound => "Launch-bound loop",
            Self::WaitInLoop => "Wait in a hot loop",
            Self::PageableCopies => "Pageable copies",
            Self::StarvedInput => "Starved input pipeline",
            Self::SlowHostCode => "Slow host code between launches",
            Self::SmallGrid => "Grid too small for the GPU",
            Self::Straggler => "Straggling rank",
            Self::Throttling => "Throttling",
        }
    }

    fn advice(self) -> &'static str {
        match self {
            Self::LaunchBound => {
                "Launch fewer, larger kernels: capture the loop in a CUDA graph, fuse it (torch.compile), or raise the batch size."
            }
            Self::WaitInLoop => {
                "Keep the value on the GPU and read it every so many steps. In PyTorch, .item(), .cpu(), print and `if tensor` all wait."
            }
            Self::PageableCopies => {
                "Copy through pinned memory (pin_memory=True and non_blocking=True, or cudaMallocHost), on a stream of its own."
            }
            Self::StarvedInput => {
                "Prepare the next batch while the GPU works: add loader workers, prefetch, or move preprocessing to the GPU."
            }
            Self::SlowHostCode => {
                "Speed up the host code that runs before this line, or move it to another thread. The gpu-idle flame graph shows it."
            }
            Self::SmallGrid => {
                "Split the work over more blocks, batch several launches into one, or run them on several streams."
            }
            Self::Straggler => {
                "Even out the work, or check this rank's GPU, CPU and input. `gpufl diff` with --a-match and --b-match compares it with the rest."
            }
            Self::Throttling => {
                "Check the cooling and the power limit (nvidia-smi -q -d PERFORMANCE,POWER,TEMPERATURE)."
            }
        }
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub kind: Kind,
    pub title: &'static str,
    /// The most GPU time that mending it could win.
    pub at_stake_ns: u64,
    /// The same, as a share of the running time of the processes concerned.
    pub share: f64,
    pub source: Option<SourceLine>,
    pub evidence: String,
    pub advice: &'static str,
}

impl Finding {
    /// A finding, if enough of `whole_ns` is at stake.
    fn weigh(
        kind: Kind,
        at_stake_ns: u64,
        whole_ns: u64,
        source: Option<SourceLine>,
        evidence: String,
    ) -> Option<Self> {
        let share = share(at_stake_ns, whole_ns).min(1.0);
        let (title, advice) = (kind.title(), kind.advice());
        (at_stake_ns >= LEAST_STAKE_NS && share >= kind.least_share()).then_some(Self {
            kind,
            title,
            at_stake_ns,
            share,
            source,
            evidence,
            advice,
        })
    }
}

/// What the rules share.
struct Case<'a> {
    analysis: &'a Analysis,
    /// Each process's GPU time and recurring gaps. Its start-up would dilute every share.
    running_ns: HashMap<ProcessId, u64>,
    /// By process and GPU.
    operations: HashMap<(ProcessId, Option<Name>), u64>,
}

/// The sites that show one symptom, taken together.
#[derive(Default)]
struct Sites {
    repeats: Repeats,
    origins: Vec<(Origin, Repeats)>,
}

impl Sites {
    fn processes(&self) -> impl Iterator<Item = ProcessId> {
        self.origins.iter().map(|(origin, _)| origin.process)
    }

    /// Whether it happens over and over.
    fn recurs(&self) -> bool {
        self.repeats.count >= LEAST_REPEATS
    }
}

impl<'a> Case<'a> {
    fn new(analysis: &'a Analysis) -> Self {
        let mut operations = HashMap::default();
        for tenant in &analysis.timeline().tenants {
            operations.insert((tenant.process, Some(tenant.device)), tenant.operations);
        }
        let mut case = Self {
            analysis,
            running_ns: HashMap::default(),
            operations,
        };
        let steady = analysis
            .timeline()
            .tenants
            .iter()
            .map(|tenant| (tenant.process, tenant.running_ns));
        let mut times = Vec::from_iter(steady);
        for symptom in [
            Symptom::GapBeforeUpload,
            Symptom::LongGap,
            Symptom::LongGapAfterWait,
        ] {
            let lines = case.sites_by(symptom, |origin| analysis.line(origin));
            let recurring = lines
                .into_values()
                .filter(|sites| case.is_in_loop(symptom, sites))
                .flat_map(|sites| sites.origins);
            times.extend(recurring.map(|(origin, repeats)| (origin.process, repeats.ns)));
        }
        for (process, ns) in times {
            let sum = case.running_ns.entry(process).or_default();
            *sum = sum.saturating_add(ns);
        }
        case
    }

    fn sites_by<K: Ord>(&self, wanted: Symptom, key: impl Fn(&Origin) -> K) -> BTreeMap<K, Sites> {
        let mut groups = BTreeMap::<K, Sites>::new();
        for ((symptom, origin), repeats) in &self.analysis.timeline().symptoms {
            let repeats = match symptom {
                Symptom::ShortGap | Symptom::UnusedSms => *repeats,
                _ => repeats.without_outlier(),
            };
            if *symptom == wanted && repeats.count > 0 {
                let sites = groups.entry(key(origin)).or_default();
                sites.repeats.merge(repeats);
                sites.origins.push((*origin, repeats));
            }
        }
        groups
    }

    /// Whether long gaps recur through a good part of a process's work. Those of warm-up come in a
    /// burst, before the bulk of it.
    fn is_in_loop(&self, symptom: Symptom, sites: &Sites) -> bool {
        let mut reach = HashMap::<_, Span>::default();
        for (origin, _) in &sites.origins {
            if let Some(gaps) = self.analysis.timeline().long_gaps.get(&(symptom, *origin)) {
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
                || sites.repeats.count >= MORE_THAN_WARM_UP
                || reach.iter().any(is_spread))
    }

    fn running_ns(&self, processes: impl Iterator<Item = ProcessId>) -> u64 {
        total(
            BTreeSet::from_iter(processes)
                .iter()
                .filter_map(|id| self.running_ns.get(id).copied()),
        )
    }

    /// What the processes of one job have in common.
    fn job(&self, process: ProcessId) -> String {
        let label = |key| self.analysis.source.catalog.process_label(process, key);
        ["job_id", "service_name", "process"]
            .into_iter()
            .find_map(label)
            .unwrap_or_default()
    }
}

/// The findings, with the most time at stake first.
pub fn find(analysis: &Analysis, devices: &[Device]) -> Vec<Finding> {
    let case = Case::new(analysis);
    let mut findings = copies::pageable(&case);
    // A pageable copy blocks its thread, which is the same fault seen from the CPU.
    let waits = gaps::waits(&case);
    let waits = Vec::from_iter(
        waits
            .into_iter()
            .filter(|wait| findings.iter().all(|copy| copy.source != wait.source)),
    );
    findings.extend(waits);
    findings.extend(gaps::launch_bound(&case));
    findings.extend(gaps::starved(&case));
    findings.extend(grid::too_small(&case));
    findings.extend(straggler::stragglers(&case));
    findings.extend(throttling::throttled(&case, devices));
    findings.sort_by_key(|finding| Reverse(finding.at_stake_ns));
    findings.truncate(MOST_FINDINGS);
    findings
}
