//! Large copies from or to pageable memory.

use super::context::{Context, MIN_REPEATS};
use super::finding::{Finding, FindingKind};
use crate::math::sums::group_by;
use crate::totals::Traffic;
use crate::units::{bandwidth, bytes, count};

/// Pinning does nothing for a smaller copy, whose cost is its latency.
const MIN_BYTES: f64 = 64.0 * 1024.0;

pub fn pageable(context: &Context) -> Vec<Finding> {
    let analysis = context.analysis;
    let pageable = Some(analysis.source.names.intern("pageable"));
    let routes = analysis
        .totals()
        .transfers
        .iter()
        .filter(|(route, traffic)| {
            [route.source, route.destination].contains(&pageable)
                && traffic.bytes as f64 >= MIN_BYTES * traffic.time.count
        });
    let lines = group_by(routes.map(|(route, traffic)| {
        (
            analysis.line(&route.origin),
            (route.origin.process, *traffic),
        )
    }));
    let finding = |(line, sites): (_, Vec<_>)| {
        let mut sum = Traffic::default();
        sites.iter().for_each(|(_, traffic)| sum += *traffic);
        let processes = || sites.iter().map(|(process, _)| *process);
        // Loading a model is many copies from one line too, but all in one burst.
        let longest_run = processes()
            .map(|id| context.running_ns([id].into_iter()))
            .max()?;
        if sum.time.events() < MIN_REPEATS || sum.time.starts.ns() < longest_run / 4 {
            return None;
        }
        let evidence = format!(
            "{} copies moved {} through pageable memory at {}. The driver stages each one, and blocks the thread meanwhile.",
            count(sum.time.count),
            bytes(sum.bytes as f64),
            bandwidth(sum.bytes as f64 * 1e9 / sum.time.value.max(1) as f64),
        );
        Finding::if_significant(
            FindingKind::PageableCopies,
            sum.time.value,
            context.running_ns(processes()),
            Some(line),
            evidence,
        )
    };
    lines.into_iter().filter_map(finding).collect()
}
