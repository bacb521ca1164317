//! What the rules share: how long each process ran, and its call sites by symptom.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;
use gpufl_store::ProcessId;

use super::finding::{Finding, FindingKind};
use crate::analysis::Analysis;
use crate::frames::SourceLine;
use crate::math::intervals::Span;
use crate::math::sums::{heaviest, total};
use crate::source::{Name, Origin};
use crate::timeline::{Occurrences, Symptom};

/// What happens less often is start-up or an accident, not a loop.
pub const MIN_REPEATS: u64 = 8;
/// Compiling and tuning leave fewer long gaps than this at one line.
const MAX_WARM_UP_GAPS: u64 = 100;

pub struct Context<'a> {
    pub analysis: &'a Analysis,
    /// Each process's GPU time plus its recurring gaps. Shares are of this, and not of wall time,
    /// which start-up would dilute.
    running_ns: HashMap<ProcessId, u64>,
    /// The number of operations, by process and GPU.
    operations: HashMap<(ProcessId, Option<Name>), u64>,
}

/// The sites that show one symptom, taken together.
#[derive(Default)]
pub struct SiteGroup {
    pub occurrences: Occurrences,
    pub origins: Vec<(Origin, Occurrences)>,
}

impl SiteGroup {
    pub fn processes(&self) -> impl Iterator<Item = ProcessId> {
        self.origins.iter().map(|(origin, _)| origin.process)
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
        for usage in &analysis.timeline().usages {
            operations.insert((usage.process, Some(usage.device)), usage.operations);
        }
        let mut context = Self {
            analysis,
            running_ns: HashMap::default(),
            operations,
        };
        let steady = analysis
            .timeline()
            .usages
            .iter()
            .map(|usage| (usage.process, usage.running_ns));
        let mut times = Vec::from_iter(steady);
        for symptom in [
            Symptom::GapBeforeUpload,
            Symptom::LongGap,
            Symptom::LongGapAfterWait,
        ] {
            let lines = context.sites_by(symptom, |origin| analysis.line(origin));
            let recurring = lines
                .into_values()
                .filter(|sites| context.is_in_loop(symptom, sites))
                .flat_map(|sites| sites.origins);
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
        for ((symptom, origin), occurrences) in &self.analysis.timeline().symptoms {
            let occurrences = match symptom {
                Symptom::ShortGap | Symptom::UnusedSms => *occurrences,
                _ => occurrences.without_outlier(),
            };
            if *symptom == wanted && occurrences.count > 0 {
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
                || sites.occurrences.count >= MAX_WARM_UP_GAPS
                || reach.iter().any(is_spread))
    }

    pub fn running_ns(&self, processes: impl Iterator<Item = ProcessId>) -> u64 {
        total(
            BTreeSet::from_iter(processes)
                .iter()
                .filter_map(|id| self.running_ns.get(id).copied()),
        )
    }

    /// A finding, if `sites` lose enough of their processes' running time.
    pub fn finding(
        &self,
        kind: FindingKind,
        sites: &SiteGroup,
        line: Option<SourceLine>,
        evidence: String,
    ) -> Option<Finding> {
        let running_ns = self.running_ns(sites.processes());
        Finding::if_significant(kind, sites.occurrences.ns, running_ns, line, evidence)
    }

    /// A key that the processes of one job share.
    pub fn job(&self, process: ProcessId) -> String {
        let label = |key| self.analysis.source.catalog.process_label(process, key);
        ["job_id", "service_name", "process"]
            .into_iter()
            .find_map(label)
            .unwrap_or_default()
    }
}
