//! The program's side: source lines, stacks, ranges, copies, waits and allocations.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use gpufl_store::{ProfileType, RANGE_SEPARATOR, range_path};

use super::model::{Allocation, Launches, Line, Range, Stack, Transfer};
use crate::analysis::Analysis;
use crate::frames::{self, SourceLine, View};
use crate::math::sums::{group_by, heaviest, ranked, sum_by};
use crate::source::Origin;
use crate::totals::{Tally, Traffic};

fn line(source: SourceLine, operation: Option<Arc<str>>, tally: Tally) -> Line {
    Line {
        source,
        operation: operation.unwrap_or_default(),
        count: tally.events(),
        total_ns: tally.value,
        estimated: tally.estimated,
    }
}

pub fn gpu_time_by_line(analysis: &Analysis) -> Vec<Line> {
    let sites = analysis.totals().profile(ProfileType::GpuTime);
    let lines = group_by(sites.map(|(origin, tally)| {
        (
            analysis.line(origin),
            (analysis.text(origin.operation), tally),
        )
    }));
    let lines = lines.into_iter().map(|(source, sites)| {
        let top = heaviest(
            sites
                .iter()
                .map(|(name, tally)| (name.clone(), tally.value)),
        );
        let sum = sites.iter().map(|(_, tally)| *tally).sum();
        line(source, top.flatten(), sum)
    });
    ranked(lines, |line| line.total_ns)
}

/// A profile by source line, and by `what` happened there.
pub fn by_line(
    analysis: &Analysis,
    profile_type: ProfileType,
    what: impl Fn(&Origin) -> Option<Arc<str>>,
) -> Vec<Line> {
    let sites = analysis.totals().profile(profile_type);
    let sums = sum_by(sites.map(|(origin, tally)| ((analysis.line(origin), what(origin)), tally)));
    ranked(
        sums.into_iter()
            .map(|((source, what), tally)| line(source, what, tally)),
        |line| line.total_ns,
    )
}

pub fn launches(analysis: &Analysis) -> Vec<Launches> {
    let sites = analysis.totals().profile(ProfileType::Launches);
    let sums = sum_by(sites.map(|(origin, tally)| (analysis.line(origin), tally)));
    let row = |(source, tally): (_, Tally)| Launches {
        source,
        count: tally.value,
        estimated: tally.estimated,
    };
    ranked(sums.into_iter().map(row), |row| row.count)
}

pub fn stacks(analysis: &Analysis, view: View, limit: usize) -> Vec<Stack> {
    if limit == 0 {
        return Vec::new();
    }
    let profile = analysis.profile(ProfileType::GpuTime, view, &[]);
    let samples = ranked(profile.samples, |sample| sample.value)
        .into_iter()
        .take(limit);
    Vec::from_iter(samples.map(|sample| Stack {
        frames: sample.stack.frames().iter().map(frames::label).collect(),
        stack: sample.stack,
        process: sample.process,
        operation: sample.operation,
        count: sample.count,
        total_ns: sample.value,
        estimated: sample.estimated,
    }))
}

/// Ranges by name. An operation inside two nested ranges of the same name counts once.
pub fn ranges(analysis: &Analysis) -> Vec<Range> {
    let names = &analysis.source.names;
    let mut ranges = BTreeMap::<String, Range>::new();
    let mut each_in = |path: &str, add: &dyn Fn(&mut Range, bool)| {
        let innermost = path.rsplit(RANGE_SEPARATOR).next();
        for name in BTreeSet::from_iter(path.split(RANGE_SEPARATOR)) {
            add(
                ranges.entry(name.into()).or_default(),
                Some(name) == innermost,
            );
        }
    };
    for (path, time) in &analysis.totals().range_paths {
        each_in(&names.text(*path), &|range, is_innermost| {
            range.total_ns = range.total_ns.saturating_add(time.value);
            if is_innermost {
                range.self_ns = range.self_ns.saturating_add(time.value);
            }
            range.operations = range.operations.saturating_add(time.events());
            range.estimated |= time.estimated;
        });
    }
    for (path, ns) in &analysis.timeline().idle_by_range {
        each_in(&names.text(*path), &|range, _| {
            range.idle_ns = range.idle_ns.saturating_add(*ns)
        });
    }
    let selection = &analysis.source.selection;
    let shows_all = selection.range.is_none() && selection.kernel.is_none();
    for ((_, name, domain), time) in &analysis.totals().ranges {
        let name = range_path([(
            &*analysis.text(*domain).unwrap_or_default(),
            &*names.text(*name),
        )]);
        if shows_all || ranges.contains_key(&name) {
            let range = ranges.entry(name).or_default();
            range.count += time.events();
            range.wall_ns = range.wall_ns.saturating_add(time.value);
        }
    }
    let named = ranges
        .into_iter()
        .map(|(name, range)| Range { name, ..range });
    ranked(ranked(named, |range| range.wall_ns), |range| range.total_ns)
}

pub fn transfers(analysis: &Analysis) -> Vec<Transfer> {
    let kinds = group_by(analysis.totals().transfers.iter().map(|(route, traffic)| {
        let kind = [route.origin.operation, route.source, route.destination]
            .map(|name| analysis.text(name));
        (kind, (analysis.line(&route.origin), *traffic))
    }));
    let rows =
        kinds
            .into_iter()
            .filter_map(|([operation, source_memory, destination_memory], sites)| {
                let mut sum = Traffic::default();
                sites.iter().for_each(|(_, traffic)| sum += *traffic);
                let Traffic { time, bytes } = sum;
                Some(Transfer {
                    operation: operation?,
                    source_memory,
                    destination_memory,
                    source: heaviest(
                        sites
                            .into_iter()
                            .map(|(line, traffic)| (line, traffic.time.value)),
                    )?,
                    count: time.events(),
                    bytes,
                    total_ns: time.value,
                    bytes_per_second: (time.value > 0 && bytes > 0)
                        .then(|| bytes as f64 * 1e9 / time.value as f64),
                    estimated: time.estimated,
                })
            });
    ranked(rows, |transfer| transfer.total_ns)
}

pub fn allocations(analysis: &Analysis) -> Vec<Allocation> {
    let sites = analysis.totals().allocations.iter();
    let sums = sum_by(sites.map(|((origin, call), traffic)| {
        let (source, memory) = (analysis.line(origin), analysis.text(call.memory));
        ((source, memory, call.freed, call.size_known), *traffic)
    }));
    let rows = sums.into_iter().map(
        |((source, memory, freed, size_known), Traffic { time, bytes })| Allocation {
            source,
            memory,
            freed,
            size_known,
            count: time.events(),
            bytes,
            total_ns: time.value,
            estimated: time.estimated,
        },
    );
    ranked(rows, |allocation| allocation.bytes)
}
