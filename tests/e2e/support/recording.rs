//! Reads a recording as a user would: through `gpufl export`, `gpufl report` and DuckDB.

use std::collections::BTreeMap;
use std::process::Command;

use gpufl_tests::paths;
use serde_json::Value;
use tempfile::TempDir;

use super::{Finished, gpufl_binary, run, text, totals};

/// Where the workloads' own code starts. What is above differs between C libraries.
const ROOTS: [&str; 2] = ["main", "worker"];

pub struct Recording {
    pub path: String,
    /// How the `gpufl` that wrote it ended.
    pub run: Finished,
    _holder: TempDir,
}

impl Recording {
    /// Moves a recording away from `path`, which also shows that it does not depend on its place.
    pub fn take(path: &str, run: Finished) -> Self {
        // The harness shows this only if the test fails.
        eprintln!("gpufl said:\n{}", run.stderr);
        let holder = TempDir::with_prefix("gpufl-test-").unwrap();
        let moved = holder.path().join("recording");
        std::fs::rename(path, &moved).expect("there is no recording");
        Self {
            path: text(moved),
            run,
            _holder: holder,
        }
    }

    #[track_caller]
    pub fn read(&self, command: &str, flags: &[&str]) -> String {
        let mut reader = Command::new(gpufl_binary());
        reader.args([command, &self.path]).args(flags);
        run(&mut reader).succeeded().stdout
    }

    pub fn report(&self) -> Value {
        serde_json::from_str(&self.read("report", &["--format", "json"])).unwrap()
    }

    /// How many times each kernel ran, by the JSON report.
    pub fn kernel_counts(&self) -> BTreeMap<String, u64> {
        let report = self.report();
        let kernels = report["kernels"].as_array().unwrap().iter();
        totals(kernels.map(|k| (k["name"].as_str().unwrap(), k["count"].as_u64().unwrap())))
    }

    pub fn losses(&self) -> BTreeMap<String, u64> {
        let report = self.report();
        let losses = report["losses"].as_object().unwrap().iter();
        let counts = losses.map(|(reason, count)| (reason, count.as_u64().unwrap()));
        totals(counts.filter(|&(_, count)| count > 0))
    }

    #[track_caller]
    pub fn assert_nothing_lost(&self) {
        assert_eq!(self.losses(), BTreeMap::new());
    }

    /// The folded export's whole lines, and their values.
    pub fn folded(&self, flags: &[&str]) -> BTreeMap<String, u64> {
        let folded = self.read("export", &[&["--format", "folded"], flags].concat());
        let lines = folded.lines().map(|line| line.rsplit_once(' ').unwrap());
        totals(lines.map(|(stack, value)| (stack, value.parse().unwrap())))
    }

    /// One profile of a native workload. Each stack starts at the workload's first function, or
    /// else just below the process, and frames have no parameter lists.
    pub fn profile(&self, profile_type: &str) -> BTreeMap<String, u64> {
        let lines = self.folded(&["--type", profile_type]).into_iter();
        totals(lines.map(|(stack, value)| (own_frames(&stack), value)))
    }

    /// Each row of a query, with `|` between its values. Tables are views under their own names.
    #[track_caller]
    pub fn sql(&self, query: &str) -> Vec<String> {
        let mut duckdb = Command::new(paths::tool("venv/bin/python3").unwrap());
        duckdb.arg(paths::source("e2e/support/query.py"));
        let rows = run(duckdb.args([&self.path, query])).succeeded().stdout;
        rows.lines().map(String::from).collect()
    }

    /// The rows of a query that gives a key and a count.
    #[track_caller]
    pub fn sql_totals(&self, query: &str) -> BTreeMap<String, u64> {
        let rows = self.sql(query);
        let pairs = rows.iter().map(|row| row.rsplit_once('|').unwrap());
        totals(pairs.map(|(key, count)| (key, count.parse().unwrap())))
    }

    pub fn has_table(&self, table: &str) -> bool {
        let dates = std::fs::read_dir(format!("{}/{table}", self.path));
        let mut dates = dates.into_iter().flatten().flatten();
        dates.any(|date| date.path().read_dir().unwrap().next().is_some())
    }
}

fn own_frames(stack: &str) -> String {
    let sections = stack.split_once(';').unwrap().1.split(";[graph];");
    let sections = sections.map(|section| {
        let frames = section.split(';').map(bare).collect::<Vec<_>>();
        let root = frames.iter().position(|frame| ROOTS.contains(frame));
        let broken = frames[0].starts_with('[');
        frames[root.filter(|_| !broken).unwrap_or(0)..].join(";")
    });
    sections.collect::<Vec<_>>().join(";[graph];")
}

fn bare(frame: &str) -> &str {
    let name = frame.split_once('(').map_or(frame, |(name, _)| name);
    name.trim_start_matches("void ")
}
