//! `gpufl diff`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::bail;
use gpufl_query::diff::{Marker, Per, SideFilters};
use gpufl_query::{Error, Match, Moment, View, units};
use gpufl_report::diff::{self, Format, Settings};
use gpufl_store::ProfileType;
use regex::Regex;

use super::flags::{Choices, Scope, VIEWS, one_of, profile_types};
use super::output::{Output, warn};

/// Errors exit with 1, and wrong options with 2.
const THRESHOLD_EXCEEDED: u8 = 3;

const EXAMPLES: &str = "\
Examples:
  gpufl diff before after
  gpufl diff before after --step-range step --threshold 5
  gpufl diff before after -o diff.html
  gpufl diff before after --format flamegraph -o diff.svg
  gpufl diff /var/lib/gpufl --since 2h --split 14:30
  gpufl diff run1 --a-match 'rank!=3' --b-match rank=3";

const FORMATS: Choices<Format> = &[
    ("text", Format::Text, ""),
    ("markdown", Format::Markdown, ""),
    ("json", Format::Json, ""),
    ("html", Format::Html, ""),
    ("flamegraph", Format::Flamegraph, ""),
];

const BASES: Choices<Per> = &[
    (
        "call",
        Per::Call,
        "Each kernel against its own earlier mean",
    ),
    (
        "second",
        Per::Second,
        "Each second that a process was traced, from its first event to its last",
    ),
    ("step", Per::Step, "Each step of the steady state"),
    (
        "process",
        Per::Process,
        "Each process that has selected work",
    ),
    ("total", Per::Total, "Nothing: the sums as they are"),
];

/// Say what changed between two recordings, or two selections from one store
#[derive(clap::Args)]
#[command(before_help = EXAMPLES)]
pub struct Diff {
    /// The recording, store or s3:// URL to compare with
    a: PathBuf,
    /// The one to judge [default: A, under other filters]
    b: Option<PathBuf>,
    /// What to divide by [default: step where steps are named or found, else total]
    #[arg(long, value_parser = one_of(BASES))]
    per: Option<Per>,
    /// Count a step for each NVTX range of this name
    #[arg(long, value_name = "NAME", conflicts_with = "step_kernel")]
    step_range: Option<String>,
    /// Count a step for each kernel that matches
    #[arg(long, value_name = "REGEX")]
    step_kernel: Option<Regex>,
    /// Exit with status 3 if B is more than this many percent above A, and with 1 if they are too
    /// incomplete to tell
    #[arg(long, value_name = "PERCENT", value_parser = percentage)]
    threshold: Option<f64>,
    /// What to compare
    #[arg(long = "type", value_name = "TYPE", value_parser = profile_types(), default_value = "gpu-time")]
    profile_type: ProfileType,
    /// What to write [default: by the name after -o, else text]
    #[arg(long, value_parser = one_of(FORMATS))]
    format: Option<Format>,
    #[command(flatten)]
    output: Output,
    /// Rows in each table
    #[arg(long, value_name = "N", default_value_t = 15, value_parser = clap::value_parser!(u32).range(1..))]
    top: u32,
    /// Which frames name functions, and show in the flame graph
    #[arg(long, value_parser = one_of(VIEWS), default_value = "default", value_name = "VIEW")]
    frames: View,
    #[command(flatten)]
    scope: Scope,
    #[command(flatten)]
    sides: Sides,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Filters for one side", about = None, long_about = None)]
struct Sides {
    /// A is what came before this time, and B the rest
    #[arg(long, value_name = "TIME", allow_hyphen_values = true, conflicts_with_all = ["a_until", "b_since"])]
    split: Option<Moment>,
    /// --since for A
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    a_since: Option<Moment>,
    /// --until for A
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    a_until: Option<Moment>,
    /// --match for A
    #[arg(long, value_name = "KEY=VALUE")]
    a_match: Vec<Match>,
    /// --since for B
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    b_since: Option<Moment>,
    /// --until for B
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    b_until: Option<Moment>,
    /// --match for B
    #[arg(long, value_name = "KEY=VALUE")]
    b_match: Vec<Match>,
}

fn percentage(text: &str) -> Result<f64, &'static str> {
    let number = text.trim_end_matches('%').parse().ok();
    number
        .filter(|number: &f64| number.is_finite() && *number >= 0.0)
        .ok_or("expected a percentage, such as 5")
}

impl Sides {
    fn filters(self) -> [SideFilters; 2] {
        [
            SideFilters {
                since: self.a_since,
                until: self.a_until.or(self.split),
                matches: self.a_match,
            },
            SideFilters {
                since: self.b_since.or(self.split),
                until: self.b_until,
                matches: self.b_match,
            },
        ]
    }
}

impl Diff {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let step = (self.step_range.map(Marker::Range)).or(self.step_kernel.map(Marker::Kernel));
        if step.is_some() && self.per.is_some_and(|per| per != Per::Step) {
            bail!(Error::Usage(
                "--step-range and --step-kernel go with no --per but step".into()
            ));
        }
        let filters = self.sides.filters();
        if self.b.is_none() && filters[0] == filters[1] {
            bail!(Error::Usage(
                "there is nothing to compare with: name a second recording, or choose two parts of this one by --split TIME or by --a-match and --b-match".into(),
            ));
        }
        let format = self.output.format(self.format, FORMATS)?;
        let open = |location| self.scope.stores.open(std::slice::from_ref(location));
        let sides = gpufl_query::diff::Diff {
            stores: [open(&self.a)?, open(self.b.as_ref().unwrap_or(&self.a))?],
            filters,
            query: self.scope.query(self.profile_type, self.frames),
            per: self.per,
            step,
        };
        let comparison = sides.compare(gpufl_report::show_progress, warn)?;
        let settings = Settings {
            format: format.unwrap_or(Format::Text),
            rows: self.top as usize,
            frames: self.frames,
            group_by: self.scope.group_by,
            screen: self.output.screen(),
        };
        self.output
            .write(|out| Ok(diff::write(&comparison, &settings, out)?))?;
        if let Some(limit) = self.threshold
            && comparison.exceeds(limit)?
        {
            let (change, per) = (units::change(comparison.change), comparison.per.phrase());
            warn(&format!("{change} {per} exceeds the threshold of {limit}%"));
            return Ok(THRESHOLD_EXCEEDED.into());
        }
        Ok(ExitCode::SUCCESS)
    }
}
