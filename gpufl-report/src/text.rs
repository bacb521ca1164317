//! A document as text that fits a terminal.

use std::fmt::Write;

use gpufl_query::units;

use crate::document::{Block, Document, Kind, Table};
use crate::escape::{fit, plain, width, wrap};
use crate::terminal::Screen;

const INDENT: &str = "  ";
const GAP: usize = 2;
/// Optional columns are dropped rather than cut a name shorter than this.
const PREFERRED_NAME_WIDTH: usize = 34;
const MIN_NAME_WIDTH: usize = 6;

pub fn render(document: &Document, screen: Screen) -> String {
    let mut lines = Vec::new();
    lines.extend(
        wrap(&plain(&document.title), screen.columns)
            .iter()
            .map(|l| screen.bold(l)),
    );
    lines.extend(wrap(&plain(&document.subtitle), screen.columns));
    let inner = Screen {
        columns: screen.columns - INDENT.len(),
        ..screen
    };
    for section in &document.sections {
        lines.extend([
            String::new(),
            screen.bold(&fit(&plain(&section.title), screen.columns)),
        ]);
        for (index, item) in section.blocks.iter().enumerate() {
            lines.extend((index > 0 && !matches!(item, Block::Message(_))).then(String::new));
            lines.extend(
                block(item, inner)
                    .iter()
                    .map(|line| format!("{INDENT}{line}")),
            );
        }
    }
    lines.join("\n") + "\n"
}

/// The lines of one block.
fn block(block: &Block, screen: Screen) -> Vec<String> {
    let heading = |text: &str| -> Vec<String> {
        wrap(&plain(text), screen.columns)
            .iter()
            .map(|line| screen.bold(line))
            .collect()
    };
    let room = screen.columns - INDENT.len();
    match block {
        Block::Paragraph(text) => wrap(&plain(text), screen.columns),
        Block::Message(text) => vec![plain(text).into()],
        Block::Facts(pairs) => facts(pairs, screen),
        Block::Table(rows) => table(rows, screen),
        Block::Callout {
            title,
            stake,
            facts: pairs,
        } => {
            let mut lines = heading(&format!("{title}: {stake}"));
            let body = facts(
                pairs,
                Screen {
                    columns: room,
                    ..screen
                },
            );
            lines.extend(body.iter().map(|line| format!("{INDENT}{line}")));
            lines
        }
        Block::Stack {
            heading: title,
            frames,
        } => {
            let mut lines = vec![screen.bold(&fit(&plain(title), screen.columns))];
            lines.extend(
                frames
                    .iter()
                    .map(|frame| format!("{INDENT}{}", fit(&plain(frame), room))),
            );
            lines
        }
    }
}

fn facts(pairs: &[(&str, String)], screen: Screen) -> Vec<String> {
    let margin = pairs.iter().map(|(name, _)| name.len()).max().unwrap_or(0) + GAP;
    let mut lines = Vec::new();
    for (name, value) in pairs {
        for (index, line) in wrap(&plain(value), screen.columns - margin)
            .iter()
            .enumerate()
        {
            let name = if index == 0 { name } else { "" };
            lines.push(format!(
                "{}{line}",
                screen.faint(&format!("{name:margin$}"))
            ));
        }
    }
    lines
}

/// The width of each column within `room`. Zero leaves a column out.
fn layout(table: &Table, room: usize) -> Vec<usize> {
    let columns = &table.columns;
    let mut widths: Vec<usize> = (0..columns.len())
        .map(|at| {
            let cells = table.rows.iter().map(|row| width(&plain(&row[at].text)));
            cells.fold(width(columns[at].title), usize::max)
        })
        .collect();
    let capped = |at: usize, width: usize, cap: usize| match columns[at].kind {
        Kind::Name => width.min(cap),
        _ => width,
    };
    let fits = |widths: &[usize], cap: usize| {
        let shown = widths.iter().enumerate().filter(|(_, width)| **width > 0);
        shown
            .map(|(at, width)| capped(at, *width, cap) + GAP)
            .sum::<usize>()
            <= room + GAP
    };
    for at in (0..columns.len()).rev() {
        if columns[at].optional && !fits(&widths, PREFERRED_NAME_WIDTH) {
            widths[at] = 0;
        }
    }
    for at in (1..columns.len()).rev() {
        if columns[at].kind != Kind::Name && !fits(&widths, MIN_NAME_WIDTH) {
            widths[at] = 0;
        }
    }
    let cap = (MIN_NAME_WIDTH..=room)
        .rev()
        .find(|cap| fits(&widths, *cap))
        .unwrap_or(MIN_NAME_WIDTH);
    widths
        .iter()
        .enumerate()
        .map(|(at, width)| capped(at, *width, cap))
        .collect()
}

/// A line of headings, then a line for each row.
pub fn table(table: &Table, screen: Screen) -> Vec<String> {
    let widths = layout(table, screen.columns);
    let line = |texts: Vec<&str>| {
        let mut line = String::new();
        for (at, text) in texts
            .into_iter()
            .enumerate()
            .filter(|(at, _)| widths[*at] > 0)
        {
            let text = plain(text);
            let text = fit(&text, widths[at]);
            let padding = " ".repeat(widths[at].saturating_sub(width(&text)));
            let _ = match table.columns[at].kind {
                Kind::Number => write!(line, "{padding}{text}{:GAP$}", ""),
                _ => write!(line, "{text}{padding}{:GAP$}", ""),
            };
        }
        line.trim_end().to_owned()
    };
    let mut lines = vec![screen.faint(&line(table.columns.iter().map(|c| c.title).collect()))];
    lines.extend(
        table
            .rows
            .iter()
            .map(|row| line(row.iter().map(|c| &*c.text).collect())),
    );
    if table.omitted > 0 {
        lines.push(screen.faint(&format!(
            "… and {} more",
            units::count(table.omitted as f64)
        )));
    }
    lines
}
