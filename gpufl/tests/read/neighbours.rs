//! A GPU is idle only while every process on it is traced.

use gpufl_store::{Coverage, ProcessMetric, Timestamp};
use serde_json::{Value, json};

use crate::support::*;

/// For two seconds, a job that leaves GPU 0 idle for 30 ms of every 40.
fn starved(host: &mut Host) {
    let mut job = host.job(100, &[], 0);
    for step in 1..=50 {
        job.sleep(30 * MS);
        job.upload(10, 50, "pinned");
        job.launch(11, "gemm", 10 * MS - 20 * US);
        job.now = START + step * 40 * MS as i64;
    }
    job.cover("traced", None);
    job.flush();
}

/// The report on that job, and a neighbour on `gpu`.
fn beside(gpu: u32, neighbour: impl FnOnce(&mut Job)) -> Value {
    let store = Store::of_host(|host| {
        starved(host);
        neighbour(&mut host.job(200, &[], gpu));
    });
    store.json(&["report", "--pid", "100"])
}

fn spend(job: &mut Job, state: &str, ns: u64) {
    job.sleep(ns);
    job.cover(state, None);
}

pub fn hold_memory(job: &mut Job) {
    job.host.writer.push(&ProcessMetric {
        time: Timestamp(job.now),
        memory_used_bytes: Some(1 << 30),
        gpu_shared: None,
        activity_ns: None,
        sm_active_percent: None,
        sm_occupancy_percent: None,
        tensor_active_percent: None,
        memory_bandwidth_percent: None,
        process: &job.process,
        device: &job.device,
    });
}

/// Idle time in tenths of a second, the busy share in percent, and the number of findings.
fn outcome(report: &Value) -> Value {
    let totals = &report["totals"];
    let percent = totals["busy_share"]
        .as_f64()
        .map(|it| (it * 100.0).round() as u64);
    json!([
        (number(&totals["idle_ns"]) + 50 * MS) / (100 * MS),
        percent,
        list(&report["findings"]).len()
    ])
}

#[test]
fn gaps_beside_an_untraced_process_are_unobserved() {
    for state in ["no_shim", "paused", "conflict", "sampled"] {
        let untraced = |job: &mut Job| {
            hold_memory(job);
            spend(job, state, 2 * SECOND);
        };
        let report = beside(0, untraced);
        assert_eq!(outcome(&report), json!([0, null, 0]), "{state}");
        assert_eq!(report["steady_state"]["busy_share"], Value::Null);
        assert_eq!(report["steps"][0]["median_ns"], 40 * MS);
        assert_mentions(&report["notes"].to_string(), &["may share a GPU"]);
        assert_eq!(outcome(&beside(1, untraced)), json!([15, 25, 1]), "{state}");
    }
}

/// The starved job, and a count of strangers on its GPU every 200 ms.
fn among(is_recognized: bool, strangers: impl Fn(u64) -> u32) -> Value {
    let store = Store::of_host(|host| {
        let mut meters = host.job(100, &[], 0);
        for ms in (0..=2000).step_by(200) {
            meters.now = START + (ms * MS) as i64 + 1;
            meters.count_strangers(strangers(ms));
            if is_recognized {
                hold_memory(&mut meters);
            }
        }
        starved(host);
    });
    outcome(&store.json(&["report"]))
}

#[test]
fn gaps_beside_a_process_that_only_nvml_knows_are_unobserved() {
    assert_eq!(among(true, |_| 0), json!([15, 25, 1]));
    assert_eq!(among(true, |_| 1), json!([0, null, 0]));
    assert_eq!(among(true, |ms| (ms < 1200).into()), json!([6, 25, 1]));
}

#[test]
fn a_job_that_nvml_lists_under_another_pid_is_no_stranger_to_itself() {
    assert_eq!(among(false, |_| 1), json!([15, 25, 1]));
    assert_eq!(among(false, |_| 2), json!([0, null, 0]));
}

#[test]
fn a_process_whose_gpu_is_not_known_may_be_on_any() {
    let report = beside(1, |job| spend(job, "no_shim", 2 * SECOND));
    assert_eq!(outcome(&report), json!([0, null, 0]));
    let report = beside(1, |job| spend(job, "not_started", 2 * SECOND));
    assert_eq!(outcome(&report), json!([15, 25, 1]));
}

#[test]
fn the_time_in_which_both_are_traced_still_counts() {
    let paused_at_first = beside(0, |job| {
        spend(job, "paused", 1200 * MS);
        job.launch(20, "fill", US);
        spend(job, "traced", 800 * MS);
    });
    let in_a_window = beside(0, |job| {
        job.host.writer.push(&Coverage {
            start: Timestamp(START),
            duration_ns: 800 * MS,
            state: "window",
            detail: None,
            process: &job.process,
        });
        job.launch(20, "fill", US);
        spend(job, "sampled", 2 * SECOND);
    });
    for report in [paused_at_first, in_a_window] {
        assert_eq!(outcome(&report), json!([6, 25, 1]));
    }
}

#[test]
fn in_a_live_store_a_process_stays_untraced_past_its_last_row() {
    let store = Store::empty();
    let mut host = Host::new(&store.path(), "node1");
    let mut neighbour = host.job(200, &[], 0);
    hold_memory(&mut neighbour);
    spend(&mut neighbour, "no_shim", 100 * MS);
    hold_memory(&mut host.job(100, &[], 0));
    starved(&mut host);
    assert_eq!(outcome(&store.json(&["report"])), json!([0, null, 0]));
}

#[test]
fn a_neighbours_start_up_is_not_idle_time_of_the_steady_state() {
    let report = beside(0, |job| {
        for step in 0..50 {
            job.now = START + step * 40 * MS as i64;
            job.under(
                &frames(&["Module._apply@torch/nn/modules/module.py"]),
                |job| job.launch(20, "cast", 30 * MS),
            );
        }
        (0..50).for_each(|_| job.launch(21, "gemm", 10 * MS));
        spend(job, "traced", SECOND);
    });
    assert_eq!(report["findings"], json!([]));
}

#[test]
fn work_that_no_window_saw_is_said_to_be_unknown() {
    let report = beside(1, |job| spend(job, "sampled", 2 * SECOND));
    assert!(!report["notes"].to_string().contains("no window saw"));
    let store = Store::of(|job| {
        job.launch(10, "gemm", MS);
        spend(job, "traced", SECOND);
        spend(job, "sampled", 3 * SECOND);
    });
    let notes = store.json(&["report"])["notes"].to_string();
    assert_mentions(&notes, &["For 3.00 s", "no window saw", "unknown"]);
}

#[test]
fn the_aggregates_of_windows_stand_for_the_time_between_them() {
    let store = Store::of(|job| {
        job.weight = 10.0;
        job.launch(10, "gemm", 250 * MS);
        job.now = START;
        spend(job, "sampled", 10 * SECOND);
    });
    std::fs::remove_dir_all(store.path().join("kernels")).unwrap();
    assert_eq!(outcome(&store.json(&["report"])), json!([75, 25, 0]));
}
