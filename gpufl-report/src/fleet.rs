//! Prints the ranking of a fleet's jobs and lines.

use gpufl_query::fleet::Fleet;
use gpufl_query::units::{counted, share};

use crate::document::{Block, Cell, Column, Document, Table};
use crate::terminal::Screen;
use crate::{Error, escape, markdown, text};

const ROWS: usize = 10;

/// What to write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// For a terminal.
    Text,
    /// For an issue or a chat.
    Markdown,
    /// For programs.
    Json,
}

/// Renders the first `rows` jobs and lines of the stores named `title`. By default that is ten, or
/// all in JSON.
pub fn render(
    mut fleet: Fleet,
    title: &str,
    format: Format,
    rows: Option<usize>,
    screen: Screen,
) -> Result<String, Error> {
    let document = |fleet| document(fleet, title, rows.unwrap_or(ROWS));
    Ok(match format {
        Format::Text => text::render(&document(&fleet), screen),
        Format::Markdown => markdown::render(&document(&fleet)),
        Format::Json => {
            fleet.jobs.truncate(rows.unwrap_or(usize::MAX));
            fleet.lines.truncate(rows.unwrap_or(usize::MAX));
            escape::pretty_json(&fleet)?
        }
    })
}

fn document(fleet: &Fleet, title: &str, rows: usize) -> Document {
    let totals = &fleet.totals;
    let subtitle = format!(
        "{} on {} of {}",
        counted(fleet.jobs.len() as u64, "job"),
        counted(totals.gpus as u64, "GPU"),
        counted(totals.hosts as u64, "host"),
    );
    let title = [&[format!("gpufl fleet {title}")], &fleet.filters[..]].concat();
    let mut document = Document::new(title.join(" "), subtitle);
    let facts = vec![
        (
            "Used",
            Cell::duration(totals.used_ns)
                .estimated(totals.estimated)
                .text,
        ),
        (
            "Wasted",
            Cell::duration(totals.wasted_ns)
                .estimated(totals.estimated)
                .text,
        ),
        ("Unobserved", Cell::duration(totals.unobserved_ns).text),
    ];
    document.section("GPU time", [Block::Facts(facts)]);
    let columns = [
        Column::number("Used"),
        Column::number("Wasted"),
        Column::number("Idle"),
        Column::number("Unobserved"),
        Column::number("GPUs"),
        Column::number("Hosts").optional(),
        Column::name("Job"),
    ];
    let jobs = Table::of(columns, &fleet.jobs, rows, |job| {
        let time = &job.time;
        let observed = time.used_ns.saturating_add(time.wasted_ns);
        [
            Cell::duration(time.used_ns).estimated(time.estimated),
            Cell::duration(time.wasted_ns).estimated(time.estimated),
            Cell::maybe(
                (observed > 0).then(|| share(time.wasted_ns, observed)),
                Cell::share,
            ),
            Cell::duration(time.unobserved_ns),
            Cell::count(time.gpus as u64),
            Cell::count(time.hosts as u64),
            Cell::labels(&job.labels),
        ]
    });
    document.table("Jobs", jobs);
    let columns = [
        Column::number("Used"),
        Column::number("Wasted"),
        Column::name("Line"),
        Column::number("Jobs").optional(),
        Column::name("Most in").optional(),
    ];
    let lines = Table::of(columns, &fleet.lines, rows, |line| {
        [
            Cell::duration(line.used_ns).estimated(line.estimated),
            Cell::duration(line.wasted_ns).estimated(line.wasted_ns > 0),
            Cell::line(&line.line),
            Cell::count(line.jobs as u64),
            Cell::labels(&line.top_job),
        ]
    });
    let caveat = "A line's wasted time is estimated from its CPU time. `gpufl report` on one job finds the line behind each gap.";
    document.section(
        "Lines",
        [Block::Table(lines), Block::Paragraph(caveat.into())],
    );
    document.section("Notes", fleet.notes.iter().cloned().map(Block::Message));
    document
}
