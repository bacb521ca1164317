//! Recordings in format version 1, which every later release must read the same way.

use std::fs::File;
use std::io::read_to_string;

use flate2::read::GzDecoder;
use gpufl_store::Table;
use serde_json::{Value, json};

use crate::support::*;

pub fn open(fixture: &str) -> Store {
    let store = Store::empty();
    std::fs::remove_dir(store.path()).unwrap();
    let fixture = format!("{}/{fixture}", env!("CARGO_MANIFEST_DIR"));
    std::os::unix::fs::symlink(fixture, store.path()).unwrap();
    store
}

/// The agent of commit 5caf25b wrote this store, and the figures are those of its own report. The job
/// replays a graph of 40 kernels 6,000 times on the simulated driver. Nothing writes `graph_replays`
/// any more, so never replace it.
#[test]
fn a_store_with_graphs_that_were_traced_whole_opens_whole() {
    let store = open("tests/read/fixtures/whole_graphs");
    let report = store.json(&["report"]);
    for (field, expected) in [
        ("gpu_time_ns", 1_919_983_475),
        ("kernel_count", 188_000),
        ("kernel_ns", 1_503_976_000),
        ("busy_ns", 1_919_379_246),
        ("idle_ns", 12_310_919),
        ("estimated_ns", 961_280_000),
    ] {
        assert_eq!(number(&report["totals"][field]), expected, "{field}");
    }
    // One note is on estimates and one on losses. A file that was skipped would add a third.
    assert_eq!(list(&report["notes"]).len(), 2);
    assert_eq!(store.sum(&[], &[]), 1_919_983_475);
    assert_eq!(store.sum(&[], &["[graph replay]"]), 416_007_475);
    assert_eq!(
        store.sum(&["--type", "launches"], &["[graph replay]"]),
        1300
    );
}

#[test]
fn every_row_of_every_table_reads_as_the_release_that_wrote_it_exported_it() {
    let fixture = "../tests/fixtures/every_table";
    let export = File::open(format!(
        "{}/{fixture}.ndjson.gz",
        env!("CARGO_MANIFEST_DIR")
    ));
    let then = read_to_string(GzDecoder::new(export.unwrap())).unwrap();
    let (store, tables) = (open(fixture), Table::ALL.iter().map(|table| table.name()));
    let tables = Vec::from_iter(tables).join(",");
    let now = store.run(&["export", "--format=ndjson", "--table", &tables]);
    let rows = |text: &str| Vec::from_iter(text.lines().map(|line| line.parse::<Value>().unwrap()));
    let mut unmatched = rows(&now);
    for old in rows(&then) {
        // A later release may add columns.
        let is_same = |new: &Value| {
            old.as_object()
                .unwrap()
                .iter()
                .all(|(key, it)| new[key] == *it)
        };
        let index = unmatched.iter().position(is_same);
        unmatched.swap_remove(index.unwrap_or_else(|| panic!("{old} is missing")));
    }
    let added = Vec::from_iter(unmatched.iter().map(|row| row["detail"].as_str()));
    assert_eq!(added, [Some(gpufl_store::CUT_SHORT)]);
}

#[test]
fn a_killed_writer_is_mentioned_only_where_its_processes_are_selected() {
    let store = open("../tests/fixtures/every_table");
    let is_cut_short = |name| {
        store
            .run(&["report", "--match", name])
            .contains("cut short")
    };
    let names = ["service_name=launches", "service_name=memory"];
    assert_eq!(names.map(is_cut_short), [true, false]);
}

#[test]
fn a_diff_that_is_cut_inside_steps_compares_whole_ones() {
    let store = open("../tests/fixtures/training");
    let diff = |since, split| {
        let diff = store.json(&[
            "diff", "--range", "step", "--since", since, "--split", split,
        ]);
        [&diff["a"], &diff["b"]]
            .map(|side| number(&side["calls"]) as f64 / number(&side["steps"]) as f64)
    };
    let [per_step, _] = diff("+15.526s", "+15.8818s");
    for (since, split) in [("+15.5s", "+15.88s"), ("+15.61s", "+15.9s")] {
        assert_eq!(diff(since, split), [per_step; 2], "{since} {split}");
    }
}

#[test]
fn a_real_training_run_opens_whole_and_its_slow_loader_is_named() {
    let store = open("../tests/fixtures/training");
    let report = store.json(&["report"]);
    for (field, expected) in [
        ("/notes", json!([])),
        ("/totals/kernel_count", json!(1510)),
        ("/totals/kernel_ns", json!(16_239_692)),
        ("/findings/0/kind", json!("starved_input")),
        ("/findings/0/source/function", json!("load_batch")),
        ("/ranges/0/name", json!("step")),
    ] {
        assert_eq!(report.pointer(field), Some(&expected), "{field}");
    }
    assert_eq!(list(&report["findings"]).len(), 1);
    for (kind, field) in [
        ("gpu-time", "gpu_time_ns"),
        ("gpu-idle", "idle_ns"),
        ("sync-wait", "wait_ns"),
    ] {
        assert_eq!(
            store.sum(&["--type", kind], &[]),
            report["totals"][field],
            "{kind}"
        );
    }
}
