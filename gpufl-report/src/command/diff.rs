//! `gpufl diff`.

use std::path::PathBuf;
use std::process::ExitCode;
use std::slice;

use gpufl_store::ProfileType;
use regex::Regex;

use super::output::Output;
use super::{Scope, check_profile, profile_types, warn};
use crate::diff::outline::outline;
use crate::diff::side::{Side, Step};
use crate::diff::{Per, compare, flame};
use crate::render::{markdown, text};
use crate::words::units::change;
use crate::{Error, Match, Moment, Query, View};

/// Errors exit with 1, and wrong options with 2.
const THRESHOLD_EXCEEDED: u8 = 3;

const EXAMPLES: &str = "\
Examples:
  gpufl diff before after
  gpufl diff before after --step-range step --threshold 5
  gpufl diff before after --format flamegraph -o diff.svg
  gpufl diff /var/lib/gpufl --since 2h --split 14:30
  gpufl diff run1 --a-match 'rank!=3' --b-match rank=3";

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    Text,
    Markdown,
    Json,
    Flamegraph,
}

/// Say what changed between two recordings, or two selections from one store
#[derive(Debug, clap::Args)]
#[command(before_help = EXAMPLES)]
pub struct Diff {
    /// The recording or store to compare with
    a: PathBuf,
    /// The one to judge [default: A, under other filters]
    b: Option<PathBuf>,
    /// What to divide by [default: step if one is named, else call]
    #[arg(long, value_enum)]
    per: Option<Per>,
    /// Count a step for each NVTX range of this name
    #[arg(long, value_name = "NAME", conflicts_with = "step_kernel")]
    step_range: Option<String>,
    /// Count a step for each kernel that matches
    #[arg(long, value_name = "REGEX")]
    step_kernel: Option<Regex>,
    /// Exit with status 3 if B is more than this many percent above A
    #[arg(long, value_name = "PERCENT", value_parser = percentage)]
    threshold: Option<f64>,
    /// What to compare
    #[arg(long = "type", value_name = "TYPE", value_parser = profile_types(), default_value = "gpu-time")]
    profile_type: ProfileType,
    /// What to write
    #[arg(long, value_enum, default_value = "text")]
    format: Format,
    #[command(flatten)]
    output: Output,
    /// Rows in each table
    #[arg(long, value_name = "N", default_value_t = 15, value_parser = clap::value_parser!(u32).range(1..))]
    top: u32,
    /// Which frames name functions, and show in the flame graph
    #[arg(long, value_enum, default_value = "default", value_name = "VIEW")]
    frames: View,
    #[command(flatten)]
    scope: Scope,
    #[command(flatten)]
    sides: Sides,
}

#[derive(Debug, clap::Args)]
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

impl Diff {
    /// Writes the comparison. The status is 3 if it exceeds the threshold.
    pub fn run(self) -> Result<ExitCode, Error> {
        let step = self
            .step_range
            .clone()
            .map(Step::Range)
            .or(self.step_kernel.clone().map(Step::Kernel));
        let per = self
            .per
            .unwrap_or(if step.is_some() { Per::Step } else { Per::Call });
        if (per == Per::Step) != step.is_some() {
            return Err(Error::Usage("--per step goes with --step-range NAME or --step-kernel REGEX, and no other --per does".into()));
        }
        let Sides {
            split,
            a_since,
            a_until,
            ref a_match,
            b_since,
            b_until,
            ref b_match,
        } = self.sides;
        let own = [
            (a_since, a_until.or(split), a_match),
            (b_since.or(split), b_until, b_match),
        ];
        if self.b.is_none() && own[0] == own[1] {
            return Err(Error::Usage(
                "there is nothing to compare with: name a second recording, or choose two parts of this one by --split TIME or by --a-match and --b-match".into(),
            ));
        }
        let a = self.side(&self.a, own[0], step.as_ref())?;
        let b = self.side(self.b.as_ref().unwrap_or(&self.a), own[1], step.as_ref())?;

        let comparison = compare(&a, &b, per);
        let document = outline(&comparison, self.top as usize);
        match self.format {
            Format::Text => self
                .output
                .write_text(&text::render(&document, self.output.screen())),
            Format::Markdown => self.output.write_text(&markdown::render(&document)),
            Format::Json => self.output.write_json(&comparison),
            Format::Flamegraph => self.output.write(|out| {
                let subtitle = format!(
                    "A: {}. B: {}. Widths are B's. Red grew, and blue shrank.",
                    a.selection, b.selection
                );
                let folded = flame::folded([&a, &b], per, &self.scope.group_by);
                Ok(folded.write_svg(&document.title, &subtitle, comparison.unit, out)?)
            }),
        }?;
        // The margin keeps rounding from failing two sides that are the same.
        match self
            .threshold
            .filter(|percent| comparison.change > percent / 100.0 + 1e-9)
        {
            Some(percent) => {
                warn([format!(
                    "{} per {} exceeds the threshold of {percent}%",
                    change(comparison.change),
                    per.name()
                )]);
                Ok(THRESHOLD_EXCEEDED.into())
            }
            None => Ok(ExitCode::SUCCESS),
        }
    }

    fn side(
        &self,
        dir: &PathBuf,
        (since, until, matches): (Option<Moment>, Option<Moment>, &Vec<Match>),
        step: Option<&Step>,
    ) -> Result<Side, Error> {
        let mut scope = self.scope.clone();
        scope.selection.since = since.or(scope.selection.since);
        scope.selection.until = until.or(scope.selection.until);
        scope.selection.matches.extend(matches.iter().cloned());
        let mut source = scope.open(slice::from_ref(dir))?;
        check_profile(&source, self.profile_type)?;
        let query = Query {
            frames: self.frames,
            group_by: scope.group_by,
            ..Query::new(self.profile_type)
        };
        let side = Side::read(&mut source, &query, step)?;
        warn(source.skipped());
        Ok(side)
    }
}
