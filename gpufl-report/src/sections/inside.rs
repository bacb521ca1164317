//! The report's sections on what happened inside kernels.

use std::cmp::Reverse;

use gpufl_query::frames::SourceLine;
use gpufl_query::report::{Counters, InsideKernels, Instructions, Report, Stalls};
use gpufl_query::units::{self, percent, share};
use gpufl_query::{ShortNames, total};

use crate::document::{Block, Cell, Column, Document, Table};

/// The most sentences under a table.
const MAX_SENTENCES: usize = 5;

pub fn sections(document: &mut Document, report: &Report, rows: usize) {
    let (inside, names) = (&report.inside_kernels, &*report.short_names);
    let all = total(inside.stalls.iter().map(|row| row.samples));
    document.section("Stalls", stalls(names, &inside.stalls, all, rows));
    let no_lines = (all > 0 && inside.hot_lines.is_empty()).then(|| {
        Block::Paragraph("No sampled kernel has a line table. Compile with -lineinfo.".into())
    });
    document.section(
        "Hot GPU lines",
        stalls(names, &inside.hot_lines, all, rows)
            .into_iter()
            .chain(no_lines),
    );
    document.section("Divergence", divergence(names, inside, rows));
    document.section("Coalescing", coalescing(names, inside, rows));
    document.section(
        "Counters",
        counters("Kernel", &inside.counters, |name| names.get(name), rows),
    );
    document.section(
        "Counters by range",
        counters("Range", &inside.range_counters, str::to_owned, rows),
    );
}

fn sentence(names: &ShortNames, kernel: &str, source: &Option<SourceLine>, text: &str) -> Block {
    let subject = source
        .as_ref()
        .map_or_else(|| names.get(kernel), SourceLine::to_string);
    Block::Paragraph(format!("{subject}: {text}"))
}

fn stalls(names: &ShortNames, items: &[Stalls], all: u64, rows: usize) -> Vec<Block> {
    let columns = [
        Column::name("Kernel"),
        Column::name("Line"),
        Column::number("Share"),
        Column::number("Samples"),
        Column::word("Main reason"),
        Column::word("Next").optional(),
    ];
    let table = Table::of(columns, items, rows, |row| {
        let reason = |rank: usize| {
            Cell::maybe(row.reasons.get(rank), |reason| {
                Cell::text(format!(
                    "{} {}",
                    reason.reason,
                    percent(share(reason.samples, row.samples))
                ))
            })
        };
        [
            Cell::operation(names, &row.kernel),
            Cell::maybe(row.source.as_ref(), Cell::line),
            Cell::share(share(row.samples, all)),
            Cell::count(row.samples),
            reason(0),
            reason(1),
        ]
    });
    let sentences = items
        .iter()
        .take(rows.min(MAX_SENTENCES))
        .map(|row| sentence(names, &row.kernel, &row.source, &row.suggestion));
    [Block::Table(table)].into_iter().chain(sentences).collect()
}

/// A table of kernels and one of the lines that waste anything, each with the most waste first, and
/// sentences on the kernels.
fn waste(
    names: &ShortNames,
    inside: &InsideKernels,
    wasted: impl Fn(&Instructions) -> u64,
    table: impl Fn(Vec<&Instructions>) -> Table,
    suggestion: impl Fn(&Instructions) -> Option<&str>,
    otherwise: &str,
) -> Vec<Block> {
    let [mut kernels, mut lines] =
        [&inside.instructions, &inside.instruction_lines].map(Vec::from_iter);
    lines.retain(|row| wasted(row) > 0);
    kernels.sort_by_key(|row| Reverse(wasted(row)));
    lines.sort_by_key(|row| Reverse(wasted(row)));
    let mut sentences = Vec::from_iter(
        kernels
            .iter()
            .filter_map(|row| Some(sentence(names, &row.kernel, &None, suggestion(row)?)))
            .take(MAX_SENTENCES),
    );
    if sentences.is_empty() && !kernels.is_empty() {
        sentences.push(Block::Paragraph(otherwise.into()));
    }
    let tables = [kernels, lines].map(|all| Block::Table(table(all)));
    tables.into_iter().chain(sentences).collect()
}

fn divergence(names: &ShortNames, inside: &InsideKernels, rows: usize) -> Vec<Block> {
    let columns = [
        Column::name("Kernel"),
        Column::name("Line"),
        Column::number("Active lanes"),
        Column::number("Instructions"),
        Column::number("By threads").optional(),
    ];
    let cells = |row: &Instructions| {
        [
            Cell::operation(names, &row.kernel),
            Cell::maybe(row.source.as_ref(), Cell::line),
            Cell::share(row.active_share),
            Cell::count(row.instructions),
            Cell::count(row.thread_instructions),
        ]
    };
    waste(
        names,
        inside,
        |row| (row.instructions as f64 * (1.0 - row.active_share)).ceil() as u64,
        |items| Table::of(columns, items, rows, cells),
        |row| row.divergence_suggestion.as_deref(),
        "The threads of each warp stay together.",
    )
}

fn coalescing(names: &ShortNames, inside: &InsideKernels, rows: usize) -> Vec<Block> {
    let columns = [
        Column::name("Kernel"),
        Column::name("Line"),
        Column::number("Excess share"),
        Column::number("Sectors"),
        Column::number("Ideal"),
    ];
    let cells = |row: &Instructions| {
        [
            Cell::operation(names, &row.kernel),
            Cell::maybe(row.source.as_ref(), Cell::line),
            Cell::share(share(row.excess_sectors, row.sectors)),
            Cell::count(row.sectors),
            Cell::count(row.ideal_sectors),
        ]
    };
    waste(
        names,
        inside,
        |row| row.excess_sectors,
        |items| Table::of(columns, items, rows, cells),
        |row| row.coalescing_suggestion.as_deref(),
        "Accesses to global memory are coalesced.",
    )
}

fn counters(
    subject: &'static str,
    items: &[Counters],
    short: impl Fn(&str) -> String,
    rows: usize,
) -> Vec<Block> {
    let name = |row: &Counters| Cell::shortened(&short(&row.name), &row.name);
    let columns = [
        Column::name(subject),
        Column::number("Launches"),
        Column::number("SM"),
        Column::number("DRAM"),
        Column::number("Occupancy"),
        Column::number("L1 hits"),
        Column::number("L2 hits"),
        Column::number("Tensor"),
        Column::number("Read").optional(),
        Column::number("Written").optional(),
    ];
    let table = Table::of(columns, items, rows, |row| {
        let [sm, dram, occupancy, l1, l2, tensor, read, written] =
            Counters::STANDARD.map(|metric| {
                let cell = |value: &f64| {
                    if metric.ends_with(".sum") {
                        Cell::bytes(*value as u64)
                    } else {
                        Cell::number(value / 100.0, percent)
                    }
                };
                Cell::maybe(row.metrics.get(metric), cell)
            });
        [
            name(row),
            Cell::count(row.launches),
            sm,
            dram,
            occupancy,
            l1,
            l2,
            tensor,
            read,
            written,
        ]
    });
    let shown = || items.iter().take(rows);
    let others = shown().flat_map(|row| row.metrics.iter().map(move |metric| (row, metric)));
    let others = others.filter(|(_, (metric, _))| !Counters::STANDARD.contains(&&***metric));
    let [subject, metric] = [subject, "Metric"].map(Column::name);
    let columns = [subject, metric, Column::number("Value")];
    let others = Table::of(columns, others, usize::MAX, |(row, (metric, &value))| {
        let value = match value.abs() < 1000.0 {
            true => Cell::number(value, units::decimal),
            false => Cell::number(value, units::count),
        };
        [name(row), Cell::text(&**metric), value]
    });
    let sentences = shown().filter_map(|row| {
        Some(Block::Paragraph(format!(
            "{}: {}",
            short(&row.name),
            row.suggestion.as_ref()?
        )))
    });
    [Block::Table(table), Block::Table(others)]
        .into_iter()
        .chain(sentences.take(MAX_SENTENCES))
        .collect()
}
