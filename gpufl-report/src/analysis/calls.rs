//! The program's side: source lines, stacks, ranges, copies, waits and allocations.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use gpufl_store::{ProfileType, RANGE_SEPARATOR, range_path};

use super::model::{Allocation, Launches, Line, Range, Stack, Transfer};
use super::{Analysis, group_by, heaviest, ranked, sum_by};
use crate::frames::{self, SourceLine, View};
use crate::gather::{Moved, Tally};
use crate::source::Origin;

fn line(source: SourceLine, operation: Option<Arc<str>>, tally: Tally) -> Line {
    Line {
        source,
        operation: operation.unwrap_or_default(),
        count: tally.events(),
        total_ns: tally.value,
        estimated: tally.estimated,
    }
}

impl Analysis {
    pub(super) fn gpu_time_by_line(&self) -> Vec<Line> {
        let sites = self.totals().profile(ProfileType::GpuTime);
        let lines = group_by(
            sites.map(|(origin, tally)| (self.line(origin), (self.text(origin.operation), tally))),
        );
        let lines = lines.into_iter().map(|(source, sites)| {
            let top = heaviest(
                sites
                    .iter()
                    .map(|(operation, tally)| (operation.clone(), tally.value)),
            );
            line(
                source,
                top.flatten(),
                sites.iter().map(|(_, tally)| *tally).sum(),
            )
        });
        ranked(lines, |line| line.total_ns)
    }

    /// A profile by source line, and by `what` happened there.
    pub(super) fn by_line(
        &self,
        profile_type: ProfileType,
        what: impl Fn(&Origin) -> Option<Arc<str>>,
    ) -> Vec<Line> {
        let sites = self.totals().profile(profile_type);
        let sums = sum_by(sites.map(|(origin, tally)| ((self.line(origin), what(origin)), tally)));
        ranked(
            sums.into_iter()
                .map(|((source, what), tally)| line(source, what, tally)),
            |line| line.total_ns,
        )
    }

    /// A stack ends in the driver function that was called.
    pub fn driver_function(&self, origin: &Origin) -> Option<Arc<str>> {
        Some(
            self.reading
                .stacks
                .get(&origin.stack?)?
                .frames()
                .last()?
                .function
                .clone(),
        )
    }

    pub(super) fn launches(&self) -> Vec<Launches> {
        let sites = self.totals().profile(ProfileType::Launches);
        let sums = sum_by(sites.map(|(origin, tally)| (self.line(origin), tally)));
        let row = |(source, tally): (_, Tally)| Launches {
            source,
            count: tally.value,
            estimated: tally.estimated,
        };
        ranked(sums.into_iter().map(row), |row| row.count)
    }

    pub(super) fn stacks(&self, view: View, limit: usize) -> Vec<Stack> {
        if limit == 0 {
            return Vec::new();
        }
        let profile = self
            .reading
            .profile(&self.source, ProfileType::GpuTime, view, &[]);
        let samples = ranked(profile.samples, |sample| sample.value)
            .into_iter()
            .take(limit);
        Vec::from_iter(samples.map(|sample| {
            Stack {
                frames: sample.stack.frames().iter().map(frames::label).collect(),
                short_frames: sample
                    .stack
                    .frames()
                    .iter()
                    .map(|frame| (frames::short_label(frame), frames::is_landmark(frame)))
                    .collect(),
                process: sample.process,
                operation: sample.operation,
                count: sample.count,
                total_ns: sample.value,
                estimated: sample.estimated,
            }
        }))
    }

    /// Ranges by name. One that is open twice around an operation counts it once.
    pub(super) fn ranges(&self) -> Vec<Range> {
        let names = &self.source.names;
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
        for (path, time) in &self.totals().range_paths {
            each_in(&names.text(*path), &|range, is_innermost| {
                range.total_ns = range.total_ns.saturating_add(time.value);
                range.self_ns =
                    range
                        .self_ns
                        .saturating_add(if is_innermost { time.value } else { 0 });
                range.operations = range.operations.saturating_add(time.events());
                range.estimated |= time.estimated;
            });
        }
        for (path, ns) in &self.timeline().idle_by_range {
            each_in(&names.text(*path), &|range, _| {
                range.idle_ns = range.idle_ns.saturating_add(*ns)
            });
        }
        let selection = &self.source.selection;
        let shows_all = selection.range.is_none() && selection.kernel.is_none();
        for ((_, name, domain), time) in &self.totals().ranges {
            let name = range_path([(
                &*self.text(*domain).unwrap_or_default(),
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

    pub(super) fn transfers(&self) -> Vec<Transfer> {
        let kinds = group_by(self.totals().transfers.iter().map(|(route, moved)| {
            let kind = [route.origin.operation, route.source, route.destination]
                .map(|name| self.text(name));
            (kind, (self.line(&route.origin), *moved))
        }));
        let rows = kinds.into_iter().filter_map(
            |([operation, source_memory, destination_memory], sites)| {
                let mut sum = Moved::default();
                sites.iter().for_each(|(_, moved)| sum += *moved);
                let Moved { time, bytes } = sum;
                Some(Transfer {
                    operation: operation?,
                    source_memory,
                    destination_memory,
                    source: heaviest(
                        sites
                            .into_iter()
                            .map(|(line, moved)| (line, moved.time.value)),
                    )?,
                    count: time.events(),
                    bytes,
                    total_ns: time.value,
                    bytes_per_second: (time.value > 0 && bytes > 0)
                        .then(|| bytes as f64 * 1e9 / time.value as f64),
                    estimated: time.estimated,
                })
            },
        );
        ranked(rows, |transfer| transfer.total_ns)
    }

    pub(super) fn allocations(&self) -> Vec<Allocation> {
        let sites = self.totals().allocations.iter();
        let sums = sum_by(sites.map(|((origin, memory, freed), moved)| {
            ((self.line(origin), self.text(*memory), *freed), *moved)
        }));
        let rows =
            sums.into_iter().map(
                |((source, memory, freed), Moved { time, bytes })| Allocation {
                    source,
                    memory,
                    freed,
                    count: time.events(),
                    bytes,
                    total_ns: time.value,
                    estimated: time.estimated,
                },
            );
        ranked(rows, |allocation| allocation.bytes)
    }
}
