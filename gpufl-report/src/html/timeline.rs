//! A trace as the page holds it: in columns of small numbers, which compress well.
//!
//! Times are nanoseconds from the trace's start. In the column `start`, each is counted from the one before.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;
use gpufl_query::History;
use gpufl_query::report::{LoopKind, ProcessRef, Report};
use gpufl_query::rows::Span;
use gpufl_query::trace::{self, EventKind, Trace};
use gpufl_query::units;
use serde::Serialize;

use super::catalog::{Catalog, Kind, NONE};
use crate::escape::plain;
use crate::sections::steps::phase_name;

type Columns = BTreeMap<&'static str, Vec<i64>>;

#[derive(Serialize)]
pub struct Timeline {
    /// Its length.
    ns: i64,
    /// From the recording's start, which `--since +1s` counts from, to its own.
    offset_ns: i64,
    processes: Vec<Process>,
    devices: Vec<Device>,
    loops: Vec<Loop>,
    events: Columns,
    gaps: Columns,
    /// The causes of one gap after another.
    causes: Columns,
    /// The names of phases, and the sizes of kernels and copies.
    texts: Vec<String>,
}

#[derive(Serialize)]
struct Process {
    #[serde(skip)]
    process_ref: ProcessRef,
    title: String,
    rank: Option<String>,
    devices: Vec<i64>,
    phases: Columns,
    detailed: Columns,
}

#[derive(Serialize)]
struct Device {
    name: String,
    step_ns: u64,
    busy: Vec<Option<f32>>,
}

#[derive(Serialize)]
struct Loop {
    #[serde(skip)]
    kind: LoopKind,
    noun: &'static str,
    stride: usize,
    typical: usize,
    slowest: Vec<usize>,
    steps: Columns,
}

/// Rows as columns. Each row has a span, and then a value for each of `names`.
fn columns<const N: usize>(
    whole: Span,
    names: [&'static str; N],
    rows: impl Iterator<Item = (Span, [i64; N])>,
) -> Columns {
    let (mut starts, mut lengths) = (Vec::new(), Vec::new());
    let mut others = [const { Vec::new() }; N];
    let mut last = whole.start;
    for (span, values) in rows {
        let [start, end] = [span.start, span.end].map(|it| it.clamp(whole.start, whole.end));
        starts.push(start.saturating_sub(std::mem::replace(&mut last, start)));
        lengths.push(end.saturating_sub(start).max(0));
        (others.iter_mut().zip(values)).for_each(|(column, value)| column.push(value));
    }
    let times = [("start", starts), ("ns", lengths)];
    names.into_iter().zip(others).chain(times).collect()
}

/// Turns the parts of a trace into columns.
struct Encoder<'a> {
    trace: &'a Trace,
    catalog: &'a mut Catalog,
    devices: HashMap<&'a str, i64>,
    /// For each site of the trace: its rank by number of events, and the catalog's number once it has one.
    sites: Vec<(usize, Option<i64>)>,
    texts: HashMap<String, i64>,
}

impl Timeline {
    /// `histories` are those of the report's devices.
    pub fn new(
        trace: &Trace,
        report: &Report,
        histories: &[History],
        catalog: &mut Catalog,
    ) -> Self {
        let uuids = report.devices.iter().map(|device| &*device.device_uuid);
        let mut by_count = Vec::from_iter(0..trace.sites.len());
        by_count.sort_by_key(|site| Reverse(trace.sites[*site].count));
        let mut sites = vec![(0, None); by_count.len()];
        for (rank, site) in by_count.into_iter().enumerate() {
            sites[site].0 = rank;
        }
        let mut encoder = Encoder {
            trace,
            catalog,
            devices: uuids.zip(0..).collect(),
            sites,
            texts: HashMap::default(),
        };
        let devices = report.devices.iter().zip(histories);
        let devices = devices.map(|(device, history)| Device {
            name: plain(&device.name).into(),
            step_ns: history.busy.bucket_ns,
            busy: Vec::from_iter(history.busy_shares().map(|it| Some(it? as f32))),
        });
        let (gaps, causes) = encoder.gaps();
        Self {
            ns: trace.span.end.saturating_sub(trace.span.start),
            offset_ns: trace.span.start.saturating_sub(trace.recording_start),
            processes: Vec::from_iter(trace.processes.iter().map(|it| encoder.process(it))),
            devices: devices.collect(),
            loops: trace.loops.iter().map(|it| encoder.steps(it)).collect(),
            events: encoder.events(),
            gaps,
            causes,
            texts: encoder.into_texts(),
        }
    }

    /// The address of the typical step of a loop.
    pub fn typical_step(&self, index: usize) -> Option<String> {
        Some(format!("step:{index}:{}", self.loops.get(index)?.typical))
    }

    /// The address of a step, if the timeline has it.
    pub fn step(&self, kind: LoopKind, process: &ProcessRef, number: usize) -> Option<String> {
        let process = (self.processes.iter()).position(|it| it.process_ref == *process)?;
        let mut loops = self.loops.iter().zip(0..).filter(|(it, _)| it.kind == kind);
        loops.find_map(|(it, index): (_, usize)| {
            let mut keys = it.steps["process"].iter().zip(&it.steps["number"]);
            let at = keys.position(|key| key == (&(process as i64), &(number as i64)))?;
            Some(format!("step:{index}:{at}"))
        })
    }
}

impl Encoder<'_> {
    fn text(&mut self, text: String) -> i64 {
        let next = self.texts.len() as i64;
        *self.texts.entry(text).or_insert(next)
    }

    fn into_texts(self) -> Vec<String> {
        let ordered = BTreeMap::from_iter(self.texts.into_iter().map(|(text, at)| (at, text)));
        ordered.into_values().collect()
    }

    fn site(&mut self, index: usize) -> i64 {
        let sample = &self.trace.sites[index];
        let (rank, site) = &mut self.sites[index];
        *site.get_or_insert_with(|| self.catalog.ranked_site(sample, *rank) as i64)
    }

    fn device(&self, uuid: Option<&Arc<str>>) -> i64 {
        let known = uuid.and_then(|uuid| self.devices.get(&**uuid));
        known.copied().unwrap_or(NONE)
    }

    fn process(&mut self, process: &trace::Process) -> Process {
        let ProcessRef { host, pid, .. } = &process.process_ref;
        let title = format!("{} ({pid}) on {host}", process.process_ref.process);
        let whole = self.trace.span;
        let devices = process.devices.iter().map(|it| self.device(Some(it)));
        let devices = devices.filter(|device| *device != NONE).collect();
        let phases = process.phases.iter();
        let phases = phases.map(|(span, phase)| (*span, [self.text(phase_name(*phase).into())]));
        Process {
            process_ref: process.process_ref.clone(),
            title: plain(&title).into(),
            rank: process.rank.as_ref().map(|rank| plain(rank).into()),
            devices,
            phases: columns(whole, ["phase"], phases),
            detailed: columns(whole, [], process.detailed.iter().map(|span| (*span, []))),
        }
    }

    fn steps(&mut self, found: &trace::Loop) -> Loop {
        let whole = self.trace.span;
        let names = [
            "process",
            "number",
            "busy",
            "collective",
            "operations",
            "phase",
        ];
        let rows = found.steps.iter().map(|step| {
            let values = [
                step.process as i64,
                step.number as i64,
                step.busy_ns as i64,
                step.collective_ns as i64,
                step.operations as i64,
                self.text(phase_name(step.phase).into()),
            ];
            (step.span, values)
        });
        Loop {
            kind: found.kind,
            noun: found.kind.noun(),
            stride: found.stride,
            typical: found.typical,
            slowest: found.slowest.clone(),
            steps: columns(whole, names, rows),
        }
    }

    /// `kind` counts as `EVENT_KINDS` in `page/src/timeline/model.ts` does. The `site` of a range is its name.
    fn events(&mut self) -> Columns {
        let trace = self.trace;
        let names = [
            "kind", "process", "tid", "site", "device", "stream", "queued", "size",
        ];
        let rows = trace.events.iter().map(|event| {
            let (mut stream, mut queued, mut size) = (NONE, NONE, NONE);
            let kind = match event.kind {
                EventKind::Work {
                    stream: id,
                    launched,
                    shape,
                    bytes,
                } => {
                    stream = id.into();
                    queued = launched.map_or(NONE, |it| event.span.start.saturating_sub(it).max(0));
                    let text = (shape.map(shape_text)).or(bytes.map(|it| units::bytes(it as f64)));
                    size = text.map_or(NONE, |text| self.text(text));
                    0
                }
                EventKind::Wait => 1,
                EventKind::Call => 2,
                EventKind::Sample => 3,
                EventKind::Range => 4,
            };
            let site = match (event.kind, &trace.sites[event.site].operation) {
                (EventKind::Range, Some(name)) => self.catalog.name(Kind::Range, name, name) as i64,
                _ => self.site(event.site),
            };
            let (process, tid) = (event.process as i64, event.tid.map_or(NONE, i64::from));
            let device = self.device(event.device.as_ref());
            let values = [kind, process, tid, site, device, stream, queued, size];
            (event.span, values)
        });
        columns(trace.span, names, rows)
    }

    /// The gaps, and their causes. The first cause of a gap has the time that its others leave.
    fn gaps(&mut self) -> (Columns, Columns) {
        let trace = self.trace;
        let (mut sites, mut times) = (Vec::new(), Vec::new());
        let rows = trace.gaps.iter().map(|gap| {
            for (at, (site, ns)) in gap.causes.iter().enumerate() {
                sites.push(self.site(*site));
                times.push(if at == 0 { 0 } else { *ns as i64 });
            }
            let device = self.device(gap.device.as_ref());
            (
                gap.span,
                [gap.process as i64, device, gap.causes.len() as i64],
            )
        });
        let gaps = columns(trace.span, ["process", "device", "causes"], rows);
        (gaps, [("site", sites), ("ns", times)].into())
    }
}

fn shape_text(shape: [[u32; 3]; 2]) -> String {
    let [grid, block] = shape.map(|sides| sides.map(|side| side.to_string()).join("×"));
    format!("{grid} blocks of {block} threads")
}
