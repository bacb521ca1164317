//! The parts about the recording: processes, groups, coverage and losses.

use gpufl_query::group_by;
use gpufl_query::report::{Coverage, ProcessRef, Report};
use gpufl_query::units::{counted, share};

use crate::document::{Block, Cell, Column, Table, key_values};

/// A time in RFC 3339, without the parts of a second.
pub fn to_second(text: &str) -> String {
    text.split_once('.')
        .map_or(text.into(), |(whole, _)| format!("{whole}Z"))
}

pub fn processes(report: &Report, rows: usize) -> Table {
    let columns = [
        Column::name("Process"),
        Column::number("PID"),
        Column::name("Host").optional(),
        Column::number("GPU time"),
        Column::number("Idle"),
        Column::number("Launches"),
        Column::name("Labels").optional(),
    ];
    Table::of(columns, &report.processes, rows, |process| {
        [
            Cell::text(&process.process_ref.process),
            Cell::id(process.process_ref.pid),
            Cell::text(&process.process_ref.host),
            Cell::duration(process.gpu_time_ns).estimated(process.estimated),
            Cell::duration(process.idle_ns).estimated(process.estimated),
            Cell::count(process.launches).estimated(process.estimated),
            Cell::labels(&process.labels),
        ]
    })
}

pub fn groups(report: &Report, rows: usize) -> Table {
    let columns = [
        Column::name("Group"),
        Column::number("Share"),
        Column::number("GPU time"),
        Column::number("Idle"),
        Column::number("Launches"),
        Column::number("Waits").optional(),
        Column::number("Copied").optional(),
        Column::name("Mostly").optional(),
    ];
    Table::of(columns, &report.groups, rows, |group| {
        [
            Cell::text(key_values(&group.labels).unwrap_or_else(|| "[no label]".into())),
            Cell::share(share(group.gpu_time_ns, report.totals.gpu_time_ns))
                .estimated(group.estimated),
            Cell::duration(group.gpu_time_ns).estimated(group.estimated),
            Cell::duration(group.idle_ns).estimated(group.estimated),
            Cell::count(group.launches).estimated(group.estimated),
            Cell::duration(group.wait_ns),
            Cell::bytes(group.transfer_bytes),
            Cell::maybe(group.top_operation.as_deref(), |name| {
                Cell::operation(&report.short_names, name)
            }),
        ]
    })
}

/// A sentence for each state and detail that `shows` accepts, with the processes that were in it.
fn details(report: &Report, rows: usize, shows: fn(&Coverage) -> bool) -> Vec<String> {
    let shown = report.coverage.iter().filter(|row| shows(row));
    let cases = group_by(shown.map(|row| ((&row.state, &row.detail), &row.process_ref)));
    let paragraphs = cases
        .into_iter()
        .take(rows)
        .map(|((state, detail), processes)| {
            let ProcessRef { process, pid, .. } = processes[0];
            let others = match processes.len() as u64 - 1 {
                0 => String::new(),
                count => format!(" and {}", counted(count, "other")),
            };
            let detail = detail
                .as_ref()
                .map(|detail| format!(": {detail}"))
                .unwrap_or_default();
            format!("{process} (pid {pid}){others}, {state}{detail}")
        });
    paragraphs.collect()
}

/// Why processes were not traced, and the fix.
pub fn untraced(report: &Report, rows: usize) -> Vec<String> {
    details(report, rows, Coverage::explains_missing_work)
}

pub fn coverage(report: &Report, rows: usize) -> Vec<Block> {
    let columns = [
        Column::name("Process"),
        Column::number("PID"),
        Column::word("State"),
        Column::number("Time"),
    ];
    let table = Table::of(columns, &report.coverage, rows, |row| {
        [
            Cell::text(&row.process_ref.process),
            Cell::id(row.process_ref.pid),
            Cell::text(&row.state),
            Cell::duration(row.total_ns),
        ]
    });
    let mut sentences = untraced(report, rows);
    let has_detail = |row: &Coverage| row.is_traced() && row.detail.is_some();
    if report.coverage.iter().any(has_detail) {
        sentences.extend(details(report, rows, Coverage::is_traced));
    }
    [Block::Table(table)]
        .into_iter()
        .chain(sentences.into_iter().map(Block::Paragraph))
        .collect()
}

pub fn losses(report: &Report) -> Block {
    if report.losses.is_empty() {
        let mut details = report.coverage.iter().map(|row| row.detail.as_deref());
        let is_abrupt = |row: &Coverage| row.state == gpufl_store::coverage_state::ENDED_ABRUPTLY;
        return Block::Paragraph(
            match details.any(|detail| detail == Some(gpufl_store::CUT_SHORT)) {
                true => "gpufl was killed, so it could not count what was lost at the end.".into(),
                false if report.coverage.iter().any(is_abrupt) => {
                    "A process ended abruptly, so what it lost at the end is not counted.".into()
                }
                false => "Nothing was lost.".into(),
            },
        );
    }
    let columns = [Column::name("Reason"), Column::number("Events")];
    let row = |(reason, count): (&String, &u64)| [Cell::text(reason), Cell::count(*count)];
    Block::Table(Table::of(columns, &report.losses, usize::MAX, row))
}

pub fn recordings(report: &Report, rows: usize) -> Vec<Block> {
    if let [only] = report.recordings.as_slice() {
        let made = format!(
            "gpufl {} {} on {}",
            only.gpufl_version, only.mode, only.host
        );
        let mut facts = vec![
            ("Made by", made),
            ("Began", to_second(&only.start)),
            ("Id", only.recording_id.clone()),
        ];
        facts.extend(key_values(&only.settings).map(|settings| ("Settings", settings)));
        return vec![Block::Facts(facts)];
    }
    let columns = [
        Column::name("Host"),
        Column::word("Began"),
        Column::word("Mode"),
        Column::word("gpufl").optional(),
        Column::name("Settings"),
    ];
    let table = Table::of(columns, &report.recordings, rows, |recording| {
        [
            Cell::text(&recording.host),
            Cell::text(to_second(&recording.start)),
            Cell::text(&recording.mode),
            Cell::text(&recording.gpufl_version),
            Cell::labels(&recording.settings),
        ]
    });
    vec![Block::Table(table)]
}
