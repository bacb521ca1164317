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
use crate::diff::{Comparison, Per, compare, flame};
use crate::render::{markdown, text};
use crate::source::Source;
use crate::words::units::{change, percent};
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
    /// What to divide by [default: step where steps are named or found, else total]
    #[arg(long, value_enum)]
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
    #[arg(long, value_enum)]
    format: Option<Format>,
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
        let mut step = self
            .step_range
            .clone()
            .map(Step::Range)
            .or(self.step_kernel.clone().map(Step::Kernel));
        if step.is_some() && self.per.is_some_and(|per| per != Per::Step) {
            return Err(Error::Usage(
                "--step-range and --step-kernel go with no --per but step".into(),
            ));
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
        let format = self.output.format(self.format)?.unwrap_or(Format::Text);
        let (mut a_source, mut a) = self.side(&self.a, own[0])?;
        let (mut b_source, mut b) = self.side(self.b.as_ref().unwrap_or(&self.a), own[1])?;
        if step.is_none() && self.per.is_none_or(|per| per == Per::Step) {
            let in_b = b.step_ranges(&mut b_source)?;
            let mut in_a = a.step_ranges(&mut a_source)?.into_iter();
            step = in_a.find(|name| in_b.contains(name)).map(Step::Range);
        }
        for (source, side) in [(&mut a_source, &mut a), (&mut b_source, &mut b)] {
            if let Some(step) = &step {
                side.count_steps(source, step)?;
            }
            let notes = source.damage_notes().into_iter().chain(side.missing.note());
            warn(notes.map(|note| format!("{}: {note}", side.selection)));
        }

        let [(a_since, a_until, _), (b_since, b_until, _)] = own;
        let compare_per = |per| compare(&a, &b, per);
        let comparison = match self.per {
            _ if step.is_some() => compare_per(Per::Step),
            Some(Per::Step) => {
                return Err(Error::Usage(
                    "found no steps: name them by --step-range NAME or --step-kernel REGEX".into(),
                ));
            }
            Some(per) => compare_per(per),
            // The totals of two stretches of time depend on where they were cut. More calls show per
            // second, and slower ones per call.
            None if (a_since, a_until) != (b_since, b_until) => {
                let [second, call] = [Per::Second, Per::Call].map(compare_per);
                if call.change > second.change {
                    call
                } else {
                    second
                }
            }
            None if a_match != b_match => compare_per(Per::Process),
            None => compare_per(Per::Total),
        };
        let document = outline(&comparison, self.top as usize);
        match format {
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
                let folded = flame::folded([&a, &b], comparison.per, &self.scope.group_by);
                Ok(folded.write_svg(&document.title, &subtitle, comparison.unit, out)?)
            }),
        }?;
        let Some(limit) = self.threshold else {
            return Ok(ExitCode::SUCCESS);
        };
        for source in [a_source, b_source] {
            let fault = match source.cut_short_at {
                _ if source.is_damaged() => "has missing or damaged files",
                Some(_) => "was cut short",
                None => continue,
            };
            return Err(Error::Incomplete(format!("{} {fault}", source.title)));
        }
        judge(&comparison, limit)
    }

    fn side(
        &self,
        dir: &PathBuf,
        (since, until, matches): (Option<Moment>, Option<Moment>, &Vec<Match>),
    ) -> Result<(Source, Side), Error> {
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
        let side = Side::read(&mut source, &query)?;
        Ok((source, side))
    }
}

/// The status for a threshold of `limit` percent.
fn judge(comparison: &Comparison, limit: f64) -> Result<ExitCode, Error> {
    let Comparison { a, b, per, .. } = *comparison;
    let too_much_lost = |side: &Side| {
        let share = percent(side.lost_share);
        Error::Incomplete(format!(
            "{} lost {share} of its GPU operations",
            side.selection
        ))
    };
    if let Some(side) = [a, b].into_iter().find(|side| side.lost_share > 0.5) {
        return Err(too_much_lost(side));
    }
    // The margin keeps rounding from failing two sides that are the same.
    let exceeds = |change: f64| change > limit / 100.0 + 1e-9;
    if exceeds(comparison.change) {
        let (change, per) = (change(comparison.change), per.phrase());
        warn([format!("{change} {per} exceeds the threshold of {limit}%")]);
        return Ok(THRESHOLD_EXCEEDED.into());
    }
    // What B lost makes it look cheaper, except per call.
    let with_lost_work = (1.0 + comparison.change) * (1.0 - a.lost_share) / (1.0 - b.lost_share);
    if per != Per::Call && exceeds(with_lost_work - 1.0) {
        return Err(too_much_lost(b));
    }
    Ok(ExitCode::SUCCESS)
}
