//! `gpufl export`.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use gpufl_store::{ProfileType, Table};

use super::output::Output;
use super::{Scope, check_profile, profile_types, warn};
use crate::export::{ndjson, perfetto};
use crate::render::flamegraph::Folded;
use crate::render::path::Naming;
use crate::source::Source;
use crate::{Error, Profile, Query, View, profile};

const EXAMPLES: &str = "\
Examples:
  gpufl export run1 --format flamegraph -o flame.svg
  gpufl export run1 --format flamegraph --type gpu-idle --frames python -o idle.svg
  gpufl export run1 --format folded --group-by range
  gpufl export run1 --format pprof --type sync-wait -o waits.pb.gz
  gpufl export run1 --format perfetto --since +30s --until +35s -o run1.pftrace
  gpufl export run1 --format ndjson --table kernels --kernel gemm";

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    /// One line for each stack, with its value
    Folded,
    /// An interactive SVG
    Flamegraph,
    /// A gzipped profile for `go tool pprof` and its kin
    Pprof,
    /// A timeline for ui.perfetto.dev
    Perfetto,
    /// One JSON object for each stored row
    Ndjson,
}

/// Write a recording in another tool's format
#[derive(Debug, clap::Args)]
#[command(before_help = EXAMPLES)]
pub struct Export {
    /// Recordings or stores, read as one
    #[arg(required = true, value_name = "DIR")]
    dirs: Vec<PathBuf>,
    /// What to write [default: by the name after -o]
    #[arg(long, value_enum, required_unless_present = "output")]
    format: Option<Format>,
    #[command(flatten)]
    output: Output,
    /// What a profile measures [default: gpu-time]
    #[arg(long = "type", value_name = "TYPE", value_parser = profile_types())]
    profile_type: Option<ProfileType>,
    /// The tables that ndjson holds [default: all, with aggregates only where raw events are missing]
    #[arg(long = "table", value_name = "TABLE", value_delimiter = ',', value_parser = tables())]
    tables: Vec<Table>,
    /// Which frames stacks show
    #[arg(long, value_enum, default_value = "default", value_name = "VIEW")]
    frames: View,
    #[command(flatten)]
    scope: Scope,
}

fn tables() -> impl TypedValueParser<Value = Table> {
    let names = PossibleValuesParser::new(Table::ALL.iter().map(|table| table.name()));
    names.try_map(|name| Table::from_name(&name).ok_or("unknown table"))
}

fn some_events(source: &Source, written: u64) -> Result<(), Error> {
    if written == 0 {
        Err(source.nothing_selected("events"))
    } else {
        Ok(())
    }
}

impl Export {
    /// Writes the export.
    pub fn run(self) -> Result<ExitCode, Error> {
        let format = self.output.format(self.format)?.ok_or_else(|| {
            Error::Usage("the file's name stands for no format: add --format".into())
        })?;
        if self.profile_type.is_some() && matches!(format, Format::Perfetto | Format::Ndjson) {
            return Err(Error::Usage(
                "perfetto and ndjson hold every kind of event: leave out --type".into(),
            ));
        }
        if !self.tables.is_empty() && format != Format::Ndjson {
            return Err(Error::Usage("--table goes with --format ndjson".into()));
        }
        let mut source = self.scope.open(&self.dirs)?;
        let group_by = &self.scope.group_by;
        match format {
            Format::Folded => {
                let folded = Folded::of(&self.profile(&mut source)?, group_by, Naming::Full);
                self.output.write(|out| Ok(folded.write_text(out)?))
            }
            Format::Flamegraph => {
                let profile = self.profile(&mut source)?;
                let (kind, folded) = (
                    profile.profile_type,
                    Folded::of(&profile, group_by, Naming::Short),
                );
                let subtitle = source.describe();
                self.output
                    .write(|out| Ok(folded.write_svg(kind.name(), &subtitle, kind.unit(), out)?))
            }
            Format::Pprof => {
                self.output.check_binary("pprof", "profile.pb.gz")?;
                let profile = self.profile(&mut source)?;
                self.output
                    .write(|out| Ok(crate::export::pprof::write(&profile, out)?))
            }
            Format::Perfetto => {
                self.output.check_binary("perfetto", "trace.pftrace")?;
                if source.lacks_raw_events()? {
                    warn(["some raw events have expired or were left out, and a timeline cannot be drawn from aggregates".into()]);
                }
                self.output
                    .write(|out| some_events(&source, perfetto::write(&source, group_by, out)?))
            }
            Format::Ndjson => self.output.write(|out| {
                some_events(
                    &source,
                    ndjson::write(&source, &self.tables, group_by, out)?,
                )
            }),
        }?;
        warn(source.damage_notes());
        Ok(ExitCode::SUCCESS)
    }

    /// The profile that the options ask for, which has at least one sample.
    fn profile(&self, source: &mut Source) -> Result<Profile, Error> {
        let kind = self.profile_type.unwrap_or(ProfileType::GpuTime);
        check_profile(source, kind)?;
        let query = Query {
            frames: self.frames,
            group_by: self.scope.group_by.clone(),
            ..Query::new(kind)
        };
        let profile = profile::read(source, &query)?;
        if profile.samples.is_empty() {
            return Err(source.nothing_selected(kind.name()));
        }
        Ok(profile)
    }
}
