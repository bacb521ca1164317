//! The rank that the others wait for. It comes last to each collective, so it spends least in them.

use gpufl_store::ProfileType;

use super::{Case, Finding, Kind, LEAST_REPEATS};
use crate::analysis::{group_by, sum_by, total};
use crate::frames::SourceLine;
use crate::math::intervals::Span;
use crate::timeline::Tenant;
use crate::words::kernel_name::is_collective;
use crate::words::units::{counted, duration};

pub fn stragglers(case: &Case) -> Vec<Finding> {
    let tenants = case
        .analysis
        .timeline()
        .tenants
        .iter()
        .filter(|tenant| tenant.collectives >= LEAST_REPEATS);
    let mut findings = Vec::new();
    for mut ranks in
        group_by(tenants.map(|tenant| (case.job(tenant.process), tenant))).into_values()
    {
        // Runs of one job at different times are not each other's peers.
        ranks.sort_by_key(|rank| rank.span);
        let mut run = ranks.first().map_or(Span::default(), |rank| rank.span);
        let mut peers = Vec::new();
        for rank in ranks {
            if rank.span.start >= run.end {
                findings.extend(straggler(case, std::mem::take(&mut peers)));
            }
            run = run.hull(rank.span);
            peers.push(rank);
        }
        findings.extend(straggler(case, peers));
    }
    findings
}

fn straggler(case: &Case, mut ranks: Vec<&Tenant>) -> Option<Finding> {
    // By the mean, since ranks may have been traced for different lengths of time.
    let mean_ns = |rank: &Tenant| rank.collective.ns / rank.collectives;
    ranks.sort_by_key(|rank| (mean_ns(rank), rank.process));
    let (last, others) = ranks.split_first()?;
    let usual_ns = mean_ns(others.get(others.len() / 2)?);
    // Time in which a rank still computed is not lost.
    let lost = |rank: &&Tenant| {
        let exposed_ns = rank.kernels.ns.saturating_sub(rank.compute.ns);
        (mean_ns(rank) - mean_ns(last))
            .saturating_mul(rank.collectives)
            .min(exposed_ns)
    };
    let who = case.analysis.who(last.process);
    let rank = case
        .analysis
        .source
        .catalog
        .process_label(last.process, "rank");
    let evidence = format!(
        "{} (pid {} on {}) spends {} in a collective, and the other {} {}: they wait for it.",
        rank.map_or(who.process, |rank| format!("Rank {rank}")),
        who.pid,
        who.host,
        duration(mean_ns(last) as f64),
        counted(others.len() as u64, "rank"),
        duration(usual_ns as f64),
    );
    let whole_ns = case.running_ns(others.iter().map(|rank| rank.process));
    Finding::weigh(
        Kind::Straggler,
        total(others.iter().map(lost)),
        whole_ns,
        slowest_line(case, last, others),
        evidence,
    )
}

/// The line at which `last` spends most beyond what the others do, running or leaving its GPU idle.
fn slowest_line(case: &Case, last: &Tenant, others: &[&Tenant]) -> Option<SourceLine> {
    let analysis = case.analysis;
    let weight = |rank: &Tenant, weight: f64| {
        (
            (rank.process, Some(rank.device)),
            weight / rank.collectives as f64,
        )
    };
    let peers = others
        .iter()
        .map(|rank| weight(rank, -1.0 / others.len() as f64));
    let weights = foldhash::HashMap::from_iter(peers.chain([weight(last, 1.0)]));
    let totals = analysis.totals();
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
