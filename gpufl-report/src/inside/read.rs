//! Sums the engines' tables.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use foldhash::HashMap;
use gpufl_store::{
    CounterColumns, EngineStateColumns, PcSampleColumns, RANGE_SEPARATOR, RecordBatch,
    SassMetricColumns, Table,
};

use super::{Counters, InsideKernels, Instructions, Reason, Stalls, Trouble, advice};
use crate::Error;
use crate::analysis::total;
use crate::frames::SourceLine;
use crate::math::intervals::Span;
use crate::source::{Memo, Name, Origin, Rows, Source, column};
use crate::words::kernel_name::bare_function;
use crate::words::units::share;

const WARP_SIZE: u64 = 32;
/// Every measured launch has one row of it.
const DURATION_METRIC: &str = "gpu__time_duration.sum";

/// A kernel, and perhaps a function, file and line in it.
type Place = (Name, Option<(Name, Name, u32)>);

pub fn read(source: &Source) -> Result<InsideKernels, Error> {
    let mut inside = InsideKernels {
        troubles: troubles(source)?,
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

/// The selected rows of a batch, in the time that it answers for.
fn selected<'a>(
    source: &'a Source,
    table: Table,
    batch: &'a RecordBatch,
    window: Span,
) -> impl Iterator<Item = (usize, Origin)> + 'a {
    let mut rows = Rows::new(source, table, batch);
    (0..batch.num_rows()).filter_map(move |row| match rows.selects(row, window) {
        true => Some((row, rows.origin(row).0)),
        false => None,
    })
}

/// Each selected row with its kernel, and again with its line if it has one.
fn places<'a>(
    source: &'a Source,
    table: Table,
    batch: &'a RecordBatch,
    window: Span,
) -> impl Iterator<Item = (usize, Place)> + 'a {
    let mut names = ["function", "file"].map(|name| Memo::new(batch, name));
    let lines = column::<Option<u32>>(batch, "line");
    selected(source, table, batch, window).flat_map(move |(row, origin)| {
        let [function, file] = names
            .each_mut()
            .map(|names| names.get(row, |text| text.map(|text| source.names.intern(text))));
        let line = (|| Some((function?, file?, lines?.get(row)?)))();
        let places = [Some(None), line.map(Some)].into_iter().flatten();
        places.filter_map(move |line| Some((row, (origin.operation?, line))))
    })
}

fn describe(source: &Source, (kernel, line): Place) -> (Arc<str>, Option<SourceLine>) {
    let line = line.map(|(function, file, line)| SourceLine {
        function: bare_function(&source.names.text(function)).into(),
        file: Some(source.names.text(file)),
        line: Some(line),
    });
    (source.names.text(kernel), line)
}

fn troubles(source: &Source) -> Result<Vec<Trouble>, Error> {
    let mut all = BTreeSet::<(String, String)>::new();
    source.each_answering_batch(Table::EngineStates, |batch, window| {
        let columns = EngineStateColumns::new(batch);
        let rows = selected(source, Table::EngineStates, batch, window);
        all.extend(rows.filter_map(|(row, _)| {
            Some((
                columns.engine.get(row).into(),
                columns.detail.get(row)?.into(),
            ))
        }));
        Ok(())
    })?;
    Ok(Vec::from_iter(
        all.into_iter()
            .map(|(engine, detail)| Trouble { engine, detail }),
    ))
}

fn stalls(source: &Source) -> Result<Vec<Stalls>, Error> {
    let mut sums = HashMap::<Place, HashMap<Name, u64>>::default();
    source.each_answering_batch(Table::PcSamples, |batch, window| {
        let (columns, mut reasons) = (PcSampleColumns::new(batch), Memo::new(batch, "reason"));
        for (row, place) in places(source, Table::PcSamples, batch, window) {
            let reason = reasons.get(row, |text| source.names.intern(text.unwrap_or_default()));
            let sum = sums.entry(place).or_default().entry(reason).or_default();
            *sum = sum.saturating_add(columns.samples.get(row));
        }
        Ok(())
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
            suggestion: advice::stalls(&reasons[0], samples),
            reasons,
        }
    }));
    rows.sort_by_cached_key(|row| (Reverse(row.samples), row.kernel.clone(), row.source.clone()));
    Ok(rows)
}

fn instructions(source: &Source) -> Result<Vec<Instructions>, Error> {
    let mut sums = HashMap::<Place, [u64; 5]>::default();
    source.each_answering_batch(Table::SassMetrics, |batch, window| {
        let columns = SassMetricColumns::new(batch);
        for (row, place) in places(source, Table::SassMetrics, batch, window) {
            let (sectors, ideal) = (columns.sectors.get(row), columns.ideal_sectors.get(row));
            // A broadcast needs fewer sectors than its ideal, which must not hide another's excess.
            let counts = [
                columns.instructions.get(row),
                columns.thread_instructions.get(row),
                sectors,
                ideal,
                sectors.saturating_sub(ideal),
            ];
            for (sum, count) in sums.entry(place).or_default().iter_mut().zip(counts) {
                *sum = sum.saturating_add(count);
            }
        }
        Ok(())
    })?;
    let mut rows = Vec::from_iter(sums.into_iter().map(
        |(
            place,
            [
                instructions,
                thread_instructions,
                sectors,
                ideal_sectors,
                excess_sectors,
            ],
        )| {
            let (kernel, source) = describe(source, place);
            let active_share = share(thread_instructions, instructions.saturating_mul(WARP_SIZE));
            Instructions {
                kernel,
                source,
                instructions,
                thread_instructions,
                active_share,
                sectors,
                ideal_sectors,
                excess_sectors,
                divergence_suggestion: advice::divergence(active_share),
                coalescing_suggestion: advice::coalescing(excess_sectors, sectors),
            }
        },
    ));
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
    source.each_answering_batch(Table::Counters, |batch, window| {
        let columns = CounterColumns::new(batch);
        for (row, _) in selected(source, Table::Counters, batch, window) {
            let outer = |path: &'_ str| {
                Vec::from_iter(
                    path.match_indices(RANGE_SEPARATOR)
                        .map(|(end, _)| end)
                        .chain([path.len()])
                        .map(|end| Arc::from(&path[..end])),
                )
            };
            let names = [
                vec![columns.kernel.get(row).into()],
                columns.range_path.get(row).map(outer).unwrap_or_default(),
            ];
            for (sums, names) in sums.iter_mut().zip(names) {
                for name in names {
                    sums.entry(name).or_default().add(
                        columns.metric.get(row),
                        columns.value.get(row),
                        columns.duration_ns.get(row).unwrap_or(0),
                    );
                }
            }
        }
        Ok(())
    })?;
    Ok(sums.map(|sums| {
        let mut rows = Vec::from_iter(
            sums.into_iter()
                .map(|(name, measured)| measured.finish(name)),
        );
        rows.sort_by_key(|row| Reverse(row.total_ns));
        rows
    }))
}
