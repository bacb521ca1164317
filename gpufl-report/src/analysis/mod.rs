//! From sums to the report.

mod calls;
mod devices;
mod kernels;
pub mod metrics;
pub mod model;
mod recording;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::AddAssign;
use std::sync::Arc;

use foldhash::HashMap;
use gpufl_store::{ProcessId, ProfileType, StackId};

use self::metrics::Metrics;
use self::model::{FORMAT_VERSION, Report, Who};
use crate::frames::{SourceLine, not_stored};
use crate::gather::losses::Missing;
use crate::gather::{Plan, Totals};
use crate::inside::{self, InsideKernels};
use crate::profile::Reading;
use crate::source::{Name, Origin, Source};
use crate::timeline::Timeline;
use crate::words::time::rfc3339;
use crate::{Error, View, findings};

/// Everything that was read for a report.
pub struct Analysis {
    pub source: Source,
    pub reading: Reading,
    pub group_by: Vec<String>,
    /// By device.
    pub metrics: HashMap<Name, Metrics>,
    missing: Missing,
    inside: InsideKernels,
    lines: HashMap<StackId, SourceLine>,
    no_line: SourceLine,
}

impl Analysis {
    pub fn new(mut source: Source, group_by: &[String]) -> Result<Self, Error> {
        let reading = Reading::new(&mut source, Plan::everything(), group_by)?;
        let missing = reading.gathered.missing(&mut source, &Plan::everything())?;
        let lines = reading
            .stacks
            .iter()
            .map(|(id, stack)| (*id, SourceLine::of(stack.frames())));
        Ok(Self {
            metrics: metrics::read(&source, reading.gathered.span)?,
            missing,
            inside: inside::read(&source)?,
            lines: lines.collect(),
            no_line: SourceLine::of(not_stored().frames()),
            group_by: group_by.into(),
            source,
            reading,
        })
    }

    pub fn totals(&self) -> &Totals {
        &self.reading.gathered.totals
    }

    pub fn timeline(&self) -> &Timeline {
        &self.reading.gathered.timeline
    }

    /// Whether the filters left no event.
    pub fn is_empty(&self) -> bool {
        self.totals().profiles.is_empty()
    }

    /// The line that the user would change.
    pub fn line(&self, origin: &Origin) -> SourceLine {
        match origin.stack {
            Some(id) => self.lines.get(&id).unwrap_or(&self.no_line).clone(),
            None => SourceLine::of(&[]),
        }
    }

    pub fn text(&self, name: Option<Name>) -> Option<Arc<str>> {
        name.map(|name| self.source.names.text(name))
    }

    pub fn who(&self, id: ProcessId) -> Who {
        let known = self.source.catalog.processes.get(&id);
        Who {
            host: known.map(|(_, host)| host.clone()).unwrap_or_default(),
            pid: known.map_or(0, |(process, _)| process.pid),
            process: self.source.catalog.process_name(id).into(),
        }
    }

    /// The report, with the `stacks` that have the most time, seen through `view`.
    pub fn report(&self, view: View, stacks: usize) -> Report {
        let span = self.reading.gathered.span;
        let began = self
            .source
            .catalog
            .recordings
            .first()
            .map_or(0, |recording| recording.start.0);
        let (start, end) = if span.start <= span.end {
            (span.start, span.end)
        } else {
            (began, began)
        };
        let (devices, kernels) = (self.devices(), self.kernels());
        let totals = self.overall(&devices);
        Report {
            format_version: FORMAT_VERSION,
            start: rfc3339(start),
            end: rfc3339(end),
            wall_ns: span.ns(),
            filters: self.source.filters(),
            findings: findings::find(self, &devices),
            notes: self.notes(&totals),
            recordings: self.recordings(),
            processes: self.processes(),
            groups: self.groups(),
            lines: self.gpu_time_by_line(),
            stacks: self.stacks(view, stacks),
            ranges: self.ranges(),
            idle: self.by_line(ProfileType::GpuIdle, |origin| self.text(origin.operation)),
            transfers: self.transfers(),
            waits: self.by_line(ProfileType::SyncWait, |origin| self.driver_function(origin)),
            allocations: self.allocations(),
            untimed_launches: if totals.untimed_launches > 0 {
                self.launches()
            } else {
                Vec::new()
            },
            ranks: self.ranks(),
            inside_kernels: self.inside.clone(),
            coverage: self.coverage(),
            losses: self.reading.gathered.losses.by_reason.clone(),
            totals,
            devices,
            kernels,
        }
    }
}

/// Adds up the values of equal keys.
pub fn sum_by<K: Ord, V: Default + AddAssign>(
    items: impl IntoIterator<Item = (K, V)>,
) -> BTreeMap<K, V> {
    let mut sums = BTreeMap::<K, V>::new();
    for (key, value) in items {
        *sums.entry(key).or_default() += value;
    }
    sums
}

/// The key whose values add up to the most.
pub fn heaviest<K: Ord>(items: impl IntoIterator<Item = (K, u64)>) -> Option<K> {
    let sums = sum_by(
        items
            .into_iter()
            .map(|(key, value)| (key, u128::from(value))),
    );
    sums.into_iter()
        .min_by_key(|(_, sum)| Reverse(*sum))
        .map(|(key, _)| key)
}

/// A sum that stops at the greatest value, since a profiled process can claim any duration.
pub fn total(values: impl IntoIterator<Item = u64>) -> u64 {
    values.into_iter().fold(0, u64::saturating_add)
}

/// `items` with the greatest first. Equal ones keep their order.
fn ranked<T>(items: impl IntoIterator<Item = T>, size: impl Fn(&T) -> u64) -> Vec<T> {
    let mut items = Vec::from_iter(items);
    items.sort_by_key(|item| Reverse(size(item)));
    items
}

/// Collects the values of equal keys.
pub fn group_by<K: Ord, V>(items: impl IntoIterator<Item = (K, V)>) -> BTreeMap<K, Vec<V>> {
    let mut groups = BTreeMap::<K, Vec<V>>::new();
    for (key, value) in items {
        groups.entry(key).or_default().push(value);
    }
    groups
}
