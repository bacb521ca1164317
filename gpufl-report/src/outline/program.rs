//! The tables about the program: its lines, ranges, stacks and calls.

use super::{line_cell, operation_cell};
use crate::analysis::model::{Line, Report};
use crate::analysis::total;
use crate::render::document::{Block, Cell, Column, Table};
use crate::words::kernel_name::shorten;
use crate::words::units::{self, counted, duration, percent, share};

/// A stack takes many lines, so there are fewer of them than rows.
const ROWS_PER_STACK: usize = 3;
const FRAMES_WITHOUT_LANDMARKS: usize = 12;

fn by_line(
    lines: &[Line],
    [time, count, what]: [&'static str; 3],
    rows: usize,
    what_cell: fn(&str) -> Cell,
) -> Table {
    let whole = total(lines.iter().map(|line| line.total_ns));
    let columns = [
        Column::name("Line"),
        Column::number("Share"),
        Column::number(time),
        Column::number(count).optional(),
        Column::name(what),
    ];
    Table::of(columns, lines, rows, |line| {
        [
            line_cell(&line.source),
            Cell::share(share(line.total_ns, whole)).estimated(line.estimated),
            Cell::duration(line.total_ns).estimated(line.estimated),
            Cell::count(line.count).estimated(line.estimated),
            what_cell(&line.operation),
        ]
    })
}

pub fn lines(report: &Report, rows: usize) -> Table {
    by_line(
        &report.lines,
        ["GPU time", "Count", "Mostly"],
        rows,
        operation_cell,
    )
}

pub fn idle(report: &Report, rows: usize) -> Table {
    let cause = |what: &str| Cell::text(what.trim_start_matches("[idle: ").trim_end_matches(']'));
    by_line(&report.idle, ["Idle", "Gaps", "Cause"], rows, cause)
}

pub fn waits(report: &Report, rows: usize) -> Table {
    by_line(&report.waits, ["Blocked", "Calls", "In"], rows, |api| {
        Cell::text(api)
    })
}

pub fn launches(report: &Report, rows: usize) -> Table {
    Table::of(
        [Column::name("Line"), Column::number("Launches")],
        &report.untimed_launches,
        rows,
        |row| {
            [
                line_cell(&row.source),
                Cell::count(row.count).estimated(row.estimated),
            ]
        },
    )
}

pub fn ranges(report: &Report, rows: usize) -> Table {
    let columns = [
        Column::name("Range"),
        Column::number("Share"),
        Column::number("GPU time"),
        Column::number("Own"),
        Column::number("Idle"),
        Column::number("Calls"),
        Column::number("Wall time").optional(),
        Column::number("Operations").optional(),
    ];
    Table::of(columns, &report.ranges, rows, |range| {
        [
            Cell::text(&range.name),
            Cell::share(share(range.total_ns, report.totals.gpu_time_ns))
                .estimated(range.estimated),
            Cell::duration(range.total_ns).estimated(range.estimated),
            Cell::duration(range.self_ns).estimated(range.estimated),
            Cell::duration(range.idle_ns).estimated(range.estimated),
            Cell::count(range.count),
            Cell::duration(range.wall_ns),
            Cell::count(range.operations).estimated(range.estimated),
        ]
    })
}

pub fn stacks(report: &Report, rows: usize) -> Vec<Block> {
    let shown = report.stacks.iter().take(rows.div_ceil(ROWS_PER_STACK));
    Vec::from_iter(shown.map(|stack| {
        let heading = format!(
            "{}{} ({}), {}: {}",
            if stack.estimated { "~" } else { "" },
            duration(stack.total_ns as f64),
            percent(share(stack.total_ns, report.totals.gpu_time_ns)),
            counted(stack.count, "call"),
            shorten(stack.operation.as_deref().unwrap_or_default()),
        );
        // The user's own frames say most, and the rest would fill the screen.
        let has_landmarks = stack
            .short_frames
            .iter()
            .any(|(_, is_landmark)| *is_landmark);
        let at_leaf = if has_landmarks {
            1
        } else {
            FRAMES_WITHOUT_LANDMARKS
        };
        let from_leaf = stack.short_frames.iter().rev().enumerate();
        let shown = Vec::from_iter(
            from_leaf.map(|(at, (name, is_landmark))| (name, *is_landmark || at < at_leaf)),
        );
        let mut frames = Vec::new();
        for run in shown.chunk_by(|a, b| !a.1 && !b.1) {
            frames.push(match run {
                [(name, _)] => name.to_string(),
                hidden => format!("… {} frames", hidden.len()),
            });
        }
        frames.push(stack.process.to_string());
        Block::Stack { heading, frames }
    }))
}

pub fn transfers(report: &Report, rows: usize) -> Table {
    let columns = [
        Column::word("Direction"),
        Column::word("Memory"),
        Column::number("Bytes"),
        Column::number("GPU time"),
        Column::number("Bandwidth"),
        Column::number("Count"),
        Column::name("Mostly from").optional(),
    ];
    Table::of(columns, &report.transfers, rows, |copy| {
        let ends = [&copy.source_memory, &copy.destination_memory]
            .map(|end| end.as_deref().filter(|end| *end != "unknown"));
        let memory = ends
            .into_iter()
            .flatten()
            .min_by_key(|end| *end == "device");
        [
            Cell::text(
                copy.operation
                    .trim_start_matches("[copy ")
                    .trim_matches(['[', ']'])
                    .replace('_', " "),
            ),
            Cell::maybe(memory, Cell::text),
            Cell::bytes(copy.bytes).estimated(copy.estimated),
            Cell::duration(copy.total_ns).estimated(copy.estimated),
            Cell::maybe(copy.bytes_per_second, |rate| {
                Cell::number(rate, units::bandwidth)
            }),
            Cell::count(copy.count).estimated(copy.estimated),
            line_cell(&copy.source),
        ]
    })
}

pub fn allocations(report: &Report, rows: usize) -> Table {
    let columns = [
        Column::name("Line"),
        Column::word("Call"),
        Column::word("Memory"),
        Column::number("Bytes"),
        Column::number("Count"),
        Column::number("CPU time"),
    ];
    Table::of(columns, &report.allocations, rows, |row| {
        [
            line_cell(&row.source),
            Cell::text(if row.freed { "free" } else { "allocate" }),
            Cell::maybe(row.memory.as_deref(), Cell::text),
            Cell::bytes(row.bytes).estimated(row.estimated),
            Cell::count(row.count).estimated(row.estimated),
            Cell::duration(row.total_ns).estimated(row.estimated),
        ]
    })
}
