//! Gives `usage.sql` the files of a source, and reads its results.

use std::fmt::Write;
use std::io::{self, BufReader};
use std::path::Path;
use std::{fs, os};

use gpufl_store::{LossColumns, Table};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::duckdb::Engine;
use crate::Error;
use crate::losses::{LOOKAHEAD_NS, hides_gpu_work};
use crate::math::intervals::Span;
use crate::source::{INTERVAL_NS, Source};

const TABLES: [Table; 4] = [
    Table::Aggregates,
    Table::Coverage,
    Table::DeviceMetrics,
    Table::ProcessMetrics,
];

/// The nanoseconds of one process on one GPU, in all or under one stack.
#[derive(Deserialize)]
pub struct Row {
    pub process: i64,
    pub gpu: String,
    #[serde(default)]
    pub stack: i64,
    pub used: f64,
    /// Negative under the stack of a wait.
    pub wasted: f64,
    #[serde(default)]
    pub unobserved: f64,
    pub estimated: bool,
}

pub struct Usage {
    pub processes: Vec<Row>,
    pub stacks: Vec<Row>,
}

impl Usage {
    pub fn read(source: &Source, duckdb: Option<&Path>) -> Result<Self, Error> {
        let scratch = tempfile::TempDir::with_prefix("gpufl-").map_err(failed)?;
        let folder = scratch.path();
        let engine = Engine::find(duckdb, folder)?;
        list_files(source, folder)?;
        list_losses(source, folder)?;
        // An interval is selected by its start, and the coverage must span the same time.
        let Span { start, end } = source.time_range;
        let round_up = |time: i64| {
            let time = time.clamp(0, i64::MAX / 2) + INTERVAL_NS - 1;
            time - time % INTERVAL_NS
        };
        let sql = format!(
            "SET VARIABLE since = {}::BIGINT; SET VARIABLE until = {}::BIGINT;\n{}",
            round_up(start),
            round_up(end),
            include_str!("usage.sql")
        );
        engine.run(folder, &sql)?;
        Ok(Self {
            processes: rows(&folder.join("processes.json")).map_err(failed)?,
            stacks: rows(&folder.join("stacks.json")).map_err(failed)?,
        })
    }
}

fn failed(error: io::Error) -> Error {
    Error::Engine(format!(
        "cannot use a temporary folder for DuckDB: {error}; set TMPDIR to one that has room"
    ))
}

/// DuckDB takes a path as a pattern, so it gets each store through a link with a plain name.
fn list_files(source: &Source, folder: &Path) -> Result<(), Error> {
    let (mut list, mut roots) = (String::new(), Vec::new());
    for table in TABLES {
        let parts = source.parts(table, source.time_range, &[])?;
        for (number, part) in parts.iter().enumerate() {
            let path = if part.is_finished() {
                let root = part.local_root().to_owned();
                let index = roots.iter().position(|known| *known == root);
                let link = format!("store{}", index.unwrap_or(roots.len()));
                if index.is_none() {
                    let target = std::path::absolute(&root).map_err(failed)?;
                    os::unix::fs::symlink(target, folder.join(&link)).map_err(failed)?;
                    roots.push(root);
                }
                format!("{link}/{}", part.relative_path().display())
            } else {
                let name = format!("{table}-{number}.parquet");
                part.copy_as_parquet(&folder.join(&name))?;
                name
            };
            let _ = writeln!(list, "{table},{},{path}", part.segment().recording);
        }
    }
    fs::write(folder.join("files.csv"), list).map_err(failed)
}

/// A loss is counted some time after the work that it stands for.
fn list_losses(source: &Source, folder: &Path) -> Result<(), Error> {
    let (mut list, Span { start, end }) = (String::new(), source.time_range);
    let time_range = Span::new(start, end.saturating_add(LOOKAHEAD_NS));
    for part in source.parts(Table::Losses, time_range, &[])? {
        for batch in part.batches() {
            let batch = batch?;
            let columns = LossColumns::new(&batch);
            for row in (0..batch.num_rows()).filter(|&row| columns.count.get(row) > 0) {
                if hides_gpu_work(columns.reason.get(row), columns.detail.get(row)) {
                    let (recording, time) = (part.segment().recording, columns.time.get(row).0);
                    let process = columns.process_id.get(row).map(|id| id.0.to_string());
                    let (process, from) = (
                        process.unwrap_or_default(),
                        time.saturating_sub(LOOKAHEAD_NS),
                    );
                    let _ = writeln!(list, "{recording},{process},{from},{time}");
                }
            }
        }
    }
    fs::write(folder.join("losses.csv"), list).map_err(failed)
}

fn rows<T: DeserializeOwned>(path: &Path) -> io::Result<Vec<T>> {
    let reader = serde_json::Deserializer::from_reader(BufReader::new(fs::File::open(path)?));
    Ok(reader.into_iter().collect::<Result<_, _>>()?)
}
