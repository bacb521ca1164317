//! A document's sections as HTML, with a link on everything that has a detail.

use std::fmt::Write;

use super::data::PageData;
use crate::document::{Block, Cell, Document, Kind, Table};
use crate::escape::html;
use crate::sections::FINDINGS;

pub struct Markup<'a> {
    /// How many rows of a table show at first.
    rows: usize,
    data: Option<&'a mut PageData>,
    findings: usize,
}

impl<'a> Markup<'a> {
    pub fn new(rows: usize, data: Option<&'a mut PageData>) -> Self {
        Self {
            rows,
            data,
            findings: 0,
        }
    }

    /// The links to the sections, and the sections.
    pub fn sections(mut self, document: &Document) -> (String, String) {
        let mut sections: Vec<(&str, String)> = Vec::new();
        for section in &document.sections {
            let blocks = section.blocks.iter().map(|block| self.block(block));
            sections.push((&section.title, blocks.collect()));
            if section.title == FINDINGS && self.data.as_ref().is_some_and(|it| it.has_charts()) {
                sections.push(("Over time", r#"<div id="charts"></div>"#.into()));
            }
        }
        let (mut links, mut body) = (String::new(), String::new());
        for (title, content) in sections {
            let id = title.to_lowercase().replace(' ', "-").replace(',', "");
            let (id, title) = (html(&id), html(title));
            let _ = write!(links, r##"<a href="#{id}">{title}</a>"##);
            let _ = writeln!(
                body,
                r#"<section id="{id}"><h2>{title}</h2>{content}</section>"#
            );
        }
        (links, body)
    }

    fn block(&mut self, block: &Block) -> String {
        match block {
            Block::Paragraph(text) | Block::Message(text) => format!("<p>{}</p>", html(text)),
            Block::Facts(pairs) => facts(pairs),
            Block::Table(rows) => self.table(rows),
            Block::Callout {
                title,
                stake,
                facts: pairs,
            } => {
                let detail = (self.data.as_ref()).map(|_| format!("finding:{}", self.findings));
                self.findings += 1;
                format!(
                    r#"<div class="finding"><header><h3>{}</h3><span>{}</span></header>{}</div>"#,
                    linked(title, detail.as_deref()),
                    html(stake),
                    facts(pairs)
                )
            }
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

    fn table(&mut self, table: &Table) -> String {
        // On a narrow screen, the style puts each cell's heading beside it.
        let titles = table.columns.iter().zip(1..);
        let titles = titles.map(|(column, at)| format!("--c{at}:'{}';", column.title));
        let mut out = format!(
            r#"<div class="scroll"><table data-rows="{}" style="{}"><thead><tr>"#,
            self.rows,
            html(&String::from_iter(titles))
        );
        for column in &table.columns {
            let _ = write!(
                out,
                r#"<th class="{}"><button>{}</button></th>"#,
                class(column.kind),
                column.title
            );
        }
        out += "</tr></thead><tbody>";
        for (at, row) in table.rows.iter().enumerate() {
            out += if at < self.rows {
                "\n<tr>"
            } else {
                "\n<tr hidden>"
            };
            for (value, column) in row.iter().zip(&table.columns) {
                out += &self.cell(value, column.kind);
            }
            out += "</tr>";
        }
        out += "</tbody></table></div>";
        let note = table.omitted_note();
        out.extend(note.map(|note| format!(r#"<p class="omitted">{note}: raise --top</p>"#)));
        out
    }

    fn cell(&mut self, cell: &Cell, kind: Kind) -> String {
        let mut attributes = match cell.value.filter(|_| cell.is_share) {
            Some(share) => format!(
                r#"class="number share" style="--share:{:.1}%""#,
                share * 100.0
            ),
            None => format!(r#"class="{}""#, class(kind)),
        };
        attributes.extend(cell.value.map(|value| format!(r#" data-value="{value}""#)));
        let subject = self.data.as_deref_mut().zip(cell.subject.as_ref());
        let detail = subject.and_then(|(data, subject)| data.address(subject));
        // The script knows the whole name behind a link, which can be thousands of characters long.
        let whole = cell.full.as_ref().filter(|_| detail.is_none());
        attributes.extend(whole.map(|text| format!(r#" title="{}""#, html(text))));
        let text = linked(&cell.text, detail.as_deref());
        format!("<td {attributes}>{text}</td>")
    }
}

fn linked(text: &str, detail: Option<&str>) -> String {
    match detail {
        Some(detail) => format!(r##"<a href="#show={detail}">{}</a>"##, html(text)),
        None => html(text),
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
