//! The tables about steps and phases.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use gpufl_query::report::{Cause, Loop, LoopKind, Phase, Report, SlowStep};
use gpufl_query::units::duration;
use gpufl_query::{group_by, total};

use crate::document::{Block, Cell, Column, Subject, Table};

pub fn phase_name(phase: Phase) -> &'static str {
    match phase {
        Phase::StartUp => "start-up",
        Phase::Compiling => "compiling",
        Phase::Steady => "steady state",
        Phase::Stall => "stall",
        Phase::Other => "other",
        Phase::Exit => "exit",
    }
}

/// The loop that can stand for the job, with a median step's time and GPU time.
pub fn main_loop(report: &Report) -> Option<(&Loop, Cell, Cell)> {
    let is_main = |it: &&Loop| report.steady_state.is_some() || it.sampled;
    let main = report.steps.first().filter(is_main)?;
    let time = |ns| Cell::duration(ns).estimated(main.sampled);
    Some((
        main,
        time(main.duration.median_ns),
        time(main.median_busy_ns),
    ))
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
    let table = Table::of(
        columns,
        report.steps.iter().zip(0..),
        rows,
        |(found, at)| {
            let time = |ns| Cell::duration(ns).estimated(found.sampled);
            [
                Cell::text(found.kind.noun()).about(Subject::Loop(at)),
                Cell::line(&found.source),
                Cell::maybe(has_several.then_some(found.processes as u64), Cell::count),
                Cell::count(found.count),
                time(found.duration.median_ns),
                time(found.duration.min_ns),
                time(found.duration.p90_ns),
                time(found.duration.max_ns),
                Cell::share(found.busy_share).estimated(found.sampled),
            ]
        },
    );
    let note = report.steps.iter().any(|it| it.sampled).then(|| {
        "Where a process was traced in windows, only the steps that fitted in one are counted."
            .into()
    });
    [Block::Table(table)]
        .into_iter()
        .chain(note.map(Block::Paragraph))
}

fn what(report: &Report, cause: &Cause) -> String {
    match (cause.activity, &cause.operation) {
        (Some(activity), _) => activity.phrase().into(),
        (None, Some(operation)) => format!("on GPU: {}", report.short_names.get(operation)),
        (None, None) if !cause.idle => "on GPU".into(),
        (None, None) if cause.on_cpu => match &cause.frame {
            Some(frame) if *frame != cause.source.to_string() => format!("on CPU: {frame}"),
            _ => "on CPU".into(),
        },
        (None, None) => "idle before launch".into(),
    }
}

/// As in "0-30, 62, 64", or "10, 20, … 90".
fn numbers(steps: &[&SlowStep]) -> String {
    let numbers = Vec::from_iter(BTreeSet::from_iter(steps.iter().map(|slow| slow.step)));
    if let [first, second, _, _, .., last] = numbers[..]
        && second > first + 1
        && numbers.windows(2).all(|it| it[1] - it[0] == second - first)
    {
        return format!("{first}, {second}, … {last}");
    }
    let runs = numbers.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    Vec::from_iter(runs).join(", ")
}

/// A row for the steps of a loop that are slow for one reason.
pub fn slow(report: &Report, rows: usize) -> Table {
    let mut groups = Vec::new();
    // A request's prefill and decode steps say more than it does.
    for found in report
        .steps
        .iter()
        .filter(|it| it.kind != LoopKind::Request)
    {
        let alike = group_by(found.slow.iter().map(|slow| {
            // The steps that warm up, or that follow a compilation, are slow for that reason.
            let has_own_cause = !matches!(slow.phase, Phase::StartUp | Phase::Compiling);
            let cause = slow.causes.first().filter(|_| has_own_cause);
            let cause = cause.map(|cause| (what(report, cause), &cause.source));
            ((slow.phase, slow.recurs, cause), slow)
        }));
        groups.extend(alike.into_values().map(|steps| {
            // Ranks that wait for one another lose the same time, so it counts once.
            let by_step = group_by(steps.iter().map(|slow| (slow.step, slow.excess_ns)));
            let excess_ns = total(by_step.values().filter_map(|all| all.iter().copied().max()));
            (found.kind, excess_ns, steps)
        }));
    }
    groups.sort_by_key(|(_, excess_ns, _)| Reverse(*excess_ns));
    let columns = [
        Column::word("Loop").optional(),
        Column::name("Steps"),
        Column::word("PID").optional(),
        Column::number("Extra"),
        Column::word("Phase"),
        Column::name("Mostly"),
        Column::name("Line"),
    ];
    let has_several = report.steps.iter().any(|it| it.processes > 1);
    Table::of(columns, &groups, rows, |(kind, excess_ns, steps)| {
        let (first, cause) = (steps[0], steps[0].causes.first());
        let is_one = steps
            .iter()
            .all(|slow| slow.process_ref == first.process_ref);
        let pid = if is_one {
            first.process_ref.pid.to_string()
        } else {
            "several".into()
        };
        [
            Cell::text(kind.noun()),
            Cell::text(numbers(steps)).about(Subject::step(*kind, first)),
            Cell::maybe(has_several.then_some(pid), Cell::text),
            Cell::duration(*excess_ns),
            Cell::text(if first.recurs {
                "recurring"
            } else {
                phase_name(first.phase)
            }),
            Cell::maybe(cause.map(|it| what(report, it)), Cell::text),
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
        // One activity may be spread over several lines.
        let alike = group_by(phase.causes.iter().map(|it| {
            let line = it.activity.is_none().then_some(&it.source);
            ((it.activity, line), it)
        }));
        let times = alike
            .values()
            .map(|all| (all[0], total(all.iter().map(|it| it.total_ns))));
        let main = times
            .max_by_key(|it| it.1)
            .filter(|it| it.1 >= phase.total_ns / 10);
        [
            Cell::text(phase_name(phase.phase)),
            Cell::share(phase.share),
            Cell::duration(phase.total_ns),
            Cell::maybe(main, |(cause, ns)| {
                Cell::text(format!("{} {}", duration(ns as f64), what(report, cause)))
            }),
            Cell::maybe(main, |(cause, _)| Cell::line(&cause.source)),
        ]
    })
}
