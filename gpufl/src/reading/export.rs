//! `gpufl export`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::bail;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use gpufl_query::{Error, View};
use gpufl_report::export::{self, Format, Settings};
use gpufl_store::{ProfileType, Table};

use super::flags::{Choices, Scope, VIEWS, one_of, profile_types};
use super::output::{Output, warn};

const EXAMPLES: &str = "\
Examples:
  gpufl export run1 --format flamegraph -o flame.svg
  gpufl export run1 --format flamegraph --type gpu-idle --frames python -o idle.svg
  gpufl export run1 --format folded --group-by range
  gpufl export run1 --format pprof --type sync-wait -o waits.pb.gz
  gpufl export run1 --format perfetto --since +30s --until +35s -o run1.pftrace
  gpufl export run1 --format ndjson --table kernels --kernel gemm";

const FORMATS: Choices<Format> = &[
    (
        "folded",
        Format::Folded,
        "One line for each stack, with its value",
    ),
    ("flamegraph", Format::Flamegraph, "An interactive SVG"),
    (
        "pprof",
        Format::Pprof,
        "A gzipped profile for `go tool pprof` and its kin",
    ),
    (
        "perfetto",
        Format::Perfetto,
        "A timeline for ui.perfetto.dev",
    ),
    (
        "ndjson",
        Format::Ndjson,
        "One JSON object for each stored row",
    ),
    ("arrow", Format::Arrow, "One table, as an Arrow IPC stream"),
];

/// Write a recording in another tool's format
#[derive(clap::Args)]
#[command(before_help = EXAMPLES)]
pub struct Export {
    /// Recordings, stores or s3:// URLs, read as one
    #[arg(required = true, value_name = "DIR")]
    dirs: Vec<PathBuf>,
    /// What to write [default: by the name after -o]
    #[arg(long, value_parser = one_of(FORMATS), required_unless_present = "output")]
    format: Option<Format>,
    #[command(flatten)]
    output: Output,
    /// What a profile measures [default: gpu-time]
    #[arg(long = "type", value_name = "TYPE", value_parser = profile_types())]
    profile_type: Option<ProfileType>,
    /// The table that arrow holds, or those of ndjson [default: all, with aggregates only where raw events are missing]
    #[arg(long = "table", value_name = "TABLE", value_delimiter = ',', value_parser = tables())]
    tables: Vec<Table>,
    /// Which frames stacks show
    #[arg(long, value_parser = one_of(VIEWS), default_value = "default", value_name = "VIEW")]
    frames: View,
    #[command(flatten)]
    scope: Scope,
}

fn tables() -> impl TypedValueParser<Value = Table> {
    let names = PossibleValuesParser::new(Table::ALL.iter().map(|table| table.name()));
    names.try_map(|name| Table::from_name(&name).ok_or("unknown table"))
}

impl Export {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let Some(format) = self.output.format(self.format, FORMATS)? else {
            bail!(Error::Usage(
                "the file's name stands for no format: add --format".into()
            ));
        };
        let has_tables = matches!(format, Format::Ndjson | Format::Arrow);
        if self.profile_type.is_some() && (has_tables || format == Format::Perfetto) {
            bail!(Error::Usage(
                "perfetto, ndjson and arrow hold single events: leave out --type".into()
            ));
        }
        if !self.tables.is_empty() && !has_tables {
            bail!(Error::Usage(
                "--table goes with --format ndjson or arrow".into()
            ));
        }
        let mut source = self.scope.open(&self.dirs)?;
        if format == Format::Pprof {
            self.output.check_binary("pprof", "profile.pb.gz")?;
        } else if format == Format::Arrow {
            self.output.check_binary("arrow", "table.arrows")?;
        } else if format == Format::Perfetto {
            self.output.check_binary("perfetto", "trace.pftrace")?;
            if source.lacks_raw_events()? {
                warn(
                    "some raw events have expired or were left out, and a timeline cannot be drawn from aggregates",
                );
            }
        }
        let profile_type = self.profile_type.unwrap_or(ProfileType::GpuTime);
        let settings = Settings {
            format,
            query: self.scope.query(profile_type, self.frames),
            tables: self.tables,
        };
        self.output
            .write(|out| export::write(&mut source, &settings, out))?;
        source.damage_notes().iter().for_each(|note| warn(note));
        Ok(ExitCode::SUCCESS)
    }
}
