//! A timeline for ui.perfetto.dev: threads with their stacks, samples and ranges, streams, counters,
//! and flows from launches.

mod samples;
mod stack_chart;
mod tracks;
mod writer;

use std::io::{self, Write};
use std::sync::Arc;

use foldhash::HashMap;
use gpufl_query::frames::{SourceLine, driver_function};
use gpufl_query::rows::{Row, Span, column};
use gpufl_query::{Query, ShortNames, Source};
use gpufl_store::{
    DeviceMetricColumns, KernelColumns, ProcessId, RangeColumns, RecordBatch, ResourceNameColumns,
    StackId, Table, Timestamp,
};

use self::samples::Samples;
use self::stack_chart::StackChart;
use self::tracks::Tracks;
use self::writer::{Argument, Slice, Writer};
use crate::Error;

/// The track under each thread that holds its calls into the driver.
const CALLS: &str = "CUDA calls";

/// Writes the selected raw events, and returns their number.
pub fn write(source: &Source, query: &Query, out: &mut dyn Write) -> Result<u64, Error> {
    // This first pass also meets every kernel, which short names need.
    let mut chart = StackChart::default();
    for table in stack_chart::TABLES {
        source.stored_rows(table, |batch, selected| -> Result<(), Error> {
            chart.add(table, batch, &selected);
            Ok(())
        })?;
    }
    let stacks = source.stacks(None)?;
    let callers = stacks.iter().map(|(id, stack)| {
        let api = driver_function(stack.frames()).map_or("launch".into(), |it| it.to_string());
        (*id, (api, SourceLine::of(stack.frames()).full()))
    });
    let mut export = Export {
        source,
        tracks: Tracks::new(Writer::new(out), source, &query.group_by),
        callers: callers.collect(),
        short_names: source.short_names(),
        last_launch: HashMap::default(),
    };
    source.all_batches(Table::ResourceNames, |batch| -> Result<(), Error> {
        let columns = ResourceNameColumns::new(batch);
        for row in 0..batch.num_rows() {
            let (process, resource) = (columns.process_id.get(row), columns.resource.get(row));
            let key = (process, resource.into(), columns.id.get(row).0);
            let name = columns.name.get(row).into();
            export.tracks.given_names.insert(key, name);
        }
        Ok(())
    })?;
    let gpu_work = [Table::Kernels, Table::Transfers, Table::GraphReplays];
    let cpu_calls = [Table::Syncs, Table::Allocations, Table::UntimedLaunches];
    let tables = [Table::Ranges].into_iter().chain(gpu_work).chain(cpu_calls);
    for table in tables.chain([Table::DeviceMetrics]) {
        source.stored_rows(table, |batch, mut selected| -> Result<(), Error> {
            // Of two slices that begin together, the outer must come first.
            selected.sort_by_key(|row| (row.span.start, std::cmp::Reverse(row.span.end)));
            Ok(match table {
                Table::Ranges => export.ranges(batch, &selected),
                Table::DeviceMetrics => export.counters(batch, &selected),
                _ if gpu_work.contains(&table) => export.gpu_work(table, batch, &selected),
                _ => export.calls(table, batch, &selected),
            }?)
        })?;
    }
    let mut samples = Samples::default();
    source.stored_rows(Table::CpuSamples, |batch, selected| -> Result<(), Error> {
        Ok(samples.write(
            &mut export.tracks,
            (&stacks, query.frames),
            batch,
            &selected,
        )?)
    })?;
    chart.write(&mut export.tracks, &stacks, query.frames)?;
    Ok(export.tracks.writer.events)
}

struct Export<'a> {
    source: &'a Source,
    tracks: Tracks<'a>,
    /// The driver function and the source line of each stack.
    callers: HashMap<StackId, (String, String)>,
    short_names: Arc<ShortNames>,
    /// When each thread last launched. All the work of one graph has one launch.
    last_launch: HashMap<(ProcessId, u32), Timestamp>,
}

impl Export<'_> {
    fn ranges(&mut self, batch: &RecordBatch, rows: &[Row]) -> io::Result<()> {
        let columns = RangeColumns::new(batch);
        for row in rows {
            let (index, span, origin) = (row.index, row.span, row.origin);
            let (name, domain) = (columns.name.get(index), columns.domain.get(index));
            let thread = self.tracks.thread(origin.process, columns.tid.get(index))?;
            // Pushed ranges nest within a domain. Started ones need not nest at all.
            let track = match (columns.kind.get(index), domain) {
                ("start_end", _) => self.tracks.lane(
                    thread,
                    format!("{} (start/end)", domain.unwrap_or("NVTX")),
                    span,
                )?,
                (_, Some(domain)) => self.tracks.child(thread, &format!("NVTX {domain}"), None)?,
                (_, None) => thread,
            };
            let category = columns
                .category_name
                .get(index)
                .map(|name| ("category", Argument::Text(name)));
            let slice = Slice {
                category: "nvtx",
                name,
                arguments: Vec::from_iter(category),
                ..Slice::default()
            };
            self.tracks.writer.slice(track, span, &slice)?;
        }
        Ok(())
    }

    fn gpu_work(&mut self, table: Table, batch: &RecordBatch, rows: &[Row]) -> io::Result<()> {
        let streams = column::<u32>(batch, "stream");
        let launches =
            column::<Option<Timestamp>>(batch, "launched").zip(column::<Option<u32>>(batch, "tid"));
        let (bytes, weights) = (
            column::<u64>(batch, "bytes"),
            column::<f64>(batch, "weight"),
        );
        let attributions = column::<&str>(batch, "attribution");
        let kernels = (table == Table::Kernels).then(|| KernelColumns::new(batch));
        for row in rows {
            let (index, span, origin) = (row.index, row.span, row.origin);
            let (Some(operation), Some(device)) = (origin.operation, origin.device) else {
                continue;
            };
            let caller = origin.stack.and_then(|id| self.callers.get(&id));
            let line = || caller.map(|(_, line)| ("line", Argument::Text(line)));

            let mut flow = None;
            let launch = launches.and_then(|(times, tids)| times.get(index).zip(tids.get(index)));
            if let Some((time, tid)) = launch.filter(|(time, _)| time.0 <= span.start)
                && self.last_launch.insert((origin.process, tid), time) != Some(time)
            {
                flow = Some(self.tracks.writer.new_id());
                let thread = self.tracks.thread(origin.process, tid)?;
                let track = self.tracks.child(thread, CALLS, None)?;
                let name = caller.map_or("launch", |(api, _)| api);
                let slice = Slice {
                    category: "launch",
                    name,
                    arguments: Vec::from_iter(line()),
                    flow_from: flow,
                    flow_to: None,
                };
                self.tracks
                    .writer
                    .slice(track, Span::lasting(time.0, 0), &slice)?;
            }

            let stream = streams.map_or(0, |streams| streams.get(index));
            let title = match self.tracks.given_name(origin.process, "stream", stream) {
                Some(name) => format!("Stream {stream}: {name}"),
                None => format!("Stream {stream}"),
            };
            let (process, _) = self.tracks.process(origin.process)?;
            let gpu = self
                .tracks
                .child(process, &self.source.text(device), None)?;
            let track = self.tracks.lane(gpu, title, span)?;

            let full_name = self.source.text(operation);
            let name = &self.short_names.get(&full_name);
            let shape = kernels.map(|k| {
                [
                    [k.grid_x, k.grid_y, k.grid_z],
                    [k.block_x, k.block_y, k.block_z],
                ]
                .map(|sides| sides.map(|side| side.get(index).to_string()).join("×"))
            });
            let is_estimate = weights.is_some_and(|all| all.get(index) != 1.0)
                || attributions.is_some_and(|all| all.get(index) == "inferred");
            let mut arguments = Vec::from_iter(line());
            arguments
                .extend((**name != *full_name).then_some(("name", Argument::Text(&full_name))));
            arguments.extend(shape.iter().flat_map(|[grid, block]| {
                [
                    ("grid", Argument::Text(grid)),
                    ("block", Argument::Text(block)),
                ]
            }));
            arguments.extend(bytes.map(|bytes| ("bytes", Argument::Number(bytes.get(index)))));
            arguments.extend(is_estimate.then_some(("estimated", Argument::Number(1))));
            let slice = Slice {
                category: table.name(),
                name,
                arguments,
                flow_from: None,
                flow_to: flow,
            };
            self.tracks.writer.slice(track, span, &slice)?;
        }
        Ok(())
    }

    fn calls(&mut self, table: Table, batch: &RecordBatch, rows: &[Row]) -> io::Result<()> {
        let Some((apis, tids)) = column::<&str>(batch, "api").zip(column::<u32>(batch, "tid"))
        else {
            return Ok(());
        };
        let bytes = column::<Option<u64>>(batch, "bytes");
        for row in rows {
            let (index, span, origin) = (row.index, row.span, row.origin);
            let thread = self.tracks.thread(origin.process, tids.get(index))?;
            let track = self.tracks.lane(thread, CALLS.into(), span)?;
            let caller = origin.stack.and_then(|id| self.callers.get(&id));
            let line = caller.map(|(_, line)| ("line", Argument::Text(line)));
            let bytes = bytes.and_then(|bytes| bytes.get(index));
            let bytes = bytes.map(|bytes| ("bytes", Argument::Number(bytes)));
            let arguments = line.into_iter().chain(bytes).collect();
            let slice = Slice {
                category: table.name(),
                name: apis.get(index),
                arguments,
                ..Slice::default()
            };
            self.tracks.writer.slice(track, span, &slice)?;
        }
        Ok(())
    }

    fn counters(&mut self, batch: &RecordBatch, rows: &[Row]) -> io::Result<()> {
        let columns = DeviceMetricColumns::new(batch);
        for &Row { index, span, .. } in rows {
            let title = format!(
                "{} on {}",
                columns.device_uuid.get(index),
                columns.host.get(index)
            );
            let gpu = self.tracks.child(Tracks::ROOT, &title, None)?;
            let utilization = columns.gpu_utilization_percent.get(index);
            let memory = columns.memory_used_bytes.get(index);
            let clock = columns.sm_clock_mhz.get(index);
            let temperature = columns.temperature_celsius.get(index);
            for (name, unit, value) in [
                ("Utilization", "%", utilization.map(f64::from)),
                ("Memory in use", "bytes", memory.map(|bytes| bytes as f64)),
                ("Power", "W", columns.power_watts.get(index)),
                ("SM clock", "MHz", clock.map(f64::from)),
                ("Temperature", "°C", temperature.map(f64::from)),
            ] {
                if let Some(value) = value {
                    let track = self.tracks.child(gpu, name, Some(unit))?;
                    self.tracks.writer.counter(track, span.start, value)?;
                }
            }
        }
        Ok(())
    }
}
