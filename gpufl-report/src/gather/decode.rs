//! Turns one file into sums by call site, and into bare events for the timeline.

use std::collections::hash_map::Entry;

use foldhash::HashMap;
use gpufl_store::{Attribution, KernelColumns, Part, ProfileType, RecordBatch, Table, Timestamp};

use super::Plan;
use crate::Error;
use crate::math::intervals::Span;
use crate::math::sketch::Sketch;
use crate::source::{Memo, Name, Origin, Rows, Source, column};
use crate::timeline::Event;

const SHAPE_COLUMNS: [&str; 10] = [
    "grid_x",
    "grid_y",
    "grid_z",
    "block_x",
    "block_y",
    "block_z",
    "registers",
    "static_shared_bytes",
    "dynamic_shared_bytes",
    "local_bytes",
];

/// How a kernel was launched.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Shape {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub registers: u32,
    pub static_shared_bytes: u32,
    pub dynamic_shared_bytes: u32,
    pub local_bytes: u32,
}

fn volume(sides: [u32; 3]) -> u64 {
    sides
        .into_iter()
        .map(u64::from)
        .fold(1, u64::saturating_mul)
}

impl Shape {
    #[inline]
    fn read(columns: &KernelColumns, row: usize) -> Self {
        Self {
            grid: [
                columns.grid_x.get(row),
                columns.grid_y.get(row),
                columns.grid_z.get(row),
            ],
            block: [
                columns.block_x.get(row),
                columns.block_y.get(row),
                columns.block_z.get(row),
            ],
            registers: columns.registers.get(row),
            static_shared_bytes: columns.static_shared_bytes.get(row),
            dynamic_shared_bytes: columns.dynamic_shared_bytes.get(row),
            local_bytes: columns.local_bytes.get(row),
        }
    }

    pub fn blocks(&self) -> u64 {
        volume(self.grid)
    }

    pub fn threads_per_block(&self) -> u64 {
        volume(self.block)
    }
}

/// What an event is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Detail {
    Kernel(Option<Shape>),
    Transfer {
        source: Option<Name>,
        destination: Option<Name>,
    },
    GraphReplay,
    UntimedLaunch,
    Wait,
    Allocation {
        memory: Option<Name>,
        freed: bool,
    },
    CpuSample,
    Range {
        name: Option<Name>,
        domain: Option<Name>,
    },
    /// A type that this version does not know is `None`.
    Aggregate(Option<ProfileType>),
}

/// What events must share to be summed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key {
    pub origin: Origin,
    pub detail: Detail,
    /// Events that are not selected are not summed, but still keep their GPU busy.
    pub selected: bool,
    pub thinned: bool,
    pub attribution: Attribution,
}

impl Key {
    pub fn is_estimated(&self) -> bool {
        self.thinned || self.attribution == Attribution::Inferred
    }
}

/// Weighted sums.
#[derive(Clone, Debug, Default)]
pub struct Sums {
    pub count: f64,
    /// The part of `count` that has no valid duration.
    pub untimed: f64,
    pub ns: u64,
    /// Bytes, or an aggregate's value.
    pub amount: u64,
    /// From the first start to the last.
    pub starts: Span,
    pub end: Option<i64>,
    pub durations: Sketch,
}

#[derive(Default)]
pub struct Decoded {
    pub entries: Vec<(Key, Sums)>,
    /// In order of start. Their sites are indices into `entries`.
    pub events: Vec<Event>,
}

/// The columns that `decode` reads, of which `table` has some.
pub fn columns(table: Table, plan: &Plan) -> Vec<&'static str> {
    let mut names = Vec::from(Rows::COLUMNS);
    names.extend(["weight", "attribution", "bytes", "freed", "period_ns"]);
    names.extend(["profile_type", "count", "value", "estimated"]);
    if plan.timeline {
        names.extend(["launched", "tid"]);
    }
    match table {
        Table::Kernels if plan.details => names.extend(SHAPE_COLUMNS),
        _ => names.extend(["source", "destination", "memory", "domain"]),
    }
    names
}

#[inline]
fn weighted(value: u64, weight: f64) -> u64 {
    if weight == 1.0 {
        value
    } else {
        (value as f64 * weight).round() as u64
    }
}

pub fn decode(source: &Source, table: Table, part: &Part, plan: &Plan) -> Result<Decoded, Error> {
    let mut decoded = Decoded::default();
    let mut sites = HashMap::default();
    for batch in part.batches() {
        decoded.add(source, table, &batch?, plan, &mut sites);
    }
    // Rows are nearly in order, which is the stable sort's best case.
    decoded.events.sort_by_key(|event| event.span.start);
    Ok(decoded)
}

impl Decoded {
    fn add(
        &mut self,
        source: &Source,
        table: Table,
        batch: &RecordBatch,
        plan: &Plan,
        sites: &mut HashMap<Key, u32>,
    ) {
        let window = source.window_of(table);
        let on_timeline = plan.timeline
            && !matches!(
                table,
                Table::Allocations | Table::UntimedLaunches | Table::Ranges
            );
        let mut rows = Rows::new(source, table, batch);
        let mut details = Details::new(source, table, batch, plan);
        let mut attributions = Memo::new(batch, "attribution");
        let weights = column::<f64>(batch, "weight");
        let periods = column::<u64>(batch, "period_ns");
        let counts = column::<u64>(batch, "count");
        let amounts =
            column::<Option<u64>>(batch, "bytes").or(column::<Option<u64>>(batch, "value"));
        let estimates = column::<bool>(batch, "estimated");
        let launches = column::<Option<Timestamp>>(batch, "launched");
        let tids = column::<Option<u32>>(batch, "tid");

        for row in 0..batch.num_rows() {
            let start = rows.times.start(row);
            let (origin, selected) = rows.origin(row);
            let summed = selected && window.contains(start);
            if !summed && !on_timeline {
                continue;
            }
            let weight = weights.map_or(1.0, |weights| weights.get(row));
            let key = Key {
                origin,
                detail: details.get(row),
                selected,
                thinned: weight != 1.0 || estimates.is_some_and(|estimates| estimates.get(row)),
                attribution: attributions.get(row, |text| {
                    text.and_then(Attribution::from_name)
                        .unwrap_or(Attribution::Exact)
                }),
            };
            let site = match sites.entry(key) {
                Entry::Occupied(known) => *known.get(),
                Entry::Vacant(new) => {
                    self.entries.push((key, Sums::default()));
                    *new.insert(self.entries.len() as u32 - 1)
                }
            };
            let duration = periods
                .map(|periods| periods.get(row))
                .or(rows.times.duration(row));
            let amount = amounts.and_then(|amounts| amounts.get(row)).unwrap_or(0);
            let mut span = Span::lasting(start, duration.unwrap_or(0));
            if summed {
                let sums = &mut self.entries[site as usize].1;
                sums.count += counts.map_or(weight, |counts| counts.get(row) as f64);
                sums.amount = sums.amount.saturating_add(weighted(amount, weight));
                sums.starts = sums.starts.hull(Span::new(start, start));
                sums.end = sums.end.max(Some(span.end));
                sums.ns = sums
                    .ns
                    .saturating_add(weighted(duration.unwrap_or(0), weight));
                match duration {
                    None => sums.untimed += weight,
                    Some(ns) if table == Table::Kernels && plan.details => {
                        sums.durations.add(ns, weight)
                    }
                    Some(_) => {}
                }
            }
            match key.detail {
                _ if !on_timeline || duration.is_none() => continue,
                Detail::Aggregate(Some(ProfileType::GpuTime)) if summed => {
                    span = Span::lasting(start, amount)
                }
                Detail::Aggregate(_) => continue,
                Detail::CpuSample => span = Span::lasting(start, weighted(span.ns(), weight)),
                _ => {}
            }
            self.events.push(Event {
                span,
                launched: launches
                    .and_then(|times| times.get(row))
                    .map_or(Event::UNKNOWN, |time| time.0),
                site,
                tid: tids.and_then(|tids| tids.get(row)).unwrap_or(0),
                blocks: match key.detail {
                    Detail::Kernel(Some(shape)) => shape.blocks().try_into().unwrap_or(u32::MAX),
                    _ => 0,
                },
                range: origin.range,
            });
        }
    }
}

/// Reads each row's [`Detail`].
struct Details<'a> {
    source: &'a Source,
    table: Table,
    kernels: Option<KernelColumns<'a>>,
    freed: Option<gpufl_store::column::Flags<'a>>,
    names: [Memo<'a, Option<Name>>; 2],
    profile_types: Memo<'a, Option<ProfileType>>,
}

impl<'a> Details<'a> {
    fn new(source: &'a Source, table: Table, batch: &'a RecordBatch, plan: &Plan) -> Self {
        let names = match table {
            Table::Transfers => ["source", "destination"],
            Table::Ranges => ["name", "domain"],
            _ => ["memory", ""],
        };
        Self {
            source,
            table,
            kernels: (table == Table::Kernels && plan.details).then(|| KernelColumns::new(batch)),
            freed: column::<bool>(batch, "freed"),
            names: names.map(|name| Memo::new(batch, name)),
            profile_types: Memo::new(batch, "profile_type"),
        }
    }

    #[inline]
    fn get(&mut self, row: usize) -> Detail {
        let (names, is_range) = (&self.source.names, self.table == Table::Ranges);
        let intern = |text| {
            if is_range {
                names.intern_range(text)
            } else {
                names.intern(text)
            }
        };
        let mut name = |which: usize| self.names[which].get(row, |text| text.map(intern));
        match self.table {
            Table::Kernels => Detail::Kernel(
                self.kernels
                    .as_ref()
                    .map(|columns| Shape::read(columns, row)),
            ),
            Table::Transfers => Detail::Transfer {
                source: name(0),
                destination: name(1),
            },
            Table::GraphReplays => Detail::GraphReplay,
            Table::UntimedLaunches => Detail::UntimedLaunch,
            Table::Syncs => Detail::Wait,
            Table::Allocations => Detail::Allocation {
                memory: name(0),
                freed: self.freed.is_some_and(|freed| freed.get(row)),
            },
            Table::CpuSamples => Detail::CpuSample,
            Table::Ranges => Detail::Range {
                name: name(0),
                domain: name(1),
            },
            _ => Detail::Aggregate(
                self.profile_types
                    .get(row, |text| text.and_then(ProfileType::from_name)),
            ),
        }
    }
}
