//! Renders a report.

use std::io;
use std::path::{Path, PathBuf};

use gpufl_query::report::Report;
use gpufl_query::{Analysis, Selection, Source, View};

use crate::document::{Block, Section};
use crate::html::{PageData, SourceFolder};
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
    /// One file, with a timeline, flame graphs and details, that needs no network.
    Html,
}

/// What a report shows, and how.
#[derive(Clone, Debug)]
pub struct Settings {
    /// What it is written as.
    pub format: Format,
    /// The most rows in each table. Without it, they are 10, or 100 in JSON. In HTML, a table opens to more.
    pub rows: Option<usize>,
    /// Which frames stacks show.
    pub frames: View,
    /// The labels whose values are kept apart.
    pub group_by: Vec<String>,
    /// The folder whose source files HTML shows.
    pub source: Option<PathBuf>,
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
        Format::Text | Format::Markdown | Format::Html => 10,
        Format::Json => 100,
    });
    let folder = settings.source.as_deref();
    let folder = folder.map(|dir| source_folder(dir, format)).transpose()?;
    let mut analysis = Analysis::new(source, group_by)?;
    let report = Report::checked(&analysis, frames, rows)?;
    let headlines = sections::headlines(&report);
    let title = analysis.source().title();
    if format == Format::Html {
        let mut document = sections::report(&report, title, html::rows_to_hold(rows));
        if let Some(idle) =
            (document.sections.iter_mut()).find(|it| it.title == sections::IDLE_TIME)
        {
            idle.blocks.push(sections::program::idle_causes(&report));
        }
        let data = html::HAS_SCRIPT.then(|| {
            PageData::of_report(&mut analysis, &report, frames, group_by, folder.as_ref())
        });
        return Ok(html::render(
            &document,
            &headlines,
            rows,
            data.transpose()?,
        )?);
    }
    let mut document = sections::report(&report, title, rows);
    // The page shows the headlines as tiles. Here they follow the findings.
    let (title, blocks) = ("Summary".into(), vec![Block::Facts(headlines)]);
    document.sections.insert(1, Section { title, blocks });
    Ok(match format {
        Format::Json => escape::pretty_json(&report)?,
        Format::Markdown => markdown::render(&document),
        _ => text::render(&document, settings.screen),
    })
}

fn source_folder(dir: &Path, format: Format) -> Result<SourceFolder, gpufl_query::Error> {
    let folder = if format != Format::Html {
        Err("only HTML shows source files: add -o report.html".into())
    } else if !html::HAS_SCRIPT {
        Err("this gpufl cannot show source files: build it with --features page".into())
    } else {
        SourceFolder::open(dir)
            .map_err(|error| format!("{error}: name the folder that holds the program's code"))
    };
    folder.map_err(|why| gpufl_query::Error::Usage(format!("--source {}: {why}", dir.display())))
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
