//! Renders a report.

use std::io;
use std::path::Path;

use gpufl_query::report::Report;
use gpufl_query::{Analysis, Selection, Source, View};

use crate::document::{Block, Section};
use crate::html::PageData;
use crate::terminal::{Screen, show_progress};
use crate::{Error, escape, html, markdown, sections, text};

/// What a report is written as.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// Tables that fit the screen.
    Text,
    /// GitHub-flavoured Markdown.
    Markdown,
    /// The fields of [`Report`].
    Json,
    /// One file, with flame graphs and charts, that needs no network.
    Html,
}

/// What a report shows, and how.
#[derive(Clone, Debug)]
pub struct Settings {
    /// What it is written as.
    pub format: Format,
    /// The most rows in each table. Without it, they are 10, or 100 in HTML and JSON.
    pub rows: Option<usize>,
    /// Which frames stacks show.
    pub frames: View,
    /// The labels whose values are kept apart.
    pub group_by: Vec<String>,
    /// What text must fit.
    pub screen: Screen,
}

/// Reads `source`, and renders its report.
pub fn render(source: Source, settings: &Settings) -> Result<String, Error> {
    let Settings {
        format,
        frames,
        ref group_by,
        ..
    } = *settings;
    let rows = settings.rows.unwrap_or(match format {
        Format::Text | Format::Markdown => 10,
        Format::Json | Format::Html => 100,
    });
    let analysis = Analysis::new(source, group_by)?;
    let report = Report::checked(&analysis, frames, rows)?;
    let headlines = sections::headlines(&report);
    let mut document = sections::report(&report, analysis.source().title(), rows);
    if format == Format::Html {
        let data = PageData::new(&analysis, &report, frames, group_by);
        return Ok(html::render(&document, &headlines, &data)?);
    }
    // The page shows the headlines as tiles. Here they follow the findings.
    let (title, blocks) = ("Summary".into(), vec![Block::Facts(headlines)]);
    document.sections.insert(1, Section { title, blocks });
    Ok(match format {
        Format::Json => escape::pretty_json(&report)?,
        Format::Markdown => markdown::render(&document),
        _ => text::render(&document, settings.screen),
    })
}

/// A few lines on the recording in `dir`, made to fit stderr: its totals, findings and top source
/// lines, why any process was not traced, and what was lost.
pub fn summary(dir: &Path) -> Result<String, Error> {
    let source = Source::open(&[dir.into()], &Selection::default())?;
    let analysis = Analysis::new(source.with_progress(show_progress), &[])?;
    let title = analysis.source().title();
    let document = sections::summary(&Report::new(&analysis, View::Default, 0), title);
    let text = text::render(&document, Screen::of(Some(io::stderr())));
    Ok(format!(
        "{text}\nFor the rest: gpufl report {}\n",
        escape::shell(title)
    ))
}
