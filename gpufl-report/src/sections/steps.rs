//! The tables about steps and phases.

use std::cmp::Reverse;

use gpufl_query::report::{Cause, LoopKind, Phase, Report};
use gpufl_query::shorten;
use gpufl_query::units::duration;

use crate::document::{Block, Cell, Column, Table};

/// What one turn of a loop is called.
fn noun(kind: LoopKind) -> &'static str {
    match kind {
        LoopKind::Training => "training step",
        LoopKind::Inference => "inference step",
        LoopKind::Request => "request",
        LoopKind::Prefill => "prefill",
        LoopKind::Decode => "decode step",
        LoopKind::Other => "step",
    }
}

fn phase_name(phase: Phase) -> &'static str {
    match phase {
        Phase::StartUp => "start-up",
        Phase::Compiling => "compiling",
        Phase::Steady => "steady state",
        Phase::Stall => "stall",
        Phase::Other => "between loops",
        Phase::Exit => "exit",
    }
}

pub fn loops(report: &Report, rows: usize) -> impl Iterator<Item = Block> {
    let columns = [
        Column::word("Loop"),
        Column::name("Line"),
        Column::number("Processes").optional(),
        Column::number("Count"),
        Column::number("Median"),
        Column::number("Min").optional(),
        Column::number("p90").optional(),
        Column::number("Max"),
        Column::number("Busy"),
    ];
    let has_several = report.steps.iter().any(|it| it.processes > 1);
    let table = Table::of(columns, &report.steps, rows, |found| {
        let time = |ns| Cell::duration(ns).estimated(found.sampled);
        [
            Cell::text(noun(found.kind)),
            Cell::line(&found.source),
            Cell::maybe(has_several.then_some(found.processes as u64), Cell::count),
            Cell::count(found.count),
            time(found.duration.median_ns),
            time(found.duration.min_ns),
            time(found.duration.p90_ns),
            time(found.duration.max_ns),
            Cell::share(found.busy_share).estimated(found.sampled),
        ]
    });
    let note = report.steps.iter().any(|it| it.sampled).then(|| {
        "Where a process was traced in windows, only the steps that fitted in one are counted."
            .into()
    });
    [Block::Table(table)]
        .into_iter()
        .chain(note.map(Block::Paragraph))
}

fn what(cause: &Cause) -> Cell {
    let what = match (cause.activity, &cause.operation) {
        (Some(activity), _) => activity.phrase().into(),
        (None, Some(operation)) => format!("GPU: {}", shorten(operation)),
        (None, None) => "GPU idle".into(),
    };
    Cell::text(format!("{} {what}", duration(cause.total_ns as f64)))
}

pub fn slow(report: &Report, rows: usize) -> Table {
    // A request's prefill and decode steps say more than it does.
    let loops = report
        .steps
        .iter()
        .filter(|it| it.kind != LoopKind::Request);
    let mut slow = Vec::from_iter(loops.flat_map(|it| it.slow.iter().map(move |slow| (it, slow))));
    slow.sort_by_key(|(_, slow)| Reverse(slow.excess_ns));
    let columns = [
        Column::word("Step"),
        Column::number("PID").optional(),
        Column::number("Time"),
        Column::word("Phase"),
        Column::name("Mostly"),
        Column::name("Line"),
    ];
    let has_several = report.processes.len() > 1;
    Table::of(columns, &slow, rows, |(found, slow)| {
        let cause = slow.causes.first();
        let pid = has_several.then_some(slow.process_ref.pid);
        [
            Cell::text(format!("{} {}", noun(found.kind), slow.step)),
            Cell::maybe(pid, |pid| Cell::text(pid.to_string())),
            Cell::duration(slow.duration_ns),
            Cell::text(if slow.recurs {
                "recurring"
            } else {
                phase_name(slow.phase)
            }),
            Cell::maybe(cause, what),
            Cell::maybe(cause, |cause| Cell::line(&cause.source)),
        ]
    })
}

pub fn phases(report: &Report) -> Table {
    let columns = [
        Column::word("Phase"),
        Column::number("Share"),
        Column::number("Time"),
        Column::name("Mostly"),
        Column::name("Line"),
    ];
    Table::of(columns, &report.phases, usize::MAX, |phase| {
        let cause = phase
            .causes
            .first()
            .filter(|it| it.total_ns >= phase.total_ns / 10);
        [
            Cell::text(phase_name(phase.phase)),
            Cell::share(phase.share),
            Cell::duration(phase.total_ns),
            Cell::maybe(cause, what),
            Cell::maybe(cause, |cause| Cell::line(&cause.source)),
        ]
    })
}
