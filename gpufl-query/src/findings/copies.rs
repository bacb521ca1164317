//! Large copies from or to pageable memory.

use super::context::{Context, MIN_REPEATS};
use super::evidence::mostly;
use super::finding::{Candidate, FindingKind};
use crate::math::sums::{group_by, total};
use crate::source::Origin;
use crate::totals::Traffic;
use crate::units::{bandwidth, bytes, count};

/// Pinning does nothing for a smaller copy, whose cost is its latency.
const MIN_BYTES: f64 = 64.0 * 1024.0;

pub fn pageable(context: &Context) -> Vec<Candidate> {
    let analysis = context.analysis;
    let pageable = Some(analysis.source.names.intern("pageable"));
    let routes = analysis
        .steady_totals()
        .transfers
        .iter()
        .filter(|(route, traffic)| {
            [route.source, route.destination].contains(&pageable)
                && traffic.bytes as f64 >= MIN_BYTES * traffic.time.count
                && !context.is_in_delay(&route.origin)
        });
    let lines = group_by(
        routes.map(|(route, traffic)| (analysis.line(&route.origin), (&route.origin, *traffic))),
    );
    let finding = |(line, sites): (_, Vec<(&Origin, Traffic)>)| {
        let mut sum = Traffic::default();
        sites.iter().for_each(|(_, traffic)| sum += *traffic);
        let processes = || sites.iter().map(|(origin, _)| origin.process);
        // Loading a model is many copies from one line too, but all in one burst.
        let longest_run = processes()
            .map(|id| context.running_ns([id].into_iter()))
            .max()?;
        if sum.time.events() < MIN_REPEATS || sum.time.starts.ns() < longest_run / 4 {
            return None;
        }
        let stacks = sites
            .iter()
            .map(|(origin, it)| (analysis.frames(origin), it.time.value));
        let evidence = format!(
            "{} copies moved {} through pageable memory at {}. The driver stages each one, and blocks the thread meanwhile.{}",
            count(sum.time.count),
            bytes(sum.bytes as f64),
            bandwidth(sum.bytes as f64 * 1e9 / sum.time.value.max(1) as f64),
            mostly(
                "They are chiefly from",
                &Vec::from_iter(stacks),
                Some(&line)
            ),
        );
        let ns = total(
            sites
                .iter()
                .map(|(origin, it)| context.observed_ns(origin, it.time)),
        );
        Some(Candidate {
            evidence,
            advice: format!(
                "Copy through pinned memory at {line} (pin_memory=True and non_blocking=True, or cudaMallocHost), on a stream of its own."
            ),
            source: Some(line),
            ..context.candidate(FindingKind::PageableCopies, ns, processes().collect())
        })
    };
    lines.into_iter().filter_map(finding).collect()
}
