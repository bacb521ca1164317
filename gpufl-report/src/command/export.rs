//! `gpufl export`.

use std::path::PathBuf;
use std::process::ExitCode;

use gpufl_store::ProfileType;

use super::output::Output;
use super::{Scope, check_profile, profile_types, warn};
use crate::render::flamegraph::Folded;
use crate::render::path::Naming;
use crate::source::Source;
use crate::{Error, Profile, Query, View, profile};

const EXAMPLES: &str = "\
Examples:
  gpufl export run1 --format flamegraph -o flame.svg
  gpufl export run1 --format flamegraph --type gpu-idle --frames python -o idle.svg
  gpufl export run1 --format folded --group-by range";

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    /// One line for each stack, with its value
    Folded,
    /// An interactive SVG
    Flamegraph,
}

/// Write a recording in another tool's format
#[derive(Debug, clap::Args)]
#[command(before_help = EXAMPLES)]
pub struct Export {
    /// Recordings or stores, read as one
    #[arg(required = true, value_name = "DIR")]
    dirs: Vec<PathBuf>,
    /// What to write
    #[arg(long, value_enum)]
    format: Format,
    #[command(flatten)]
    output: Output,
    /// What a profile measures [default: gpu-time]
    #[arg(long = "type", value_name = "TYPE", value_parser = profile_types())]
    profile_type: Option<ProfileType>,
    /// Which frames stacks show
    #[arg(long, value_enum, default_value = "default", value_name = "VIEW")]
    frames: View,
    #[command(flatten)]
    scope: Scope,
}

impl Export {
    /// Writes the export.
    pub fn run(self) -> Result<ExitCode, Error> {
        let mut source = self.scope.open(&self.dirs)?;
        let group_by = &self.scope.group_by;
        match self.format {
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
                let subtitle = [vec![source.title.clone()], source.filters()]
                    .concat()
                    .join(" ");
                self.output
                    .write(|out| Ok(folded.write_svg(kind.name(), &subtitle, kind.unit(), out)?))
            }
        }?;
        warn(source.skipped());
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
