//! A document as text that fits a terminal.

use std::fmt::Write;

use crate::document::{Block, Document, Kind, Table};
use crate::escape::plain;
use crate::fit::{fit, fit_apart, width, wrap};
use crate::terminal::Screen;

const INDENT: &str = "  ";
const GAP: usize = 2;
/// Optional columns are dropped rather than cut a name shorter than this.
const PREFERRED_NAME_WIDTH: usize = 34;
const MIN_NAME_WIDTH: usize = 6;

pub fn render(document: &Document, screen: Screen) -> String {
    let mut lines = heading(&document.title, screen);
    lines.extend(wrap(&plain(&document.subtitle), screen.columns));
    for section in &document.sections {
        lines.extend([
            String::new(),
            screen.bold(&fit(&plain(&section.title), screen.columns)),
        ]);
        for (index, item) in section.blocks.iter().enumerate() {
            lines.extend((index > 0 && !matches!(item, Block::Message(_))).then(String::new));
            lines.extend(indent(block(item, indented(screen))));
        }
    }
    lines.join("\n") + "\n"
}

/// What is left of `screen` after an indent.
fn indented(screen: Screen) -> Screen {
    let columns = screen.columns - INDENT.len();
    Screen { columns, ..screen }
}

fn indent(lines: impl IntoIterator<Item = String>) -> impl Iterator<Item = String> {
    lines.into_iter().map(|line| format!("{INDENT}{line}"))
}

fn heading(text: &str, screen: Screen) -> Vec<String> {
    let lines = wrap(&plain(text), screen.columns);
    lines.iter().map(|line| screen.bold(line)).collect()
}

/// The lines of one block.
fn block(block: &Block, screen: Screen) -> Vec<String> {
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
            let mut lines = heading(&format!("{title}: {stake}"), screen);
            lines.extend(indent(facts(pairs, indented(screen))));
            lines
        }
        Block::Stack { heading, frames } => {
            let mut lines = vec![screen.bold(&fit(&plain(heading), screen.columns))];
            let room = indented(screen).columns;
            lines.extend(indent(
                frames.iter().map(|frame| fit(&plain(frame), room).into()),
            ));
            lines
        }
    }
}

fn facts(pairs: &[(&str, String)], screen: Screen) -> Vec<String> {
    let margin = pairs.iter().map(|(name, _)| name.len()).max().unwrap_or(0) + GAP;
    let mut lines = Vec::new();
    for (name, value) in pairs {
        let wrapped = wrap(&plain(value), screen.columns - margin);
        for (index, line) in wrapped.iter().enumerate() {
            let name = if index == 0 { name } else { "" };
            lines.push(screen.faint(&format!("{name:margin$}")) + line);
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
    let mut lines = vec![String::new(); 1 + table.rows.len()];
    for (at, column) in table
        .columns
        .iter()
        .enumerate()
        .filter(|(at, _)| widths[*at] > 0)
    {
        let cells = Vec::from_iter(table.rows.iter().map(|row| plain(&row[at].text)));
        let texts = [column.title]
            .into_iter()
            .chain(cells.iter().map(|cell| &**cell));
        for (line, text) in lines
            .iter_mut()
            .zip(fit_apart(&Vec::from_iter(texts), widths[at]))
        {
            let padding = " ".repeat(widths[at].saturating_sub(width(&text)));
            let _ = match column.kind {
                Kind::Number => write!(line, "{padding}{text}{:GAP$}", ""),
                _ => write!(line, "{text}{padding}{:GAP$}", ""),
            };
        }
    }
    lines
        .iter_mut()
        .for_each(|line| line.truncate(line.trim_end().len()));
    lines[0] = screen.faint(&lines[0]);
    lines.extend(table.omitted_note().map(|note| screen.faint(&note)));
    lines
}
