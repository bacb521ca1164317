//! Other people's programs read what gpufl writes, and agree with it.

use serde_json::{Value, json};

use crate::support::*;

#[test]
fn totals_agree_with_duckdb_and_the_recipes_run() {
    let store = Store::of_host(|host| {
        sample::training(host);
        let mut job = host.job(300, &[], 0);
        job.weight = 4.0;
        job.launch(10, "weighted", 3 * MS);
        job.launch_as(10, "untimed", MS, |kernel| kernel.duration_ns = None);
        job.exit();
    });
    store.run(&["report", "--format", "json", "-o", "report.json"]);
    let recipes = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/recipes.md");
    let printed = store.python("recipes.py", &[recipes, "report.json"]);
    assert_mentions(&printed, &["recipes agree"]);
}

#[test]
fn the_recipes_run_on_a_recording_that_has_only_kernels() {
    let store = Store::of(|job| job.launch(10, "gemm", MS));
    let stray = store.path().join("kernels/date=2025-03-01/._0.parquet");
    std::fs::write(stray, "Mac OS X").unwrap();
    store.run(&["report", "-o", "report.json"]);
    let recipes = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/recipes.md");
    let printed = store.python("recipes.py", &[recipes, "report.json", "--sparse"]);
    assert_mentions(&printed, &["recipes agree"]);
}

#[test]
fn perfettos_bindings_read_the_trace() {
    let store = Store::of_host(|host| {
        sample::training(host);
        let mut job = host.job(300, &[], 0);
        job.launch(10, HOSTILE, MS);
        // On one stream, and overlapping without nesting.
        job.launch_as(10, "early", MS, |kernel| kernel.start.0 -= 10 * US as i64);
        job.exit();
    });
    store.run(&["export", "--format", "perfetto", "-o", "run1.pftrace"]);
    let printed = store.python("perfetto_trace.py", &["run1.pftrace"]);
    let (trace, report): (Value, _) = (
        serde_json::from_str(&printed).unwrap(),
        store.json(&["report"]),
    );
    let (totals, steps) = (&report["totals"], 2 * sample::STEPS);
    assert_eq!(
        trace["kernels"],
        json!([totals["kernel_count"], totals["kernel_ns"]])
    );
    assert_eq!(trace["syncs"], json!([steps, totals["wait_ns"]]));
    let range_ns: u64 = list(&report["ranges"])
        .iter()
        .map(|range| number(&range["wall_ns"]))
        .sum();
    assert_eq!(trace["nvtx"], json!([5 * steps, range_ns]));
    assert_eq!(trace["arrows"], number(&totals["kernel_count"]) + steps);
    assert_eq!(trace["counter_values"], 5 * steps);
    assert_eq!(trace["pids"], json!([100, 101, 300]));
}

#[test]
fn a_trace_shows_what_a_thread_did_in_a_gap() {
    let store = Store::of(|job| {
        job.launch(10, "first", 4 * MS);
        job.wait(11);
        job.call(python("collate", "/app/data.py", 58), |job| {
            job.compute(12, 30 * MS)
        });
        job.launch(13, "second", MS);
        job.sleep(50 * MS);
        job.call(python(HOSTILE, "/app/data.py", 1), |job| {
            job.compute(14, MS)
        });
        job.sleep(50 * MS);
        job.launch(13, "second", MS);
        let import = |file| {
            [
                python("_find_and_load", "<frozen importlib._bootstrap>", 1),
                python("<module>", file, 1),
            ]
        };
        job.under(
            &["/app/outer.py", "/app/inner.py"].map(import).concat(),
            |job| job.launch(15, "third", MS),
        );
    });
    let export = |frames| -> Value {
        store.run(&["export", "--frames", frames, "-o", "run1.pftrace"]);
        let printed = store.python("perfetto_trace.py", &["run1.pftrace"]);
        serde_json::from_str(&printed).unwrap()
    };
    let trace = export("default");
    let (frames, collate) = (&trace["frames"], "train (train.py:12);collate (data.py:58)");
    let wait_ns = &store.json(&["report"])["totals"]["wait_ns"];
    assert_eq!(frames["train (train.py:11)"], json!([wait_ns]));
    // The first sample comes half a period late, and the launch cuts the last one short.
    let sampled = json!([30 * MS - MS / 2]);
    assert_eq!(frames[collate], sampled);
    assert_eq!(frames[format!("{collate};memcpy")], sampled);
    // No frame is drawn while the thread sleeps.
    assert_eq!(frames["train (train.py:13)"], json!([20 * US, LAUNCH_NS]));
    let mut paths = frames.as_object().unwrap().keys();
    assert!(frames["train (train.py:15);<module> (outer.py:1)"].is_array());
    assert!(!paths.any(|path| path.contains("inner.py")));
    let below = "Module._call_impl (torch/nn/modules/module.py:1775);at::native::dispatch;memcpy";
    assert_eq!(trace["samples"][format!("main;{collate};{below}")], 30);

    let (native, path) = (export("native"), "main;at::native::dispatch;memcpy");
    assert_eq!(native["samples"], json!({path: 31}));
    assert_eq!(native["frames"][path], json!([sampled[0], MS]));
}
