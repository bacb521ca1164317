//! Sums NCCL's kernels by collective, communicator and line.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use gpufl_store::{CollectiveColumns, ProcessId, ProfileType, Table};
use serde::Serialize;

use super::calls::Calls;
use super::members::Members;
use crate::Error;
use crate::frames::{SourceLine, not_stored};
use crate::math::intervals::Spans;
use crate::math::sums::ranked;
use crate::scan::Scan;
use crate::source::columns::CachedColumn;
use crate::source::rows::Row;
use crate::source::{Name, Origin, Source};
use crate::steps::{Phase, Steps};

/// The calls of one collective on one communicator, from one line of all the selected ranks.
#[derive(Clone, Debug, Serialize)]
pub struct Collective {
    /// Such as `AllReduce`. It is `None` for kernels whose call was not seen.
    pub name: Option<Arc<str>>,
    /// NCCL's hash of the communicator.
    pub communicator: Option<Arc<str>>,
    /// The communicator's size.
    pub ranks: Option<u32>,
    /// The line.
    pub source: SourceLine,
    /// How many calls, if they were seen.
    pub count: Option<u64>,
    /// The sum of their message sizes.
    pub bytes: Option<u64>,
    /// The duration of their kernels.
    pub total_ns: u64,
    /// The part of that in which their processes ran no other kernel.
    pub exposed_ns: Option<u64>,
    /// The part by which they took longer than in the rank that came last.
    pub waiting_ns: Option<u64>,
    /// The bus bandwidth, as nccl-tests reckons it, without that wait.
    pub bus_bytes_per_second: Option<f64>,
    /// Whether it rests on weighted events.
    pub estimated: bool,
}

/// Calls whose kernels should take equally long in every rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Class {
    pub communicator: Name,
    collective: Name,
    /// The logarithm of the message size.
    magnitude: u32,
}

/// The kernels that were traced, with no weights.
#[derive(Clone, Copy, Debug, Default)]
pub struct Timing {
    pub kernels: u64,
    pub ns: u64,
}

impl Timing {
    pub fn mean_ns(self) -> f64 {
        self.ns as f64 / self.kernels.max(1) as f64
    }

    pub(super) fn add(&mut self, ns: u64) {
        (self.kernels, self.ns) = (self.kernels + 1, self.ns.saturating_add(ns));
    }
}

/// For each class, by process and GPU.
pub type Timings = HashMap<Class, HashMap<(ProcessId, Name), Timing>>;

/// The collective and the communicator.
type Key = [Option<Name>; 2];

#[derive(Clone, Copy, Default)]
struct Sums {
    calls: f64,
    bytes: f64,
    ns: f64,
    exposed_ns: f64,
    waiting_ns: Option<f64>,
    estimated: bool,
}

/// The rows of one origin, summed with their weights.
#[derive(Default)]
struct Site {
    sums: HashMap<(Key, Option<Class>), Sums>,
    traced_ns: u64,
}

/// Whether no rank can finish it before all have begun. The root of a broadcast can, and so can a sender.
fn is_symmetric(collective: &str) -> bool {
    matches!(
        collective,
        "AllReduce" | "AllGather" | "ReduceScatter" | "AlltoAll"
    )
}

/// What crosses a rank's link for each byte of the message.
fn bus_factor(collective: &str, ranks: Option<u32>) -> Option<f64> {
    let others = || Some(f64::from(ranks?.checked_sub(1)?));
    match collective {
        "AllReduce" => others().map(|others| 2.0 * others / (others + 1.0)),
        "AllGather" | "ReduceScatter" | "AlltoAll" | "Gather" | "Scatter" => others(),
        "Broadcast" | "Reduce" | "Send" | "Recv" | "SendRecv" => Some(1.0),
        _ => None,
    }
}

/// The table, and the timings of the steady state. A process that has none is in them whole.
pub fn read(
    source: &Source,
    scanned: &Scan,
    steps: &Steps,
    members: &Members,
) -> Result<(Vec<Collective>, Timings), Error> {
    let mut steady_spans = HashMap::<_, Spans>::default();
    for stretch in steps.phases.iter().filter(|it| it.phase == Phase::Steady) {
        steady_spans
            .entry(stretch.process)
            .or_default()
            .insert(stretch.span);
    }
    let (mut sites, mut all, mut steady) = <(HashMap<Origin, Site>, Timings, Timings)>::default();
    let mut calls = Calls::default();
    source.effective_rows(Table::Collectives, |batch, rows| {
        let columns = CollectiveColumns::new(batch);
        let mut texts = ["collective", "communicator"].map(|name| CachedColumn::new(batch, name));
        for Row {
            index,
            span,
            origin,
        } in rows
        {
            let intern = |text: Option<&str>| text.map(|text| source.names.intern(text));
            let key = texts.each_mut().map(|texts| texts.get(index, intern));
            let (bytes, weight) = (
                columns.bytes.get(index).unwrap_or(0),
                columns.weight.get(index),
            );
            let class = (key[0].zip(key[1]))
                .filter(|_| columns.collective.get(index).is_some_and(is_symmetric))
                .map(|(collective, communicator)| Class {
                    communicator,
                    collective,
                    magnitude: bytes.checked_ilog2().unwrap_or(0),
                });
            if let Some((class, device)) = class.zip(origin.device) {
                let add = |timings: &mut Timings| {
                    let ranks = timings.entry(class).or_default();
                    ranks
                        .entry((origin.process, device))
                        .or_default()
                        .add(span.ns());
                };
                add(&mut all);
                if let Some(sequence) = columns.sequence.get(index) {
                    calls.add(class, sequence, span.ns());
                }
                if (steady_spans.get(&origin.process)).is_none_or(|it| it.touches(span)) {
                    add(&mut steady);
                }
            }
            let site = sites.entry(without_range(origin)).or_default();
            site.traced_ns = site.traced_ns.saturating_add(span.ns());
            let sums = site.sums.entry((key, class)).or_default();
            sums.calls += f64::from(columns.calls.get(index).unwrap_or(0)) * weight;
            sums.bytes += bytes as f64 * weight;
            sums.ns += span.ns() as f64 * weight;
        }
        Ok::<_, Error>(())
    })?;
    if sites.is_empty() {
        return Ok(Default::default());
    }
    let rows = by_line(source, scanned, &sites, &all, &calls)?.into_iter();
    let rows = rows.map(|(([name, communicator], line), sums)| {
        let (name, ranks) = (
            name.map(|it| source.text(it)),
            communicator.and_then(|it| members.size(&source.text(it))),
        );
        let (factor, moving_ns) = (
            name.as_ref().and_then(|it| bus_factor(it, ranks)),
            sums.ns - sums.waiting_ns.unwrap_or(0.0),
        );
        let whole = |value: f64| value.round() as u64;
        // These filters leave out the kernels that would hide it.
        let has_compute = source.selection.kernel.is_none() && source.selection.range.is_none();
        Collective {
            count: name.is_some().then(|| whole(sums.calls)),
            bytes: name.is_some().then(|| whole(sums.bytes)),
            name,
            communicator: communicator.map(|it| source.text(it)),
            ranks,
            source: line,
            total_ns: whole(sums.ns),
            exposed_ns: has_compute.then(|| whole(sums.exposed_ns)),
            waiting_ns: sums.waiting_ns.map(whole),
            bus_bytes_per_second: (factor.filter(|_| moving_ns > 0.0))
                .map(|factor| sums.bytes * factor * 1e9 / moving_ns),
            estimated: sums.estimated,
        }
    });
    let mut rows = Vec::from_iter(rows);
    rows.sort_by_key(|row| {
        (
            row.name.clone(),
            row.communicator.clone(),
            row.source.clone(),
        )
    });
    Ok((ranked(rows, |row| row.total_ns), steady))
}

fn without_range(origin: Origin) -> Origin {
    Origin {
        range: None,
        ..origin
    }
}

/// Each site is scaled to the GPU time that the rest of the report gives it, which allows for windows and aggregates.
fn by_line(
    source: &Source,
    scanned: &Scan,
    sites: &HashMap<Origin, Site>,
    timings: &Timings,
    calls: &Calls,
) -> Result<HashMap<(Key, SourceLine), Sums>, Error> {
    let mut reported = HashMap::<_, (f64, bool)>::default();
    for (origin, tally) in scanned.totals.profile(ProfileType::GpuTime) {
        if sites.contains_key(&without_range(*origin)) {
            let (ns, estimated) = reported.entry(without_range(*origin)).or_default();
            (*ns, *estimated) = (*ns + tally.value as f64, *estimated || tally.estimated);
        }
    }
    let exposed = HashMap::from_iter(
        scanned
            .timeline
            .usages
            .iter()
            .flat_map(|it| &it.exposure.ns),
    );
    let least_ns = calls.moving_ns(timings);
    let stacks = source.stacks(Some(&HashSet::from_iter(
        sites.keys().filter_map(|it| it.stack),
    )))?;
    let (mut lines, missing) = (HashMap::<_, Sums>::default(), not_stored());
    for (origin, site) in sites {
        let stack = origin.stack.and_then(|id| stacks.get(&id));
        let line = SourceLine::of(stack.unwrap_or(&missing).frames());
        let own_ns: f64 = site.sums.values().map(|it| it.ns).sum();
        let (ns, estimated) = reported.get(origin).copied().unwrap_or((own_ns, false));
        let scale = if own_ns > 0.0 { ns / own_ns } else { 1.0 };
        let exposed_share = exposed
            .get(origin)
            .map_or(0.0, |&&ns| crate::units::share(ns, site.traced_ns).min(1.0));
        for ((key, class), own) in &site.sums {
            let waiting_share = class.as_ref().and_then(|class| {
                let mean_ns = timings[class][&(origin.process, origin.device?)].mean_ns();
                Some(1.0 - least_ns.get(class)? / mean_ns.max(1.0))
            });
            let (sums, ns) = (
                lines.entry((*key, line.clone())).or_default(),
                own.ns * scale,
            );
            sums.calls += own.calls * scale;
            sums.bytes += own.bytes * scale;
            sums.ns += ns;
            sums.exposed_ns += ns * exposed_share;
            if let Some(share) = waiting_share {
                *sums.waiting_ns.get_or_insert(0.0) += ns * share;
            }
            sums.estimated |= estimated;
        }
    }
    Ok(lines)
}
