//! A real recording in format version 1, which every later release must read the same way.

use serde_json::json;

use crate::support::*;

#[test]
fn a_real_training_run_opens_whole_and_its_slow_loader_is_named() {
    let store = Store::empty();
    std::fs::remove_dir(store.path()).unwrap();
    let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/training");
    std::os::unix::fs::symlink(fixture, store.path()).unwrap();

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
