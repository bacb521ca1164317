//! Writes a recording in other tools' formats.

mod arrow;
mod ndjson;
mod perfetto;
mod pprof;

use std::io::Write;

use gpufl_query::{Profile, Query, Source};
use gpufl_store::Table;

use crate::Error;
use crate::flamegraph::folded::Folded;
use crate::flamegraph::path::Naming;

/// What a recording is exported as.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// A profile, with one line for each stack.
    Folded,
    /// A profile, as an interactive SVG.
    Flamegraph,
    /// A profile, as gzipped pprof.
    Pprof,
    /// Every event, on a timeline.
    Perfetto,
    /// Every stored row, as a JSON object.
    Ndjson,
    /// The stored rows of one table, as an Arrow IPC stream.
    Arrow,
}

/// What to export, and how.
#[derive(Clone, Debug)]
pub struct Settings {
    /// What it is written as.
    pub format: Format,
    /// The profile. Formats that hold single events use only its `group_by` and `frames`.
    pub query: Query,
    /// The tables that NDJSON holds. Without any, it holds them all. Arrow needs exactly one.
    pub tables: Vec<Table>,
}

/// Writes what `source` selects to `out`. It is an error if that is nothing, except for Arrow.
pub fn write(source: &mut Source, settings: &Settings, out: &mut dyn Write) -> Result<(), Error> {
    let (query, kind) = (&settings.query, settings.query.profile_type);
    let group_by = &query.group_by;
    let events = match settings.format {
        Format::Folded => {
            let folded = Folded::of(&Profile::read(source, query)?, group_by, Naming::Full);
            return Ok(folded.write_text(out)?);
        }
        Format::Flamegraph => {
            let folded = Folded::of(&Profile::read(source, query)?, group_by, Naming::Short);
            return Ok(folded.write_svg(kind.name(), &source.describe(), kind.unit(), out)?);
        }
        Format::Pprof => return Ok(pprof::write(&Profile::read(source, query)?, out)?),
        Format::Arrow => {
            let [table] = settings.tables[..] else {
                let message = "an Arrow stream holds one table: name it with --table";
                return Err(gpufl_query::Error::Usage(message.into()).into());
            };
            return arrow::write(source, table, query.frames, out);
        }
        Format::Perfetto => perfetto::write(source, query, out)?,
        Format::Ndjson => ndjson::write(source, &settings.tables, group_by, out)?,
    };
    match events {
        0 => Err(source.nothing_selected("events").into()),
        _ => Ok(()),
    }
}
