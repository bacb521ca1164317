//! A report as one HTML file that needs no network.

mod data;

use std::fmt::Write;
use std::io;

pub use self::data::PageData;
use crate::document::{Block, Cell, Document, Kind, Table};
use crate::escape::html;
use crate::sections::FINDINGS;

const STYLE: &str = include_str!("style.css");
const SCRIPT: &str = concat!(
    include_str!("page.js"),
    include_str!("flame.js"),
    include_str!("charts.js")
);
/// Even if a name got through as markup, it could load nothing and send nothing.
const POLICY: &str =
    "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; img-src data:";

/// Sections that the navigation bar has no room for. Each is next to one that it does link to.
const UNLINKED: [&str; 6] = [
    "Notes",
    "Occupancy",
    "Allocations",
    "Queue delay",
    "Losses",
    "Recording",
];

pub fn render(
    document: &Document,
    headlines: &[(&str, String)],
    data: &PageData,
) -> io::Result<String> {
    let mut sections: Vec<(&str, String)> = Vec::new();
    for section in &document.sections {
        sections.push((&section.title, section.blocks.iter().map(block).collect()));
        if section.title == FINDINGS {
            sections.extend(
                data.has_profiles()
                    .then(|| ("Flame graph", include_str!("flame.html").into())),
            );
            sections.extend(
                data.has_charts()
                    .then(|| ("Over time", r#"<div id="charts"></div>"#.into())),
            );
        }
    }
    let (mut links, mut body, mut tiles) = (String::new(), String::new(), String::new());
    for (title, content) in sections {
        let (id, title) = (html(&title.to_lowercase().replace(' ', "-")), html(title));
        if !UNLINKED.contains(&title.as_str()) {
            let _ = write!(links, r##"<a href="#{id}">{title}</a>"##);
        }
        let _ = writeln!(
            body,
            r#"<section id="{id}"><h2>{title}</h2>{content}</section>"#
        );
    }
    for (name, value) in headlines {
        let _ = write!(
            tiles,
            r#"<div class="tile">{}<b>{}</b></div>"#,
            html(name),
            html(value)
        );
    }
    let (title, subtitle) = (html(&document.title), html(&document.subtitle));
    // With no `<` left, nothing in the data can end its element.
    let json = serde_json::to_string(data)?.replace('<', "\\u003c");
    Ok(format!(
        r#"<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{POLICY}">
<link rel="icon" href="data:,">
<title>gpufl: {title}</title>
<style>{STYLE}</style>
</head>
<body>
<nav><b>gpufl</b>{links}</nav>
<main>
<h1>{title}</h1>
<p>{subtitle}</p>
<div class="tiles">{tiles}</div>
{body}</main>
<div id="tip" hidden></div>
<script id="data" type="application/json">{json}</script>
<script>{SCRIPT}</script>
</body>
</html>
"#
    ))
}

fn block(block: &Block) -> String {
    match block {
        Block::Paragraph(text) | Block::Message(text) => format!("<p>{}</p>", html(text)),
        Block::Facts(pairs) => facts(pairs),
        Block::Table(rows) => table(rows),
        Block::Callout {
            title,
            stake,
            facts: pairs,
        } => format!(
            r#"<div class="finding"><header><h3>{}</h3><span>{}</span></header>{}</div>"#,
            html(title),
            html(stake),
            facts(pairs)
        ),
        Block::Stack { heading, frames } => {
            let lines = Vec::from_iter(frames.iter().map(|frame| html(frame)));
            format!(
                "<details><summary>{}</summary><pre>{}</pre></details>",
                html(heading),
                lines.join("\n")
            )
        }
    }
}

fn facts(pairs: &[(&str, String)]) -> String {
    let items = pairs
        .iter()
        .map(|(name, value)| format!("<dt>{name}</dt><dd>{}</dd>", html(value)));
    format!("<dl>{}</dl>", String::from_iter(items))
}

fn class(kind: Kind) -> &'static str {
    match kind {
        Kind::Name => "name",
        Kind::Word => "word",
        Kind::Number => "number",
    }
}

fn table(table: &Table) -> String {
    let mut out = String::from(r#"<div class="scroll"><table><thead><tr>"#);
    for column in &table.columns {
        let _ = write!(
            out,
            r#"<th class="{}"><button>{}</button></th>"#,
            class(column.kind),
            column.title
        );
    }
    out += "</tr></thead><tbody>";
    for row in &table.rows {
        out += "\n<tr>";
        out.extend(
            row.iter()
                .zip(&table.columns)
                .map(|(value, column)| cell(value, column.kind)),
        );
        out += "</tr>";
    }
    out += "</tbody></table></div>";
    out.extend(table.omitted_note().map(|note| format!("<p>{note}</p>")));
    out
}

fn cell(cell: &Cell, kind: Kind) -> String {
    let mut attributes = match cell.value.filter(|_| cell.is_share) {
        Some(share) => format!(
            r#"class="number share" style="--share:{:.1}%""#,
            share * 100.0
        ),
        None => format!(r#"class="{}""#, class(kind)),
    };
    attributes.extend(cell.value.map(|value| format!(r#" data-value="{value}""#)));
    let whole = cell
        .full
        .as_ref()
        .or((kind == Kind::Name).then_some(&cell.text));
    attributes.extend(whole.map(|text| format!(r#" title="{}""#, html(text))));
    format!("<td {attributes}>{}</td>", html(&cell.text))
}
