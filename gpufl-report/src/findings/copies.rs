//! Large copies from or to pageable memory.

use super::{Case, Finding, Kind, LEAST_REPEATS};
use crate::analysis::group_by;
use crate::gather::Moved;
use crate::words::units::{bandwidth, bytes, count};

/// Pinning does nothing for a smaller copy, whose cost is its latency.
const LEAST_BYTES: f64 = 64.0 * 1024.0;

pub fn pageable(case: &Case) -> Vec<Finding> {
    let analysis = case.analysis;
    let pageable = Some(analysis.source.names.intern("pageable"));
    let routes = analysis.totals().transfers.iter().filter(|(route, moved)| {
        [route.source, route.destination].contains(&pageable)
            && moved.bytes as f64 >= LEAST_BYTES * moved.time.count
    });
    let lines = group_by(
        routes.map(|(route, moved)| (analysis.line(&route.origin), (route.origin.process, *moved))),
    );
    let finding = |(line, sites): (_, Vec<_>)| {
        let mut sum = Moved::default();
        sites.iter().for_each(|(_, moved)| sum += *moved);
        let processes = || sites.iter().map(|(process, _)| *process);
        // Loading a model is many copies from one line too, but all in one burst.
        let longest_run = processes()
            .map(|id| case.running_ns([id].into_iter()))
            .max()?;
        if sum.time.events() < LEAST_REPEATS || sum.time.starts.ns() < longest_run / 4 {
            return None;
        }
        let evidence = format!(
            "{} copies moved {} through pageable memory at {}. The driver stages each one, and blocks the thread meanwhile.",
            count(sum.time.count),
            bytes(sum.bytes as f64),
            bandwidth(sum.bytes as f64 * 1e9 / sum.time.value.max(1) as f64),
        );
        Finding::weigh(
            Kind::PageableCopies,
            sum.time.value,
            case.running_ns(processes()),
            Some(line),
            evidence,
        )
    };
    lines.into_iter().filter_map(finding).collect()
}
