//! `gpufl report`.

use std::path::PathBuf;
use std::process::ExitCode;

use super::Scope;
use super::output::Output;
use crate::analysis::Analysis;
use crate::outline::recording::untraced;
use crate::outline::{headlines, outline};
use crate::render::document::{Block, Section};
use crate::render::page::{self, PageData};
use crate::render::{markdown, text};
use crate::{Error, View};

const EXAMPLES: &str = "\
Examples:
  gpufl report run1
  gpufl report run1 -o report.html
  gpufl report run1 --since +30s --range forward
  gpufl report /var/lib/gpufl --since 10m --group-by rank";

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    Text,
    Markdown,
    Json,
    Html,
}

/// Say where the GPU's time went, why it was idle, and what to change
#[derive(Debug, clap::Args)]
#[command(before_help = EXAMPLES)]
pub struct Report {
    /// Recordings or stores, read as one
    #[arg(required = true, value_name = "DIR")]
    dirs: Vec<PathBuf>,
    /// What to write. The HTML is one file that needs no network [default: by the name after -o, else text]
    #[arg(long, value_enum)]
    format: Option<Format>,
    #[command(flatten)]
    output: Output,
    /// Rows in each table, and stacks in JSON [default: 10, or 100 in HTML and JSON]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    top: Option<u32>,
    /// Which frames stacks show
    #[arg(long, value_enum, default_value = "default", value_name = "VIEW")]
    frames: View,
    #[command(flatten)]
    scope: Scope,
}

impl Report {
    /// Writes the report.
    pub fn run(self) -> Result<ExitCode, Error> {
        let format = self.output.format(self.format)?.unwrap_or(Format::Text);
        let analysis = Analysis::new(self.scope.open(&self.dirs)?, &self.scope.group_by)?;
        let source = &analysis.source;
        let roomy = matches!(format, Format::Html | Format::Json);
        let rows = self.top.unwrap_or(if roomy { 100 } else { 10 }) as usize;
        let report = analysis.report(self.frames, rows);
        // An empty report is the answer where its coverage says why nothing was traced.
        let explains_itself = report.filters.is_empty() || !untraced(&report, 1).is_empty();
        if analysis.is_empty() && !explains_itself {
            return Err(source.nothing_selected("events"));
        }

        let mut document = outline(&report, &source.title, rows);
        if format != Format::Html {
            let blocks = vec![Block::Facts(headlines(&report))];
            document.sections.insert(
                1,
                Section {
                    title: "Summary".into(),
                    blocks,
                },
            );
        }
        match format {
            Format::Text => self
                .output
                .write_text(&text::render(&document, self.output.screen())),
            Format::Markdown => self.output.write_text(&markdown::render(&document)),
            Format::Json => self.output.write_json(&report),
            Format::Html => {
                let data = PageData::new(&analysis, &report, self.frames);
                self.output
                    .write_text(&page::render(&document, &headlines(&report), &data)?)
            }
        }?;
        Ok(ExitCode::SUCCESS)
    }
}
