//! Ranks the jobs and source lines of many hosts by the GPU time that they used and wasted.
//!
//! `sums` reduces the aggregates to rows by five minutes and line, which `rollups` keeps. DuckDB balances those
//! in `usage.sql`. What needs labels or frames is done here, as a report does it.

mod duckdb;
mod rollups;
mod sums;
mod usage;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use foldhash::{HashMap, HashSet};
use gpufl_store::{Frame, FrameKind, Labels, ProcessId, StackId, Store};
use serde::Serialize;

pub use self::rollups::{next_roll_up, roll_up};
use self::usage::{Row, Usage};
use crate::frames::{SourceLine, not_stored};
use crate::source::{Origin, RANGE_KEY};
use crate::{Error, Selection, Source};

const FORMAT_VERSION: u32 = 1;
/// The line for idle time in which the program was blocked, or its CPU was not sampled.
const OFF_CPU: &str = "[not on a CPU]";

/// What to rank by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// The time in which the GPU was busy.
    Used,
    /// The time in which it was seen to be idle.
    Wasted,
}

/// The ranking. Times are summed over GPUs.
#[derive(Debug, Serialize)]
pub struct Fleet {
    /// It changes only when a field is removed or changes its meaning.
    pub format_version: u32,
    /// The filters in force, as options.
    pub filters: Vec<String>,
    /// What was damaged.
    pub notes: Vec<String>,
    /// Of all jobs.
    pub totals: GpuTime,
    /// The highest first.
    pub jobs: Vec<Job>,
    /// The highest first.
    pub lines: Vec<Line>,
}

/// What became of the time for which processes had GPUs.
#[derive(Debug, Serialize)]
pub struct GpuTime {
    /// How many hosts they ran on.
    pub hosts: usize,
    /// How many GPUs they had.
    pub gpus: usize,
    /// The GPU was busy.
    pub used_ns: u64,
    /// It was seen to be idle.
    pub wasted_ns: u64,
    /// Neither is known.
    pub unobserved_ns: u64,
    /// Whether some of the work was scaled up from windows.
    pub estimated: bool,
}

/// The processes that share a job, or the values of the labels that were asked for.
#[derive(Debug, Serialize)]
pub struct Job {
    /// The labels that they share.
    pub labels: Labels,
    /// Their time.
    #[serde(flatten)]
    pub time: GpuTime,
}

/// A source line, in all jobs.
#[derive(Debug, Serialize)]
pub struct Line {
    /// Where it is.
    #[serde(flatten)]
    pub line: SourceLine,
    /// The GPU time of what it launched.
    pub used_ns: u64,
    /// Its share of its jobs' idle time, which is always an estimate.
    pub wasted_ns: u64,
    /// Whether some of `used_ns` was scaled up from windows.
    pub estimated: bool,
    /// How many jobs ran it.
    pub jobs: usize,
    /// The labels of the one that adds most to its rank.
    pub top_job: Labels,
}

#[derive(Clone, Copy, Default)]
struct Sums {
    used: f64,
    wasted: f64,
    estimated: bool,
}

impl Sums {
    fn add(&mut self, row: &Row) {
        self.used += row.used;
        self.wasted += row.wasted;
        self.estimated |= row.estimated;
    }
}

impl Order {
    fn key(self, used: u64, wasted: u64) -> (u64, u64) {
        match self {
            Self::Used => (used, wasted),
            Self::Wasted => (wasted, used),
        }
    }
}

impl Fleet {
    /// Reads `store`, with DuckDB's command or the Python at `duckdb`, or else one that it finds. It works in `scratch`.
    /// With no `group_by`, a job is a `job_id`, or else a `service_name` in a `namespace`.
    pub fn read(
        store: &Store,
        selection: &Selection,
        group_by: &[String],
        order: Order,
        duckdb: Option<&Path>,
        scratch: &Path,
    ) -> Result<Self, Error> {
        let by_range = group_by.iter().any(|key| key == RANGE_KEY);
        if by_range || selection.range.is_some() || selection.kernel.is_some() {
            return Err(Error::Usage(
                "idle time has no kernel or range: select and group by labels here, or use `gpufl report`".into(),
            ));
        }
        let mut source = Source::open_narrowed(store, selection, |time_range| time_range)?;
        source.check_labels(group_by)?;
        let Usage { processes, places } = Usage::read(&source, duckdb, scratch)?;
        // Stacks are large, so only the hosts whose aggregates lack a line have theirs read.
        let unnamed = places.iter().filter(|row| row.stack.is_some());
        let unnamed = HashSet::from_iter(unnamed.map(|row| ProcessId(row.process)));
        source.store = source.store.narrow_to_hosts(|it| unnamed.contains(&it))?;
        let source = &source;
        let mut jobs = BTreeMap::<_, Vec<_>>::new();
        for row in &processes {
            if source.selects_process(ProcessId(row.process)) && source.selects_device(&row.gpu) {
                jobs.entry(labels(source, row, group_by))
                    .or_default()
                    .push(row);
            }
        }
        if jobs.is_empty() {
            return Err(source.nothing_selected("GPU time"));
        }
        let totals = gpu_time(source, &Vec::from_iter(jobs.values().flatten().copied()));
        let mut lines = lines(source, &jobs, &places, order)?;
        let mut jobs = Vec::from_iter(jobs.into_iter().map(|(labels, rows)| Job {
            labels,
            time: gpu_time(source, &rows),
        }));
        jobs.sort_by_key(|it| std::cmp::Reverse(order.key(it.time.used_ns, it.time.wasted_ns)));
        lines.sort_by_key(|it| std::cmp::Reverse(order.key(it.used_ns, it.wasted_ns)));
        Ok(Self {
            format_version: FORMAT_VERSION,
            filters: source.filters(),
            notes: source.damage_notes(),
            totals,
            jobs,
            lines,
        })
    }
}

/// For [`gpufl_store::WriterOptions::line_of`].
pub fn line_of(frames: &[Frame]) -> gpufl_store::Line {
    let place = SourceLine::of(frames);
    (place.function, place.file, place.line)
}

fn labels(source: &Source, row: &Row, group_by: &[String]) -> Labels {
    let origin = Origin {
        process: ProcessId(row.process),
        device: Some(source.names.intern(&row.gpu)),
        stack: None,
        operation: None,
        range: None,
    };
    match group_by {
        [] => source.catalog.job(origin.process),
        _ => source.labels(&origin, group_by),
    }
}

fn gpu_time(source: &Source, rows: &[&Row]) -> GpuTime {
    let sum =
        |value: fn(&Row) -> f64| rows.iter().map(|row| value(row)).sum::<f64>().round() as u64;
    let hosts = rows
        .iter()
        .map(|row| source.process_ref(ProcessId(row.process)).host);
    GpuTime {
        hosts: BTreeSet::from_iter(hosts).len(),
        gpus: BTreeSet::from_iter(rows.iter().map(|row| &row.gpu)).len(),
        used_ns: sum(|row| row.used),
        wasted_ns: sum(|row| row.wasted),
        unobserved_ns: sum(|row| row.unobserved),
        estimated: rows.iter().any(|row| row.estimated),
    }
}

fn lines(
    source: &Source,
    jobs: &BTreeMap<Labels, Vec<&Row>>,
    rows: &[Row],
    order: Order,
) -> Result<Vec<Line>, Error> {
    let mut job_of = HashMap::default();
    for (job, rows) in jobs.values().enumerate() {
        job_of.extend(rows.iter().map(|row| ((row.process, &*row.gpu), job)));
    }
    let selected =
        || (rows.iter()).filter_map(|row| Some((*job_of.get(&(row.process, &*row.gpu))?, row)));
    let ids = HashSet::from_iter(selected().filter_map(|(_, row)| row.stack.map(StackId)));
    let stacks = source.stacks(Some(&ids))?.into_iter();
    let by_stack = HashMap::from_iter(stacks.map(|(id, it)| (id.0, SourceLine::of(it.frames()))));
    let unknown = SourceLine::of(not_stored().frames());
    let off_cpu = SourceLine::at(&Frame::new(FrameKind::Marker, OFF_CPU));

    let mut by_job = vec![HashMap::<SourceLine, Sums>::default(); jobs.len()];
    for (job, row) in selected() {
        let line = match row.function.clone() {
            Some(function) => SourceLine {
                function,
                file: row.file.clone(),
                line: row.line,
            },
            None => (row.stack.and_then(|id| by_stack.get(&id)))
                .unwrap_or(&unknown)
                .clone(),
        };
        by_job[job].entry(line).or_default().add(row);
    }
    let mut by_line = BTreeMap::<_, Vec<_>>::new();
    for ((labels, rows), mut lines) in jobs.iter().zip(by_job) {
        // A job's lines share exactly its idle time. What its CPU time does not explain is apart.
        let idle: f64 = rows.iter().map(|row| row.wasted).sum();
        let blamed: f64 = lines.values().map(|sums| sums.wasted.max(0.0)).sum();
        let scale = if blamed > idle { idle / blamed } else { 1.0 };
        lines.entry(off_cpu.clone()).or_default().wasted = idle - blamed;
        for (line, sums) in lines {
            let [used, wasted] = [sums.used, sums.wasted * scale].map(|ns| ns.round() as u64);
            if used > 0 || wasted > 0 {
                (by_line.entry(line).or_default()).push((labels, used, wasted, sums.estimated));
            }
        }
    }
    Ok(Vec::from_iter(by_line.into_iter().map(|(line, jobs)| {
        let top = jobs.iter().max_by_key(|job| order.key(job.1, job.2));
        Line {
            line,
            used_ns: crate::total(jobs.iter().map(|job| job.1)),
            wasted_ns: crate::total(jobs.iter().map(|job| job.2)),
            estimated: jobs.iter().any(|job| job.3),
            jobs: jobs.len(),
            top_job: top.map(|job| job.0.clone()).unwrap_or_default(),
        }
    })))
}
