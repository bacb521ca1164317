//! The recording itself: who was in it, what was traced, and how far to trust it.

use std::collections::BTreeSet;

use gpufl_store::{ProcessId, ProfileType};

use super::model::{Coverage, Group, Overall, Process, Recording};
use super::{Analysis, group_by, heaviest, ranked, sum_by};
use crate::gather::Tally;
use crate::math::intervals::Span;
use crate::words::time::{readable, rfc3339};
use crate::words::units::{counted, duration, percent, share};

impl Analysis {
    /// The processes that have selected events, or whose coverage says why they have none.
    fn process_ids(&self) -> BTreeSet<ProcessId> {
        let active = self
            .totals()
            .profiles
            .keys()
            .map(|(_, origin)| origin.process);
        let covered = self.reading.gathered.coverage.processes.keys().copied();
        let listed =
            |id: &ProcessId| !self.source.selects_by_gpu() && self.source.selects_process(*id);
        active.chain(covered.filter(listed)).collect()
    }

    pub(super) fn recordings(&self) -> Vec<Recording> {
        let hosts = BTreeSet::from_iter(self.process_ids().into_iter().map(|id| self.who(id).host));
        let recordings = self.source.catalog.recordings.iter();
        let relevant = recordings.filter(|recording| {
            recording.start.0 < self.source.window.end
                && (hosts.is_empty() || hosts.contains(&recording.host))
        });
        Vec::from_iter(relevant.map(|recording| Recording {
            recording_id: recording.id.to_string(),
            host: recording.host.clone(),
            start: rfc3339(recording.start.0),
            mode: recording.mode.clone(),
            gpufl_version: recording.gpufl_version.clone(),
            settings: recording.settings.clone(),
        }))
    }

    pub(super) fn processes(&self) -> Vec<Process> {
        let sums = sum_by(
            self.totals()
                .profiles
                .iter()
                .map(|((kind, origin), tally)| ((origin.process, *kind), *tally)),
        );
        let mut processes = Vec::from_iter(self.process_ids().into_iter().map(|id| {
            let sum = |kind| sums.get(&(id, kind)).copied().unwrap_or_default();
            let known = self.source.catalog.processes.get(&id);
            let covered = self.reading.gathered.coverage.processes.get(&id);
            Process {
                who: self.who(id),
                labels: known
                    .map(|(process, _)| process.labels.clone())
                    .unwrap_or_default(),
                gpu_time_ns: sum(ProfileType::GpuTime).value,
                idle_ns: sum(ProfileType::GpuIdle).value,
                launches: sum(ProfileType::Launches).value,
                traced_ns: covered.map_or(0, |covered| covered.traced.ns_inside(Span::ALL)),
                estimated: sum(ProfileType::GpuTime).estimated,
            }
        }));
        processes.sort_by(|a, b| a.who.cmp(&b.who));
        ranked(processes, |process| process.gpu_time_ns)
    }

    pub(super) fn groups(&self) -> Vec<Group> {
        if self.group_by.is_empty() {
            return Vec::new();
        }
        let entries = self.totals().profiles.iter();
        let groups =
            group_by(entries.map(|entry @ ((_, origin), _)| {
                (self.source.labels(origin, &self.group_by), entry)
            }));
        let rows = groups.into_iter().map(|(labels, entries)| {
            let of = |wanted| entries.iter().filter(move |((kind, _), _)| *kind == wanted);
            let sum = |kind| of(kind).map(|(_, tally)| **tally).sum::<Tally>();
            let operations = of(ProfileType::GpuTime)
                .map(|((_, origin), tally)| (self.text(origin.operation), tally.value));
            Group {
                labels,
                gpu_time_ns: sum(ProfileType::GpuTime).value,
                idle_ns: sum(ProfileType::GpuIdle).value,
                wait_ns: sum(ProfileType::SyncWait).value,
                launches: sum(ProfileType::Launches).value,
                transfer_bytes: sum(ProfileType::TransferBytes).value,
                top_operation: heaviest(operations).flatten(),
                estimated: sum(ProfileType::GpuTime).estimated,
            }
        });
        ranked(rows, |group| group.gpu_time_ns)
    }

    pub(super) fn coverage(&self) -> Vec<Coverage> {
        let mut rows = Vec::new();
        for id in self.process_ids() {
            let states = self
                .reading
                .gathered
                .coverage
                .processes
                .get(&id)
                .into_iter()
                .flat_map(|covered| &covered.states);
            rows.extend(states.map(|((state, detail), ns)| Coverage {
                who: self.who(id),
                state: state.clone(),
                detail: detail.clone(),
                total_ns: *ns,
            }));
        }
        rows.sort_by(|a, b| a.who.cmp(&b.who));
        rows
    }

    /// What a reader should know before trusting the figures.
    pub(super) fn notes(&self, overall: &Overall) -> Vec<String> {
        let of_gpu_time = |ns| {
            format!(
                "{} of GPU time ({})",
                duration(ns as f64),
                percent(share(ns, overall.gpu_time_ns))
            )
        };
        let mut notes = Vec::new();
        let aggregated = self.totals().aggregated;
        if !aggregated.is_empty() {
            notes.push(format!(
                "Raw events before {} have expired, were left out or are damaged, so aggregates stand in for them. Counts and sums are whole. Busy time is estimated, and quantiles, launch configurations, the causes of idle time and findings cover only what has raw events.",
                readable(aggregated.end)
            ));
        }
        if overall.estimated_ns > 0 {
            notes.push(format!(
                "{} was thinned or has an inferred stack. Such figures are estimates, marked ~.",
                of_gpu_time(overall.estimated_ns)
            ));
        }
        let mut allocations = self.totals().allocations.values();
        if allocations.any(|moved| moved.time.estimated) {
            notes.push("Some allocations and frees were seen only in windows. Such a free often has no size, so bytes allocated less bytes freed is not the memory in use.".into());
        }
        if overall.unattributed_ns > 0 {
            notes.push(format!(
                "{} has no stack, and stands under a frame that says why.",
                of_gpu_time(overall.unattributed_ns)
            ));
        }
        if overall.untimed_launches > 0 {
            notes.push(format!(
                "{} had no GPU record, and so no duration.",
                counted(overall.untimed_launches, "launch")
            ));
        }
        if let Some(note) = self.missing.note() {
            notes.push(note);
        } else if !self.reading.gathered.losses.by_reason.is_empty() {
            notes.push(
                "Some events went missing or came incomplete. The losses give the reasons.".into(),
            );
        }
        notes.extend(self.inside.notes());
        notes.extend(self.source.damage_notes());
        notes
    }
}
