//! Recordings in format version 1, which every later release must read the same way.

use serde_json::json;

use crate::support::*;

fn open(fixture: &str) -> Store {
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
