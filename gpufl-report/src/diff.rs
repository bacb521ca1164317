//! Renders a comparison.

use std::io::{self, Write};

use gpufl_query::View;
use gpufl_query::diff::Comparison;

use crate::html::PageData;
use crate::terminal::Screen;
use crate::{escape, flamegraph, html, markdown, sections, text};

/// What a comparison is written as.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// Tables that fit the screen.
    Text,
    /// GitHub-flavoured Markdown.
    Markdown,
    /// The fields of [`Comparison`].
    Json,
    /// An SVG of B's stacks, coloured by their change.
    Flamegraph,
    /// One file, with the tables, that flame graph and details, that needs no network.
    Html,
}

/// What is shown of a comparison, and how.
#[derive(Clone, Debug)]
pub struct Settings {
    /// What it is written as.
    pub format: Format,
    /// The most rows in each table.
    pub rows: usize,
    /// Which frames it was made with.
    pub frames: View,
    /// The labels that it was grouped by, which become the roots of the flame graph.
    pub group_by: Vec<String>,
    /// What text must fit.
    pub screen: Screen,
}

/// Writes `comparison` to `out`.
pub fn write(comparison: &Comparison, settings: &Settings, out: &mut dyn Write) -> io::Result<()> {
    let rows = match settings.format {
        Format::Html => html::rows_to_hold(settings.rows),
        _ => settings.rows,
    };
    let document = sections::diff::comparison(comparison, rows);
    let text = match settings.format {
        Format::Text => text::render(&document, settings.screen),
        Format::Markdown => markdown::render(&document),
        Format::Json => escape::pretty_json(comparison)?,
        Format::Html => {
            let data = || PageData::of_comparison(comparison, settings.frames, &settings.group_by);
            html::render(&document, &[], settings.rows, html::HAS_SCRIPT.then(data))?
        }
        Format::Flamegraph => {
            let subtitle = format!(
                "A: {}. B: {}. Widths are B's. Red grew, and blue shrank.",
                comparison.a.selection, comparison.b.selection
            );
            let folded = flamegraph::diff::folded(comparison, &settings.group_by);
            return folded.write_svg(&document.title, &subtitle, comparison.unit, out);
        }
    };
    out.write_all(text.as_bytes())
}
