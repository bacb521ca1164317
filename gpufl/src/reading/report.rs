//! `gpufl report`.

use std::path::PathBuf;
use std::process::ExitCode;

use gpufl_query::View;
use gpufl_report::report::{self, Format, Settings};

use super::flags::{Choices, Scope, VIEWS, one_of};
use super::output::{Output, flatten};

const EXAMPLES: &str = "\
Examples:
  gpufl report run1
  gpufl report run1 -o report.html --source .
  gpufl report run1 --since +30s --range forward
  gpufl report /var/lib/gpufl --since 10m --group-by rank";

const FORMATS: Choices<Format> = &[
    ("text", Format::Text, ""),
    ("markdown", Format::Markdown, ""),
    ("json", Format::Json, ""),
    ("html", Format::Html, ""),
];

/// Say where the GPU's time went, why it was idle, and what to change
#[derive(clap::Args)]
#[command(before_help = EXAMPLES)]
pub struct Report {
    /// Recordings, stores or s3:// URLs, read as one
    #[arg(required = true, value_name = "DIR")]
    dirs: Vec<PathBuf>,
    /// What to write. The HTML is one file that needs no network [default: by the name after -o, else text]
    #[arg(long, value_parser = one_of(FORMATS))]
    format: Option<Format>,
    #[command(flatten)]
    output: Output,
    /// Rows in each table, and stacks in JSON [default: 10, or 100 in JSON]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    top: Option<u32>,
    /// Which frames stacks show
    #[arg(long, value_parser = one_of(VIEWS), default_value = "default", value_name = "VIEW")]
    frames: View,
    /// Show the program's source files from this folder in the HTML. Whoever gets the page can read them
    #[arg(long, value_name = "DIR")]
    source: Option<PathBuf>,
    #[command(flatten)]
    scope: Scope,
}

impl Report {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let format = self.output.format(self.format, FORMATS)?;
        let source = self.scope.open(&self.dirs)?;
        let settings = Settings {
            format: format.unwrap_or(Format::Text),
            rows: self.top.map(|rows| rows as usize),
            frames: self.frames,
            group_by: self.scope.group_by,
            source: self.source,
            screen: self.output.screen(),
        };
        let text = report::render(source, &settings).map_err(flatten)?;
        self.output.write_text(&text)?;
        Ok(ExitCode::SUCCESS)
    }
}
