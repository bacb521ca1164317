//! The subcommands that read recordings. None needs root or a GPU.

mod diff;
mod export;
pub(crate) mod output;
mod report;
mod top;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use gpufl_store::ProfileType;

pub use self::diff::Diff;
pub use self::export::Export;
pub use self::report::Report;
pub use self::top::Top;
use crate::source::Source;
use crate::words::escape::plain;
use crate::{Error, Selection};

/// A subcommand that reads recordings.
#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Say where the GPU's time went, why it was idle, and what to change
    Report(Report),
    /// Write a recording in another tool's format
    Export(Export),
    /// Say what changed between two recordings, or two selections from one store
    Diff(Diff),
    /// Watch a running agent or recording, by GPU, process, kernel and source line
    Top(Top),
}

impl Command {
    /// Runs it, and gives the process's exit status.
    pub fn run(self) -> Result<ExitCode, Error> {
        match self {
            Self::Report(command) => command.run(),
            Self::Export(command) => command.run(),
            Self::Diff(command) => command.run(),
            Self::Top(command) => command.run(),
        }
    }
}

/// What every reader takes.
#[derive(Clone, Debug, clap::Args)]
#[command(about = None, long_about = None)]
struct Scope {
    /// Keep the values of these labels apart: host, rank, gpu_uuid, pid, range or any other
    #[arg(long, value_name = "LABEL", value_delimiter = ',')]
    group_by: Vec<String>,
    #[command(flatten)]
    selection: Selection,
}

impl Scope {
    fn open(&self, dirs: &[PathBuf]) -> Result<Source, Error> {
        let mut source = Source::open(dirs, &self.selection)?;
        source.check_keys(&self.group_by)?;
        source.shows_progress = true;
        Ok(source)
    }
}

fn profile_types() -> impl TypedValueParser<Value = ProfileType> {
    let names = PossibleValuesParser::new(ProfileType::ALL.iter().map(|kind| kind.name()));
    names.try_map(|name| ProfileType::from_name(&name).ok_or("unknown profile type"))
}

/// Refuses a profile that the selection cannot apply to.
fn check_profile(source: &Source, kind: ProfileType) -> Result<(), Error> {
    let on_cpu = matches!(
        kind,
        ProfileType::CpuTime | ProfileType::SyncWait | ProfileType::AllocBytes
    );
    if on_cpu && source.selects_by_gpu() {
        return Err(Error::Usage(format!(
            "{kind} belongs to no kernel or GPU: filter it by --pid, --range or a process's label"
        )));
    }
    Ok(())
}

fn warn(messages: impl IntoIterator<Item = String>) {
    for message in messages {
        let _ = writeln!(io::stderr(), "gpufl: {}", plain(&message));
    }
}
