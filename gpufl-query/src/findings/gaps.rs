//! Findings about the gaps in which the GPU waited for the host.

use gpufl_store::ProfileType;

use super::context::{Context, SiteGroup};
use super::finding::{Finding, FindingKind};
use crate::math::sums::{heaviest, sum_by};
use crate::timeline::Symptom;
use crate::totals::Tally;
use crate::units::{count, duration};

/// A loop of launches leaves at least this many gaps.
const MIN_SHORT_GAPS: u64 = 100;

fn times_and_mean(sites: &SiteGroup) -> (String, String) {
    let times = sites.occurrences.count.max(1) as f64;
    (count(times), duration(sites.occurrences.ns as f64 / times))
}

/// Many short gaps, wherever in a job they are, each ended by a launch that came too late.
pub fn launch_bound(context: &Context) -> Vec<Finding> {
    let analysis = context.analysis;
    let jobs = context.sites_by(Symptom::ShortGap, |origin| context.job(origin.process));
    let finding = |sites: SiteGroup| {
        let processes = foldhash::HashSet::from_iter(sites.processes());
        let work = analysis.totals().profile(ProfileType::GpuTime);
        let work: Tally = work
            .filter(|(origin, _)| processes.contains(&origin.process))
            .map(|(_, tally)| tally)
            .sum();
        let (times, mean) = times_and_mean(&sites);
        let evidence = format!(
            "The GPU ran out of work {times} times, and waited {mean} on average for the next launch. An operation takes {} on average.",
            duration(work.value as f64 / work.count.max(1.0))
        );
        let line = sites.main_line(analysis);
        context.finding(FindingKind::LaunchBound, &sites, line, evidence)
    };
    jobs.into_values()
        .filter(|sites| sites.occurrences.count >= MIN_SHORT_GAPS)
        .filter_map(finding)
        .collect()
}

/// Waits that empty the GPU's queue. The gaps after a wait count against it up to its own length,
/// since the thread could have queued that much work in the meantime.
pub fn waits(context: &Context) -> Vec<Finding> {
    let analysis = context.analysis;
    let lines = context.sites_by(Symptom::GapAfterWait, |origin| analysis.line(origin));
    let finding = |(line, sites): (_, SiteGroup)| {
        let api = heaviest(
            sites
                .origins
                .iter()
                .map(|(origin, gaps)| (analysis.driver_function(origin), gaps.ns)),
        );
        let (times, mean) = times_and_mean(&sites);
        let evidence = format!(
            "{} emptied the GPU's queue {times} times. Each time, the GPU then stood idle for {mean} on average.",
            api.flatten().as_deref().unwrap_or("A wait")
        );
        context.finding(FindingKind::WaitInLoop, &sites, Some(line), evidence)
    };
    lines
        .into_iter()
        .filter(|(_, sites)| sites.recurs())
        .filter_map(finding)
        .collect()
}

/// Long gaps that recur before one line.
pub fn starved(context: &Context) -> Vec<Finding> {
    let analysis = context.analysis;
    let mut findings = Vec::new();
    for (symptom, kind, what) in [
        (
            Symptom::GapBeforeUpload,
            FindingKind::StarvedInput,
            "copied data to it",
        ),
        (Symptom::LongGap, FindingKind::SlowHostCode, "gave it work"),
    ] {
        let lines = context.sites_by(symptom, |origin| analysis.line(origin));
        for (line, sites) in lines
            .into_iter()
            .filter(|(_, sites)| context.is_in_loop(symptom, sites))
        {
            let (times, mean) = times_and_mean(&sites);
            let mut evidence = format!(
                "The GPU stood idle {times} times, for {mean} on average, until this line {what}."
            );
            evidence += &sampled_line(context, symptom, &sites).unwrap_or_default();
            findings.extend(context.finding(kind, &sites, Some(line), evidence));
        }
    }
    findings
}

/// The line at which CPU samples found the feeding thread for much of these gaps.
fn sampled_line(context: &Context, symptom: Symptom, sites: &SiteGroup) -> Option<String> {
    let analysis = context.analysis;
    let gaps = sites
        .origins
        .iter()
        .filter_map(|(origin, _)| analysis.timeline().long_gaps.get(&(symptom, *origin)));
    let lines = sum_by(
        gaps.flat_map(|gaps| &gaps.sampled)
            .map(|(origin, shares)| (analysis.line(origin), *shares)),
    );
    let (line, shares) = lines.into_iter().max_by(|a, b| a.1.total_cmp(&b.1))?;
    let share = (shares / sites.occurrences.count as f64).min(1.0);
    (share >= 0.25).then(|| {
        format!(
            " For about {:.0}% of a gap, the thread was running {line}.",
            share * 100.0
        )
    })
}
