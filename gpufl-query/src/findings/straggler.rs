//! The rank that the others wait for. It comes last to each collective, so it spends least in them.

use gpufl_store::ProfileType;

use super::context::{Context, MIN_REPEATS};
use super::finding::{Candidate, FindingKind};
use crate::frames::SourceLine;
use crate::kernel_name::is_collective;
use crate::math::intervals::Span;
use crate::math::sums::{group_by, sum_by, total};
use crate::timeline::ProcessUsage;
use crate::units::{counted, duration};

pub fn stragglers(context: &Context) -> Vec<Candidate> {
    let usages = context
        .analysis
        .steady_timeline()
        .usages
        .iter()
        .filter(|usage| usage.collectives >= MIN_REPEATS);
    let mut findings = Vec::new();
    for mut ranks in group_by(usages.map(|usage| (context.job(usage.process), usage))).into_values()
    {
        // Runs of one job at different times are not each other's peers.
        ranks.sort_by_key(|rank| rank.span);
        let mut run = ranks.first().map_or(Span::default(), |rank| rank.span);
        let mut peers = Vec::new();
        for rank in ranks {
            if rank.span.start >= run.end {
                findings.extend(straggler(context, std::mem::take(&mut peers)));
            }
            run = run.hull(rank.span);
            peers.push(rank);
        }
        findings.extend(straggler(context, peers));
    }
    findings
}

fn straggler(context: &Context, mut ranks: Vec<&ProcessUsage>) -> Option<Candidate> {
    // Two processes with one rank belong to two jobs that only share a name.
    let catalog = &context.analysis.source.catalog;
    let labels = ranks
        .iter()
        .filter_map(|it| Some((catalog.process_label(it.process, "rank")?, it.process)));
    if group_by(labels)
        .values()
        .any(|all| all.iter().any(|it| *it != all[0]))
    {
        return None;
    }
    // By the mean, since ranks may have been traced for different lengths of time.
    let mean_ns = |rank: &ProcessUsage| rank.collective.ns / rank.collectives;
    ranks.sort_by_key(|rank| (mean_ns(rank), rank.process));
    let (last, others) = ranks.split_first()?;
    let usual_ns = mean_ns(others.get(others.len() / 2)?);
    // Time in which a rank still computed is not lost.
    let lost = |rank: &&ProcessUsage| {
        let exposed_ns = rank.kernels.ns.saturating_sub(rank.compute.ns);
        (mean_ns(rank) - mean_ns(last))
            .saturating_mul(rank.collectives)
            .min(exposed_ns)
    };
    let process_ref = context.analysis.source.process_ref(last.process);
    let rank = catalog.process_label(last.process, "rank");
    let evidence = format!(
        "{} (pid {} on {}) spends {} in a collective, and the other {} {}: they wait for it.",
        rank.map_or(process_ref.process, |rank| format!("Rank {rank}")),
        process_ref.pid,
        process_ref.host,
        duration(mean_ns(last) as f64),
        counted(others.len() as u64, "rank"),
        duration(usual_ns as f64),
    );
    let waiting = others.iter().map(|rank| rank.process).collect();
    Some(Candidate {
        source: slowest_line(context, last, others),
        evidence,
        advice: "Even out the work at this line, or check this rank's GPU, CPU and input. `gpufl diff` with --a-match and --b-match compares it with the rest.".into(),
        ..context.candidate(FindingKind::Straggler, total(others.iter().map(lost)), waiting)
    })
}

/// The line at which `last` spends most beyond what the others do, running or leaving its GPU idle.
fn slowest_line(
    context: &Context,
    last: &ProcessUsage,
    others: &[&ProcessUsage],
) -> Option<SourceLine> {
    let analysis = context.analysis;
    let weight = |rank: &ProcessUsage, weight: f64| {
        (
            (rank.process, Some(rank.device)),
            weight / rank.collectives as f64,
        )
    };
    let peers = others
        .iter()
        .map(|rank| weight(rank, -1.0 / others.len() as f64));
    let weights = foldhash::HashMap::from_iter(peers.chain([weight(last, 1.0)]));
    let totals = analysis.steady_totals();
    let sites = totals
        .profile(ProfileType::GpuTime)
        .chain(totals.profile(ProfileType::GpuIdle));
    let excess = sum_by(sites.filter_map(|(origin, tally)| {
        let weight = weights.get(&(origin.process, origin.device))?;
        let is_waiting = analysis
            .text(origin.operation)
            .is_some_and(|name| is_collective(&name));
        (origin.stack.is_some() && !is_waiting)
            .then(|| (analysis.line(origin), tally.value as f64 * weight))
    }));
    excess
        .into_iter()
        .max_by(|a, b| a.1.total_cmp(&b.1))
        .map(|(line, _)| line)
}
