//! Reads the single events of some excerpts, in bounded memory.

use gpufl_store::{ProcessId, RecordBatch, Table, Timestamp};

use super::choose::Excerpt;
use super::model::EventKind;
use crate::Error;
use crate::math::intervals::{Span, Spans};
use crate::source::columns::column;
use crate::source::rows::Rows;
use crate::source::{Origin, Source};

const CPU_TABLES: [Table; 5] = [
    Table::Syncs,
    Table::Allocations,
    Table::UntimedLaunches,
    Table::CpuSamples,
    Table::Ranges,
];
const SHAPE: [[&str; 3]; 2] = [
    ["grid_x", "grid_y", "grid_z"],
    ["block_x", "block_y", "block_z"],
];

/// An event as it is stored.
pub struct Stored {
    pub origin: Origin,
    pub span: Span,
    pub tid: Option<u32>,
    pub kind: EventKind,
    /// The first excerpt that wants it, and when it or its launch began. The greatest go first.
    rank: (usize, i64),
}

struct Reader<'a> {
    source: &'a Source,
    excerpts: &'a mut Vec<Excerpt>,
    /// The union of the excerpts, which turns most rows away quickly.
    wanted: Spans,
    events: Vec<Stored>,
    max_events: usize,
}

/// The events that touch `excerpts`. If there are more than `max_events`, the last excerpts are
/// removed or shortened, so that those that remain have all their events.
pub fn read(
    source: &Source,
    excerpts: &mut Vec<Excerpt>,
    max_events: usize,
) -> Result<Vec<Stored>, Error> {
    let mut reader = Reader {
        source,
        wanted: excerpts.iter().map(|it| it.span).collect(),
        excerpts,
        events: Vec::new(),
        max_events,
    };
    let own = ["recording_id", "launched", "tid", "stream", "bytes"];
    let columns = [&Rows::COLUMNS, SHAPE.as_flattened(), &own, &["period_ns"]].concat();
    for table in Table::GPU_WORK.into_iter().chain(CPU_TABLES) {
        let parts = source.effective_parts(table, &columns)?;
        let mut progress = source.progress("Reading the timeline", &parts);
        for part in &parts {
            for batch in part.batches() {
                reader.add(table, &batch?, source.time_range_of(part));
                if reader.events.len() > 2 * max_events {
                    reader.trim();
                }
            }
            progress(part.bytes());
        }
    }
    reader.trim();
    Ok(reader.events)
}

impl Reader<'_> {
    fn add(&mut self, table: Table, batch: &RecordBatch, time_range: Span) {
        let mut rows = Rows::new(self.source, table, batch);
        let launches = column::<Option<Timestamp>>(batch, "launched");
        let periods = column::<u64>(batch, "period_ns");
        let tids = column::<Option<u32>>(batch, "tid");
        let streams = column::<u32>(batch, "stream");
        let sizes = column::<Option<u64>>(batch, "bytes");
        let names = column::<&str>(batch, "name").filter(|_| table == Table::Ranges);
        let sides = SHAPE.map(|names| names.map(|name| column::<Option<u32>>(batch, name)));
        let mut last_launch = None;
        for row in 0..batch.num_rows() {
            let mut span = rows.times.span(row);
            if let Some(periods) = periods {
                span = Span::lasting(span.start, periods.get(row));
            }
            let launched = launches.and_then(|all| all.get(row)).map(|time| time.0);
            // A thread's lane needs each launch, even if its work ran later. One of a graph's
            // kernels is enough for that.
            let is_new = std::mem::replace(&mut last_launch, launched) != launched;
            let launch = launched.filter(|_| is_new).map(|it| Span::lasting(it, 1));
            let times = [
                launch.unwrap_or_default(),
                span.hull(Span::lasting(span.start, 1)),
            ];
            if !times.iter().any(|it| self.wanted.touches(*it)) || !rows.selects(row, time_range) {
                continue;
            }
            let mut origin = rows.origin(row).0.without_range();
            let Some(rank) = self.rank(origin.process, times) else {
                continue;
            };
            if let Some(names) = names {
                origin.operation = Some(self.source.names.intern_range(names.get(row)));
            }
            let shape = || sides.map(|it| it.map(|side| side.and_then(|all| all.get(row))));
            let kind = match table {
                Table::Syncs => EventKind::Wait,
                Table::Allocations | Table::UntimedLaunches => EventKind::Call,
                Table::CpuSamples => EventKind::Sample,
                Table::Ranges => EventKind::Range,
                _ => EventKind::Work {
                    stream: streams.map_or(0, |all| all.get(row)),
                    launched,
                    shape: (table == Table::Kernels)
                        .then(|| shape().map(|it| it.map(|side| side.unwrap_or(1)))),
                    bytes: sizes.and_then(|all| all.get(row)),
                },
            };
            self.events.push(Stored {
                origin,
                span,
                tid: tids.and_then(|all| all.get(row)),
                kind,
                rank,
            });
        }
    }

    fn rank(&self, process: ProcessId, times: [Span; 2]) -> Option<(usize, i64)> {
        let mut excerpts = self.excerpts.iter().enumerate();
        excerpts.find_map(|(index, excerpt)| {
            let inside = (times.iter()).filter(|it| !excerpt.span.intersect(**it).is_empty());
            let first = inside.map(|it| it.start).min()?;
            (excerpt.process.is_none_or(|id| id == process)).then_some((index, first))
        })
    }

    /// Drops the events that are least wanted, and the time that they were in.
    fn trim(&mut self) {
        if self.events.len() <= self.max_events {
            return;
        }
        let (_, first_dropped, _) =
            (self.events).select_nth_unstable_by_key(self.max_events, |event| event.rank);
        let limit @ (last, time) = first_dropped.rank;
        self.events.retain(|event| event.rank < limit);
        self.excerpts.truncate(last + 1);
        self.excerpts[last].span.end = time;
        self.wanted = self.excerpts.iter().map(|it| it.span).collect();
    }
}
