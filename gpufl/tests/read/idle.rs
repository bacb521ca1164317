//! Busy, idle and unobserved time add up to wall time, and idle time has its cause.

use gpufl_store::{Timestamp, WriterOptions};
use serde_json::Value;

use crate::support::*;

const IDLE: &[&str] = &["--type", "gpu-idle"];

/// The busy, idle and unobserved time of the only GPU.
#[track_caller]
fn times(report: &Value) -> [u64; 3] {
    let [device] = list(&report["devices"]) else {
        panic!("{}", report["devices"])
    };
    let times = ["busy_ns", "idle_ns", "unobserved_ns"].map(|field| number(&device[field]));
    assert_eq!(times.iter().sum::<u64>(), report["wall_ns"]);
    times
}

#[test]
fn busy_time_is_a_union_over_streams() {
    let store = Store::of(|job| {
        job.launch(10, "compute", 10 * MS);
        job.stream = 1;
        job.launch(11, sample::ALL_REDUCE, 12 * MS);
    });
    let report = store.json(&["report"]);
    assert_eq!(report["totals"]["gpu_time_ns"], 22 * MS);
    assert_eq!(times(&report), [12 * MS + LAUNCH_NS, LATENCY_NS, 0]);
    let rank = ["compute_ns", "collective_ns", "overlap_ns"]
        .map(|field| number(&report["ranks"][0][field]));
    assert_eq!(rank, [10 * MS, 12 * MS, 10 * MS - LAUNCH_NS]);
}

#[test]
fn a_long_file_may_hold_its_rows_in_any_order() {
    const KERNELS: u64 = 50_000;
    let store = Store::of(|job| {
        let mut first = None;
        for row in 0..KERNELS {
            // The factor is prime, so each place is taken once.
            let place = row * 7919 % KERNELS;
            job.launch_as(10 + (row % 3) as u32, "step", US, |kernel| {
                kernel.start.0 = *first.get_or_insert(kernel.start.0) + (place * 2 * US) as i64;
            });
        }
    });
    assert_eq!(times(&store.json(&["report"]))[0], KERNELS * US);
    let time = |line| store.sum(&[], &[line]);
    assert_eq!(
        ["train.py:10", "train.py:11", "train.py:12"].map(time),
        [16_667 * US, 16_667 * US, 16_666 * US]
    );
}

#[test]
fn a_gap_is_charged_to_waits_then_samples_then_the_launch() {
    let store = Store::of(|job| {
        job.launch(10, "first", MS);
        job.wait(11);
        job.compute(12, 6 * MS);
        job.sleep(3 * MS);
        job.launch(13, "second", MS);
        job.launch(14, "third", MS);
        job.now = job.done();
        job.sleep(2 * MS);
    });
    let idle = |parts: &[&str]| store.sum(IDLE, parts);
    assert_eq!(idle(&["train.py:11", "[idle: in a wait]"]), 4 * US);
    assert_eq!(idle(&["train.py:12", "[idle: on CPU]"]), 6 * MS);
    assert_eq!(
        idle(&["train.py:13", "[idle: before launch]"]),
        3 * MS + LATENCY_NS
    );
    assert_eq!(idle(&["train.py:14", "[idle: work queued]"]), SWITCH_NS);
    assert_eq!(idle(&["[idle: no later launch]"]), 2 * MS);
    assert_eq!(idle(&[]), times(&store.json(&["report"]))[1]);
}

#[test]
fn time_that_was_not_traced_is_never_idle() {
    let store = Store::of(|job| {
        job.sleep(SECOND);
        job.cover("not_started", None);
        job.launch(10, "first", MS);
        job.now = job.done();
        job.cover("traced", None);
        job.sleep(5 * SECOND);
        job.cover("paused", None);
        job.launch(11, "second", MS);
    });
    assert_eq!(
        times(&store.json(&["report"])),
        [2 * MS, 2 * LATENCY_NS, 6 * SECOND]
    );
    assert_eq!(store.sum(IDLE, &[]), 2 * LATENCY_NS);
}

#[test]
fn work_that_is_filtered_out_is_not_idle_time() {
    let store = Store::of_host(|host| {
        for (pid, delay_ns) in [(100, 0), (200, 10 * MS)] {
            let mut job = host.job(pid, &[], 0);
            job.sleep(delay_ns);
            job.launch(10, "gemm", 10 * MS);
            job.exit();
        }
    });
    let report = store.json(&["report", "--pid", "200"]);
    assert_eq!(times(&report), [20 * MS, LATENCY_NS, 0]);
    assert_eq!(report["devices"][0]["selected_busy_ns"], 10 * MS);
}

#[test]
fn a_kernel_that_began_before_the_selection_still_keeps_the_gpu_busy() {
    let store = Store::of(|job| {
        job.launch(10, "long", 30 * SECOND);
        job.stream = 1;
        job.sleep(12 * SECOND);
        job.launch(11, "short", MS);
    });
    let report = store.json(&["report", "--since", "+10s", "--until", "+20s"]);
    assert_eq!(times(&report), [10 * SECOND, 0, 0]);
    assert_eq!(report["totals"]["kernel_ns"], MS);
}

#[test]
fn the_order_and_the_size_of_files_do_not_matter() {
    let report = |segment_bytes| {
        let (store, mut options) = (Store::empty(), WriterOptions::default());
        options.segment_bytes = segment_bytes;
        let mut host = Host::with(&store.path(), "node1", options, START);
        for pid in [100, 200] {
            let mut job = host.job(pid, &[], 0);
            for step in 0..600 {
                job.launch(10, "gemm", (step * 37 + u64::from(pid)) % 900 * US);
                job.compute(11, MS);
                if step % 50 == 0 {
                    job.wait(12);
                    job.flush();
                }
            }
            // A long kernel's record comes when it ends, after those of the kernels beside it.
            job.launch_as(13, "long", 200 * MS, |kernel| {
                kernel.start = Timestamp(START + MS as i64)
            });
            job.exit();
        }
        host.finish();
        let files = std::fs::read_dir(store.path().join("kernels/date=2025-03-01"))
            .unwrap()
            .count();
        (files, times(&store.json(&["report"])))
    };
    let (one, many) = (report(1 << 30), report(4096));
    assert!(one.0 == 1 && many.0 > 10, "{} and {} files", one.0, many.0);
    assert_eq!(one.1, many.1);
}

#[test]
fn a_live_store_is_read_before_its_coverage_is_written() {
    let store = Store::empty();
    let mut host = Host::new(&store.path(), "node1");
    let mut job = host.job(100, &[], 0);
    for _ in 0..3 {
        job.launch(10, "gemm", MS);
        job.sleep(2 * MS - LAUNCH_NS);
    }
    job.flush();
    assert_eq!(times(&store.json(&["report"])), [3 * MS, 2 * MS, 0]);
}
