//! Gives `usage.sql` the rollups of a source, and reads its results.

use std::fmt::Write;
use std::io::{self, BufReader};
use std::path::Path;
use std::sync::Arc;
use std::{fs, os};

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::duckdb::Engine;
use super::rollups::{Cover, check_whole};
use super::sums;
use crate::Error;
use crate::losses::LOOKAHEAD_NS;
use crate::math::intervals::Span;
use crate::scan::in_order;
use crate::source::{INTERVAL_NS, Source};

/// The nanoseconds of one process on one GPU, in all or at one place.
#[derive(Deserialize)]
pub struct Row {
    pub process: i64,
    pub gpu: String,
    pub function: Option<Arc<str>>,
    pub file: Option<Arc<str>>,
    pub line: Option<u32>,
    /// It stands in for a line that the aggregates do not name.
    pub stack: Option<i64>,
    pub used: f64,
    /// Negative at a wait.
    pub wasted: f64,
    #[serde(default)]
    pub unobserved: f64,
    pub estimated: bool,
}

#[derive(Default)]
pub struct Usage {
    pub processes: Vec<Row>,
    pub places: Vec<Row>,
}

impl Usage {
    pub fn read(source: &Source, duckdb: Option<&Path>, scratch: &Path) -> Result<Self, Error> {
        let scratch = tempfile::TempDir::new_in(scratch).map_err(failed)?;
        let folder = scratch.path();
        let engine = Engine::find(duckdb, folder)?;
        // An interval is selected by its start, and the coverage must span the same time.
        let Span { start, end } = source.time_range;
        let round_up = |time: i64| {
            let time = time.clamp(0, i64::MAX / 2) + INTERVAL_NS - 1;
            time - time % INTERVAL_NS
        };
        let time = Span::new(round_up(start), round_up(end));
        if list_files(source, time, folder)? == 0 {
            return Ok(Self::default());
        }
        let sql = format!(
            "SET VARIABLE until = {}::BIGINT; SET VARIABLE lookahead = {LOOKAHEAD_NS};
            CREATE MACRO bucket_ns() AS {};\n{}",
            time.end,
            sums::BUCKET_NS,
            include_str!("usage.sql")
        );
        engine.run(folder, &sql)?;
        Ok(Self {
            processes: rows(&folder.join("processes.json")).map_err(failed)?,
            places: rows(&folder.join("places.json")).map_err(failed)?,
        })
    }
}

fn failed(error: io::Error) -> Error {
    Error::Engine(format!(
        "cannot use a temporary folder for DuckDB: {error}; set TMPDIR to one that has room"
    ))
}

/// Lists the rollups that cover `time`, makes those that the stores lack, and says how many there are.
fn list_files(source: &Source, time: Span, folder: &Path) -> Result<usize, Error> {
    let cover = Cover::of(time, |table, time, columns| {
        // Only a limit that the user gave is worth opening footers for.
        let given = source.time_range;
        let start = time.start.min(given.start);
        source.list(table, Span::new(start, time.end.max(given.end)), columns)
    })?;
    let (mut list, mut roots) = (String::new(), Vec::new());
    // DuckDB takes a path as a pattern, so it gets each store through a link with a plain name.
    for part in &cover.rollups {
        let root = part.local_root();
        let index = roots.iter().position(|known| *known == root);
        let link = format!("store{}", index.unwrap_or(roots.len()));
        if index.is_none() {
            let target = std::path::absolute(root).map_err(failed)?;
            os::unix::fs::symlink(target, folder.join(&link)).map_err(failed)?;
            roots.push(root);
        }
        let _ = writeln!(list, "{link}/{}", part.relative_path().display());
    }
    let groups = Vec::from_iter(cover.rest.iter().enumerate());
    in_order(
        &groups,
        |_| 1.0,
        |(number, (_, parts))| {
            let name = format!("{number}.parquet");
            sums::of(parts, time)?.save(&folder.join(&name))?;
            check_whole(&source.store, parts).map(|()| name + "\n")
        },
        |_, line| list += &line,
    )?;
    fs::write(folder.join("files.csv"), list).map_err(failed)?;
    Ok(cover.rollups.len() + groups.len())
}

fn rows<T: DeserializeOwned>(path: &Path) -> io::Result<Vec<T>> {
    let reader = serde_json::Deserializer::from_reader(BufReader::new(fs::File::open(path)?));
    Ok(reader.into_iter().collect::<Result<_, _>>()?)
}
