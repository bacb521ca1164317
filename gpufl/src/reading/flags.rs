//! The flags and values that the reading commands share.

use std::path::PathBuf;

use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use gpufl_query::{Match, Moment, Query, Selection, Source, View};
use gpufl_store::ProfileType;
use regex::Regex;

use super::stores::Stores;

/// The values that a flag takes: each one's name, its meaning, and its help, which may be empty.
pub type Choices<T> = &'static [(&'static str, T, &'static str)];

pub const VIEWS: Choices<View> = &[
    (
        "default",
        View::Default,
        "Python and native frames, without the interpreter's own",
    ),
    ("python", View::Python, "Python frames"),
    (
        "native",
        View::Native,
        "Native frames, without the interpreter's own",
    ),
    ("all", View::All, "Everything"),
];

pub fn choose<T: Copy>(choices: Choices<T>, name: &str) -> Option<T> {
    let choice = choices.iter().find(|choice| choice.0 == name)?;
    Some(choice.1)
}

pub fn one_of<T: Copy + Send + Sync>(choices: Choices<T>) -> impl TypedValueParser<Value = T> {
    let values = choices
        .iter()
        .map(|&(name, _, help)| PossibleValue::new(name).help((!help.is_empty()).then_some(help)));
    PossibleValuesParser::new(values)
        .try_map(move |name| choose(choices, &name).ok_or("unknown value"))
}

pub fn profile_types() -> impl TypedValueParser<Value = ProfileType> {
    let names = PossibleValuesParser::new(ProfileType::ALL.iter().map(|kind| kind.name()));
    names.try_map(|name| ProfileType::from_name(&name).ok_or("unknown profile type"))
}

/// Which events to read, and how to group them.
#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub struct Scope {
    /// Keep the values of these labels apart: host, rank, gpu_uuid, pid, range or any other
    #[arg(long, value_name = "LABEL", value_delimiter = ',')]
    pub group_by: Vec<String>,
    #[command(flatten)]
    filters: Filters,
    #[command(flatten)]
    pub stores: Stores,
}

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Filters", about = None, long_about = None)]
struct Filters {
    /// Only what began from this time on: 10m (ago), +60s (after the recording's start), 14:30,
    /// a local date and time, or RFC 3339
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    since: Option<Moment>,
    /// Only what began before this time
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    until: Option<Moment>,
    /// Only these processes
    #[arg(long = "pid", value_name = "PID", value_delimiter = ',')]
    pids: Vec<u32>,
    /// Only GPU operations whose demangled name matches
    #[arg(long, value_name = "REGEX")]
    kernel: Option<Regex>,
    /// Only what was called inside this NVTX range: NAME, NAME@DOMAIN or "OUTER > INNER"
    #[arg(long, value_name = "NAME")]
    range: Option<String>,
    /// Only where a label has a value (KEY=VALUE) or has not (KEY!=VALUE); may be repeated
    #[arg(long = "match", value_name = "KEY=VALUE")]
    matches: Vec<Match>,
}

impl Scope {
    pub fn selection(&self) -> Selection {
        let Filters {
            since,
            until,
            pids,
            kernel,
            range,
            matches,
        } = self.filters.clone();
        Selection {
            since,
            until,
            pids,
            kernel,
            range,
            matches,
        }
    }

    pub fn query(&self, profile_type: ProfileType, frames: View) -> Query {
        Query {
            profile_type,
            selection: self.selection(),
            frames,
            group_by: self.group_by.clone(),
        }
    }

    pub fn open(&self, dirs: &[PathBuf]) -> anyhow::Result<Source> {
        let source = Source::new(&self.stores.open(dirs)?, &self.selection())?;
        source.check_labels(&self.group_by)?;
        Ok(source.with_progress(gpufl_report::show_progress))
    }
}
