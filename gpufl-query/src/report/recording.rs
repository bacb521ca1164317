//! The recording itself: who was in it, what was traced, and how far to trust it.

use std::collections::BTreeSet;

use gpufl_store::{ProcessId, ProfileType};

use super::model::{Coverage, Group, Overall, Process, Rank, Recording};
use crate::analysis::Analysis;
use crate::coverage::ProcessCoverage;
use crate::math::intervals::Span;
use crate::math::sums::{group_by, heaviest, ranked, sum_by, total};
use crate::time::{readable, rfc3339};
use crate::totals::Tally;
use crate::units::{counted, duration, percent, share};

/// The processes that have selected events, or whose coverage says why they have none.
fn process_ids(analysis: &Analysis) -> BTreeSet<ProcessId> {
    let active = analysis
        .totals()
        .profiles
        .keys()
        .map(|(_, origin)| origin.process);
    let covered = analysis.scanned.coverage.processes.keys().copied();
    let listed =
        |id: &ProcessId| !analysis.source.selects_by_gpu() && analysis.source.selects_process(*id);
    active.chain(covered.filter(listed)).collect()
}

pub fn recordings(analysis: &Analysis) -> Vec<Recording> {
    let hosts = BTreeSet::from_iter(
        process_ids(analysis)
            .into_iter()
            .map(|id| analysis.source.process_ref(id).host),
    );
    let recordings = analysis.source.catalog.recordings.iter();
    let relevant = recordings.filter(|recording| {
        recording.start.0 < analysis.source.time_range.end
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

pub fn processes(analysis: &Analysis) -> Vec<Process> {
    let sums = sum_by(
        analysis
            .totals()
            .profiles
            .iter()
            .map(|((kind, origin), tally)| ((origin.process, *kind), *tally)),
    );
    let mut processes = Vec::from_iter(process_ids(analysis).into_iter().map(|id| {
        let sum = |kind| sums.get(&(id, kind)).copied().unwrap_or_default();
        let known = analysis.source.catalog.processes.get(&id);
        let covered = analysis.scanned.coverage.processes.get(&id);
        Process {
            process_ref: analysis.source.process_ref(id),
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
    processes.sort_by(|a, b| a.process_ref.cmp(&b.process_ref));
    ranked(processes, |process| process.gpu_time_ns)
}

pub fn groups(analysis: &Analysis) -> Vec<Group> {
    if analysis.group_by.is_empty() {
        return Vec::new();
    }
    let entries = analysis.totals().profiles.iter();
    let groups = group_by(entries.map(|entry @ ((_, origin), _)| {
        (analysis.source.labels(origin, &analysis.group_by), entry)
    }));
    let rows = groups.into_iter().map(|(labels, entries)| {
        let of = |wanted| entries.iter().filter(move |((kind, _), _)| *kind == wanted);
        let sum = |kind| of(kind).map(|(_, tally)| **tally).sum::<Tally>();
        let operations = of(ProfileType::GpuTime)
            .map(|((_, origin), tally)| (analysis.text(origin.operation), tally.value));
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

pub fn coverage(analysis: &Analysis) -> Vec<Coverage> {
    let mut rows = Vec::new();
    for id in process_ids(analysis) {
        let covered = analysis.scanned.coverage.processes.get(&id);
        let states = covered.into_iter().flat_map(|covered| &covered.states);
        rows.extend(states.map(|((state, detail), ns)| Coverage {
            process_ref: analysis.source.process_ref(id),
            state: state.clone(),
            detail: detail.clone(),
            total_ns: *ns,
        }));
    }
    rows.sort_by(|a, b| a.process_ref.cmp(&b.process_ref));
    rows
}

/// The processes that ran collectives, once for each of their GPUs.
pub fn ranks(analysis: &Analysis) -> Vec<Rank> {
    let usages = analysis
        .timeline()
        .usages
        .iter()
        .filter(|usage| usage.collectives > 0);
    let mut ranks = Vec::from_iter(usages.map(|usage| {
        Rank {
            job_id: analysis
                .source
                .catalog
                .process_label(usage.process, "job_id"),
            rank: analysis.nccl.members.rank(&analysis.source, usage.process),
            process_ref: analysis.source.process_ref(usage.process),
            device_uuid: analysis.source.names.text(usage.device),
            compute_ns: usage.compute.ns,
            collective_ns: usage.collective.ns,
            overlap_ns: usage
                .compute
                .ns
                .saturating_sub(usage.kernels.ns.saturating_sub(usage.collective.ns)),
            collectives: usage.collectives,
        }
    }));
    ranks.sort_by_key(|row| {
        let number = row.rank.as_ref().map(|rank| (rank.len(), rank.clone()));
        (
            row.job_id.clone(),
            number,
            row.process_ref.clone(),
            row.device_uuid.clone(),
        )
    });
    ranks
}

/// What a reader should know before trusting the figures.
pub fn notes(analysis: &Analysis, overall: &Overall) -> Vec<String> {
    let of_gpu_time = |ns| {
        format!(
            "{} of GPU time ({})",
            duration(ns as f64),
            percent(share(ns, overall.gpu_time_ns))
        )
    };
    let mut notes = Vec::new();
    let aggregated = analysis.totals().aggregated;
    if !aggregated.is_empty() {
        notes.push(format!(
                "Raw events before {} have expired, were left out or are damaged, so aggregates stand in for them. Counts and sums are whole. Busy time is estimated, and quantiles, launch configurations, the causes of idle time and findings cover only what has raw events.",
                readable(aggregated.end)
            ));
    }
    if overall.estimated_ns > 0 {
        notes.push(format!(
            "{} was weighted or has an inferred stack. Such figures are estimates, marked ~.",
            of_gpu_time(overall.estimated_ns)
        ));
    }
    let ids = process_ids(analysis);
    let covered = ids
        .iter()
        .filter_map(|id| analysis.scanned.coverage.processes.get(id));
    let unknown_ns = total(covered.map(ProcessCoverage::ns_without_windows));
    if unknown_ns > 0 {
        notes.push(format!(
            "For {}, a process was over the overhead budget and no window saw any of its work. That work is unknown, and the totals leave it out.",
            duration(unknown_ns as f64)
        ));
    }
    let blind_ns = total(
        analysis
            .timeline()
            .devices
            .iter()
            .map(|it| it.blind_gaps_ns),
    );
    if blind_ns > 0 {
        notes.push(format!(
            "A process that may share a GPU was not traced, so {} of gaps are unobserved and not idle. The GPU's busy share leaves out the time for which that lasted.",
            duration(blind_ns as f64)
        ));
    }
    if analysis.steps.overflowed > 0 {
        notes.push(format!(
            "{} ran too many steps to tell them apart. Select a shorter time to see them.",
            counted(analysis.steps.overflowed as u64, "process")
        ));
    }
    let mut allocations = analysis.totals().allocations.values();
    if allocations.any(|traffic| traffic.time.estimated) {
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
    if let Some(note) = analysis.missing.note() {
        notes.push(note);
    } else if !analysis.scanned.losses.by_reason.is_empty() {
        notes.push(
            "Some events went missing or came incomplete. The losses give the reasons.".into(),
        );
    }
    notes.extend(analysis.inside.notes());
    notes.extend(analysis.source.damage_notes());
    notes
}
