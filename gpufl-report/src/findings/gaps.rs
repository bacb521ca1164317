//! Findings about the gaps in which the GPU waited for the host.

use gpufl_store::ProfileType;

use super::{Case, Finding, Kind, Sites};
use crate::analysis::{heaviest, sum_by};
use crate::gather::Tally;
use crate::timeline::Symptom;
use crate::words::units::{count, duration};

/// Fewer gaps than this are no loop of launches.
const LEAST_SHORT_GAPS: u64 = 100;

fn times_and_mean(sites: &Sites) -> (String, String) {
    let times = sites.repeats.count.max(1) as f64;
    (count(times), duration(sites.repeats.ns as f64 / times))
}

/// Many short gaps, wherever in a job they are, each ended by a launch that came too late.
pub fn launch_bound(case: &Case) -> Vec<Finding> {
    let analysis = case.analysis;
    let jobs = case.sites_by(Symptom::ShortGap, |origin| case.job(origin.process));
    let finding = |sites: Sites| {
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
        let line = heaviest(
            sites
                .origins
                .iter()
                .map(|(origin, gaps)| (analysis.line(origin), gaps.ns)),
        );
        Finding::weigh(
            Kind::LaunchBound,
            sites.repeats.ns,
            case.running_ns(sites.processes()),
            line,
            evidence,
        )
    };
    jobs.into_values()
        .filter(|sites| sites.repeats.count >= LEAST_SHORT_GAPS)
        .filter_map(finding)
        .collect()
}

/// A wait costs the gaps after it, up to its own length: that is how far ahead its thread would be.
pub fn waits(case: &Case) -> Vec<Finding> {
    let analysis = case.analysis;
    let lines = case.sites_by(Symptom::GapAfterWait, |origin| analysis.line(origin));
    let finding = |(line, sites): (_, Sites)| {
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
        Finding::weigh(
            Kind::WaitInLoop,
            sites.repeats.ns,
            case.running_ns(sites.processes()),
            Some(line),
            evidence,
        )
    };
    lines
        .into_iter()
        .filter(|(_, sites)| sites.recurs())
        .filter_map(finding)
        .collect()
}

/// Long gaps that recur before one line.
pub fn starved(case: &Case) -> Vec<Finding> {
    let analysis = case.analysis;
    let mut findings = Vec::new();
    for (symptom, kind, what) in [
        (
            Symptom::GapBeforeUpload,
            Kind::StarvedInput,
            "copied data to it",
        ),
        (Symptom::LongGap, Kind::SlowHostCode, "gave it work"),
    ] {
        let lines = case.sites_by(symptom, |origin| analysis.line(origin));
        for (line, sites) in lines
            .into_iter()
            .filter(|(_, sites)| case.is_in_loop(symptom, sites))
        {
            let (times, mean) = times_and_mean(&sites);
            let mut evidence = format!(
                "The GPU stood idle {times} times, for {mean} on average, until this line {what}."
            );
            evidence += &meanwhile(case, symptom, &sites).unwrap_or_default();
            findings.extend(Finding::weigh(
                kind,
                sites.repeats.ns,
                case.running_ns(sites.processes()),
                Some(line),
                evidence,
            ));
        }
    }
    findings
}

/// The line at which CPU samples found the feeding thread for much of these gaps.
fn meanwhile(case: &Case, symptom: Symptom, sites: &Sites) -> Option<String> {
    let analysis = case.analysis;
    let gaps = sites
        .origins
        .iter()
        .filter_map(|(origin, _)| analysis.timeline().long_gaps.get(&(symptom, *origin)));
    let lines = sum_by(
        gaps.flat_map(|gaps| &gaps.sampled)
            .map(|(origin, shares)| (analysis.line(origin), *shares)),
    );
    let (line, shares) = lines.into_iter().max_by(|a, b| a.1.total_cmp(&b.1))?;
    let share = (shares / sites.repeats.count as f64).min(1.0);
    (share >= 0.25).then(|| {
        format!(
            " For about {:.0}% of a gap, the thread was running {line}.",
            share * 100.0
        )
    })
}
