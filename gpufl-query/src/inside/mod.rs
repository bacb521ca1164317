//! What happened inside kernels: stalls, divergence, coalescing and counters.

mod advice;
mod model;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use foldhash::HashMap;
use gpufl_store::{
    CounterColumns, EngineStateColumns, PcSampleColumns, RANGE_SEPARATOR, RecordBatch,
    SassMetricColumns, Table,
};

pub use self::model::{Counters, EngineFailure, InsideKernels, Instructions, Reason, Stalls};
use crate::Error;
use crate::frames::SourceLine;
use crate::kernel_name::bare_function;
use crate::math::sums::{ranked, total};
use crate::source::columns::{CachedColumn, column};
use crate::source::rows::Row;
use crate::source::{Name, Source};
use crate::units::share;

const WARP_SIZE: u64 = 32;
/// Every measured launch has one row of it.
const DURATION_METRIC: &str = "gpu__time_duration.sum";

/// A kernel, and perhaps a function, file and line in it.
type Place = (Name, Option<(Name, Name, u32)>);

pub fn read(source: &Source) -> Result<InsideKernels, Error> {
    let mut inside = InsideKernels {
        troubles: failures(source)?,
        ..InsideKernels::default()
    };
    (inside.stalls, inside.hot_lines) = stalls(source)?
        .into_iter()
        .partition(|row| row.source.is_none());
    (inside.instructions, inside.instruction_lines) = instructions(source)?
        .into_iter()
        .partition(|row| row.source.is_none());
    [inside.counters, inside.range_counters] = counters(source)?;
    Ok(inside)
}

/// Each selected row with its kernel, and again with its line if it has one.
fn places<'a>(
    source: &'a Source,
    batch: &'a RecordBatch,
    rows: Vec<Row>,
) -> impl Iterator<Item = (usize, Place)> + 'a {
    let mut names = ["function", "file"].map(|name| CachedColumn::new(batch, name));
    let lines = column::<Option<u32>>(batch, "line");
    rows.into_iter().flat_map(
        move |Row {
                  index: row, origin, ..
              }| {
            let [function, file] = names
                .each_mut()
                .map(|names| names.get(row, |text| text.map(|text| source.names.intern(text))));
            let line = (|| Some((function?, file?, lines?.get(row)?)))();
            let places = [Some(None), line.map(Some)].into_iter().flatten();
            places.filter_map(move |line| Some((row, (origin.operation?, line))))
        },
    )
}

fn describe(source: &Source, (kernel, line): Place) -> (Arc<str>, Option<SourceLine>) {
    let line = line.map(|(function, file, line)| SourceLine {
        function: bare_function(&source.names.text(function)).into(),
        file: Some(source.names.text(file)),
        line: Some(line),
    });
    (source.names.text(kernel), line)
}

fn failures(source: &Source) -> Result<Vec<EngineFailure>, Error> {
    let mut all = BTreeSet::<(String, String)>::new();
    source.effective_rows(Table::EngineStates, |batch, rows| {
        let columns = EngineStateColumns::new(batch);

        all.extend(rows.into_iter().filter_map(|Row { index: row, .. }| {
            Some((
                columns.engine.get(row).into(),
                columns.detail.get(row)?.into(),
            ))
        }));
        Ok::<_, Error>(())
    })?;
    Ok(Vec::from_iter(
        all.into_iter()
            .map(|(engine, detail)| EngineFailure { engine, detail }),
    ))
}

fn stalls(source: &Source) -> Result<Vec<Stalls>, Error> {
    let mut sums = HashMap::<Place, HashMap<Name, u64>>::default();
    source.effective_rows(Table::PcSamples, |batch, rows| {
        let (columns, mut reasons) = (
            PcSampleColumns::new(batch),
            CachedColumn::new(batch, "reason"),
        );
        for (row, place) in places(source, batch, rows) {
            let reason = reasons.get(row, |text| source.names.intern(text.unwrap_or_default()));
            let sum = sums.entry(place).or_default().entry(reason).or_default();
            *sum = sum.saturating_add(columns.samples.get(row));
        }
        Ok::<_, Error>(())
    })?;
    let mut rows = Vec::from_iter(sums.into_iter().map(|(place, reasons)| {
        let mut reasons = Vec::from_iter(reasons.into_iter().map(|(reason, samples)| Reason {
            reason: source.names.text(reason),
            samples,
        }));
        reasons.sort_by_key(|reason| (Reverse(reason.samples), reason.reason.clone()));
        let ((kernel, source), samples) = (
            describe(source, place),
            total(reasons.iter().map(|reason| reason.samples)),
        );
        Stalls {
            kernel,
            source,
            samples,
            suggestion: advice::stalls(&reasons[0].reason, share(reasons[0].samples, samples)),
            reasons,
        }
    }));
    rows.sort_by_cached_key(|row| (Reverse(row.samples), row.kernel.clone(), row.source.clone()));
    Ok(rows)
}

fn instructions(source: &Source) -> Result<Vec<Instructions>, Error> {
    let mut sums = HashMap::<Place, Instructions>::default();
    source.effective_rows(Table::SassMetrics, |batch, rows| {
        let columns = SassMetricColumns::new(batch);
        for (row, place) in places(source, batch, rows) {
            let sum = sums.entry(place).or_default();
            let (sectors, ideal) = (columns.sectors.get(row), columns.ideal_sectors.get(row));
            let by_threads = columns.thread_instructions.get(row);
            for (sum, count) in [
                (&mut sum.instructions, columns.instructions.get(row)),
                (&mut sum.thread_instructions, by_threads),
                (&mut sum.sectors, sectors),
                (&mut sum.ideal_sectors, ideal),
                // A broadcast needs fewer sectors than its ideal, which must not offset other rows.
                (&mut sum.excess_sectors, sectors.saturating_sub(ideal)),
            ] {
                *sum = sum.saturating_add(count);
            }
        }
        Ok::<_, Error>(())
    })?;
    let mut rows = Vec::from_iter(sums.into_iter().map(|(place, mut row)| {
        (row.kernel, row.source) = describe(source, place);
        let lanes = row.instructions.saturating_mul(WARP_SIZE);
        row.active_share = share(row.thread_instructions, lanes);
        row.divergence_suggestion = advice::divergence(row.active_share);
        row.coalescing_suggestion = advice::coalescing(row.excess_sectors, row.sectors);
        row
    }));
    rows.sort_by_cached_key(|row| {
        (
            Reverse(row.instructions),
            row.kernel.clone(),
            row.source.clone(),
        )
    });
    Ok(rows)
}

#[derive(Default)]
struct Measured {
    launches: u64,
    total_ns: u64,
    /// The sum and, for a mean, its weight.
    metrics: BTreeMap<Arc<str>, (f64, Option<f64>)>,
}

impl Measured {
    fn add(&mut self, metric: &str, value: Option<f64>, ns: u64) {
        if metric == DURATION_METRIC {
            (self.launches, self.total_ns) = (self.launches + 1, self.total_ns.saturating_add(ns));
        } else if let Some(value) = value {
            let weight = (!metric.ends_with(".sum")).then_some(ns.max(1) as f64);
            let (sum, weights) = self.metrics.entry(metric.into()).or_default();
            *sum += value * weight.unwrap_or(1.0);
            *weights = weight.map(|weight| weight + weights.unwrap_or(0.0));
        }
    }

    fn finish(self, name: Arc<str>) -> Counters {
        let metrics = BTreeMap::from_iter(
            self.metrics
                .into_iter()
                .map(|(metric, (sum, weight))| (metric, sum / weight.unwrap_or(1.0))),
        );
        Counters {
            name,
            launches: self.launches,
            total_ns: self.total_ns,
            suggestion: advice::counters(&metrics),
            metrics,
        }
    }
}

/// By kernel, and by range.
fn counters(source: &Source) -> Result<[Vec<Counters>; 2], Error> {
    let mut sums: [BTreeMap<Arc<str>, Measured>; 2] = Default::default();
    source.effective_rows(Table::Counters, |batch, rows| {
        let columns = CounterColumns::new(batch);
        for Row { index: row, .. } in rows {
            let ns = columns.duration_ns.get(row).unwrap_or(0);
            let add = |sums: &mut BTreeMap<Arc<str>, Measured>, name: &str| {
                let measured = sums.entry(name.into()).or_default();
                measured.add(columns.metric.get(row), columns.value.get(row), ns);
            };
            add(&mut sums[0], columns.kernel.get(row));
            // A launch counts in its own range, and in each range around that.
            if let Some(path) = columns.range_path.get(row) {
                let ends = path.match_indices(RANGE_SEPARATOR).map(|(end, _)| end);
                ends.chain([path.len()])
                    .for_each(|end| add(&mut sums[1], &path[..end]));
            }
        }
        Ok::<_, Error>(())
    })?;
    Ok(sums.map(|sums| {
        let rows = sums.into_iter().map(|(name, sum)| sum.finish(name));
        ranked(rows, |row| row.total_ns)
    }))
}
