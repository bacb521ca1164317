//! The tables about the program: its lines, ranges, stacks and calls.

use gpufl_query::frames::{innermost_module, is_user_code, short_label};
use gpufl_query::report::{Line, Report};
use gpufl_query::units::{self, counted, duration, percent, share};
use gpufl_query::{IDLE_CAUSES, total};
use gpufl_store::{Frame, FrameKind};

use crate::document::{Block, Cell, Column, Subject, Table};

/// A stack takes many lines, so there are fewer of them than rows.
const ROWS_PER_STACK: usize = 3;
const LEAF_FRAMES_WITHOUT_USER_CODE: usize = 12;

fn by_line(
    lines: &[Line],
    [time, count, what]: [&'static str; 3],
    rows: usize,
    what_cell: impl Fn(&str) -> Cell,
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
            Cell::line(&line.source),
            Cell::share(share(line.total_ns, whole)).estimated(line.estimated),
            Cell::duration(line.total_ns).estimated(line.estimated),
            Cell::count(line.count).estimated(line.estimated),
            what_cell(&line.operation),
        ]
    })
}

pub fn lines(report: &Report, rows: usize) -> Table {
    let titles = ["GPU time", "Count", "Mostly"];
    by_line(&report.lines, titles, rows, |name| {
        Cell::operation(&report.short_names, name)
    })
}

fn cause_name(label: &str) -> &str {
    label.trim_start_matches("[idle: ").trim_end_matches(']')
}

pub fn idle(report: &Report, rows: usize) -> Table {
    let cause = |label: &str| Cell::text(cause_name(label)).about(Subject::Operation(label.into()));
    by_line(&report.idle, ["Idle", "Gaps", "Cause"], rows, cause)
}

/// What each cause in the table of idle time means.
pub fn idle_causes(report: &Report) -> Block {
    let is_seen = |label: &str| report.idle.iter().any(|line| *line.operation == *label);
    let seen = IDLE_CAUSES.into_iter().filter(|(label, _)| is_seen(label));
    Block::Facts(Vec::from_iter(
        seen.map(|(label, about)| (cause_name(label), about.into())),
    ))
}

pub fn waits(report: &Report, rows: usize) -> Table {
    by_line(&report.waits, ["Blocked", "Calls", "In"], rows, |api| {
        Cell::text(api)
    })
}

pub fn launches(report: &Report, rows: usize) -> Table {
    let columns = [Column::name("Line"), Column::number("Launches")];
    Table::of(columns, &report.untimed_launches, rows, |row| {
        let count = Cell::count(row.count).estimated(row.estimated);
        [Cell::line(&row.source), count]
    })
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
            Cell::text(&range.name).about(Subject::Range(range.name.clone())),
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
            report
                .short_names
                .get(stack.operation.as_deref().unwrap_or_default()),
        );
        let mut frames = abridge(stack.stack.frames());
        frames.push(stack.process.to_string());
        Block::Stack { heading, frames }
    }))
}

/// The frames from leaf to root. Markers, the innermost module and the user's own code are named, and
/// runs of other frames are only counted, since they would fill the screen.
pub fn abridge(frames: &[Frame]) -> Vec<String> {
    let module = innermost_module(frames);
    let is_named = |frame: &Frame| {
        frame.kind == FrameKind::Marker || Some(frame) == module || is_user_code(frame, frames)
    };
    let at_leaf = if frames.iter().any(is_named) {
        1
    } else {
        LEAF_FRAMES_WITHOUT_USER_CODE
    };
    let from_leaf = frames.iter().rev().enumerate();
    let shown =
        Vec::from_iter(from_leaf.map(|(at, frame)| (frame, is_named(frame) || at < at_leaf)));
    Vec::from_iter(shown.chunk_by(|a, b| !a.1 && !b.1).map(|run| match run {
        [(frame, _)] => short_label(frame),
        hidden => format!("… {} frames", hidden.len()),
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
        let direction = copy.operation.trim_start_matches("[copy ");
        let memory = ends
            .into_iter()
            .flatten()
            .min_by_key(|end| *end == "device");
        [
            Cell::text(direction.trim_matches(['[', ']']).replace('_', " ")),
            Cell::maybe(memory, Cell::text),
            Cell::bytes(copy.bytes).estimated(copy.estimated),
            Cell::duration(copy.total_ns).estimated(copy.estimated),
            Cell::maybe(copy.bytes_per_second, |rate| {
                Cell::number(rate, units::bandwidth)
            }),
            Cell::count(copy.count).estimated(copy.estimated),
            Cell::line(&copy.source),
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
        let bytes = row.size_known.then_some(row.bytes);
        [
            Cell::line(&row.source),
            Cell::text(if row.freed { "free" } else { "allocate" }),
            Cell::maybe(row.memory.as_deref(), Cell::text),
            Cell::maybe(bytes, |it| Cell::bytes(it).estimated(row.estimated)),
            Cell::count(row.count).estimated(row.estimated),
            Cell::duration(row.total_ns).estimated(row.estimated),
        ]
    })
}
