//! A document as GitHub-flavoured Markdown.

use crate::document::{Block, Document, Kind, Table};
use crate::escape::{markdown, plain};

pub fn render(document: &Document) -> String {
    let mut parts = vec![
        format!("# {}", markdown(&document.title)),
        markdown(&document.subtitle),
    ];
    for section in &document.sections {
        parts.push(format!("## {}", markdown(&section.title)));
        parts.extend(section.blocks.iter().map(block));
    }
    parts.join("\n\n") + "\n"
}

fn block(block: &Block) -> String {
    match block {
        Block::Paragraph(text) | Block::Message(text) => markdown(text),
        Block::Facts(pairs) => facts(pairs),
        Block::Table(rows) => table(rows),
        Block::Callout {
            title,
            stake,
            facts: pairs,
        } => {
            format!(
                "### {}: {}\n\n{}",
                markdown(title),
                markdown(stake),
                facts(pairs)
            )
        }
        Block::Stack { heading, frames } => {
            // An indented code block, unlike a fenced one, cannot be closed by what it holds.
            let lines: Vec<_> = frames
                .iter()
                .map(|frame| format!("    {}", plain(frame)))
                .collect();
            format!("**{}**\n\n{}", markdown(heading), lines.join("\n"))
        }
    }
}

fn facts(pairs: &[(&str, String)]) -> String {
    let lines = pairs
        .iter()
        .map(|(name, value)| format!("- **{name}:** {}", markdown(value)));
    lines.collect::<Vec<_>>().join("\n")
}

fn table(table: &Table) -> String {
    let line = |cells: Vec<String>| format!("| {} |", cells.join(" | "));
    let rule = |kind| if kind == Kind::Number { "--:" } else { ":--" };
    let columns = table.columns.iter();
    let titles = columns.clone().map(|column| column.title.into());
    let rules = columns.map(|column| rule(column.kind).into());
    let mut lines = vec![line(titles.collect()), line(rules.collect())];
    for row in &table.rows {
        lines.push(line(row.iter().map(|cell| markdown(&cell.text)).collect()));
    }
    lines.extend(table.omitted_note().map(|note| format!("\n{note}")));
    lines.join("\n")
}
