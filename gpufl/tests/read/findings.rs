//! Each fault is named with its line, and the mended program has no finding.

use crate::support::sample::ALL_REDUCE;
use crate::support::*;

fn findings(store: &Store) -> Vec<(String, u64)> {
    let report = store.json(&["report"]);
    let found = list(&report["findings"]).iter();
    found
        .map(|finding| {
            (
                finding["kind"].as_str().unwrap().into(),
                number(&finding["source"]["line"]),
            )
        })
        .collect()
}

/// Runs `step` in a loop, with its fault and without, after the start-up that any program has.
#[track_caller]
fn check(kind: &str, line: u64, steps: u32, step: fn(&mut Job, bool)) {
    let run = |faulty| {
        findings(&Store::of(|job| {
            job.compute(1, 300 * MS);
            (0..50).for_each(|_| job.upload(2, 4 << 20, "pageable"));
            job.compute(3, 500 * MS);
            (0..steps).for_each(|_| step(job, faulty));
        }))
    };
    assert_eq!(run(true), [(kind.into(), line)]);
    assert_eq!(run(false), []);
}

#[test]
fn a_launch_bound_loop() {
    check("launch_bound", 10, 15_000, |job, faulty| {
        job.sleep(10 * US);
        job.launch(10, "add", if faulty { 2 * US } else { 40 * US });
    });
}

#[test]
fn gaps_that_tracing_itself_leaves_are_no_fault() {
    check("launch_bound", 10, 15_000, |job, faulty| {
        job.sleep(10 * US);
        job.launch(10, "add", if faulty { 5 * US } else { 11 * US });
    });
}

#[test]
fn a_wait_in_a_hot_loop() {
    check("wait_in_loop", 11, 500, |job, faulty| {
        job.sleep(200 * US);
        job.launch(10, "gemm", 500 * US);
        if faulty {
            job.wait(11);
        }
    });
}

#[test]
fn pageable_copies() {
    check("pageable_copies", 10, 100, |job, faulty| {
        job.upload(10, 32 << 20, if faulty { "pageable" } else { "pinned" });
        job.launch(11, "gemm", 3 * MS);
    });
}

#[test]
fn a_starved_input_pipeline() {
    check("starved_input", 10, 50, |job, faulty| {
        job.sleep(if faulty { 20 * MS } else { 2 * MS });
        job.upload(10, 1 << 20, "pinned");
        job.launch(11, "gemm", 10 * MS);
    });
}

#[test]
fn slow_host_code() {
    check("slow_host_code", 11, 50, |job, faulty| {
        job.compute(10, if faulty { 20 * MS } else { 2 * MS });
        job.launch(11, "gemm", 10 * MS);
    });
}

#[test]
fn a_small_grid() {
    check("small_grid", 10, 100, |job, faulty| {
        job.blocks = if faulty { 4 } else { 528 };
        job.launch(10, "reduce", 3 * MS);
    });
}

#[test]
fn small_grids_side_by_side_are_no_fault() {
    check("small_grid", 10, 100, |job, faulty| {
        job.blocks = 64;
        for stream in 0..2 {
            job.stream = if faulty { 0 } else { stream };
            job.launch(10, "reduce", 3 * MS);
        }
    });
}

#[test]
fn throttling() {
    check("throttling", 10, 20, |job, faulty| {
        job.launch(10, "gemm", 100 * MS);
        job.measure(
            700.0,
            0,
            if faulty {
                "sw_power_cap,hw_thermal_slowdown"
            } else {
                "gpu_idle"
            },
        );
    });
}

#[test]
fn a_long_start_up_does_not_hide_throttling() {
    let store = Store::of(|job| {
        job.upload(2, 4 << 20, "pinned");
        for _ in 0..60 {
            job.sleep(SECOND);
            job.measure(100.0, 0, "");
        }
        for _ in 0..100 {
            job.range("step", |job| job.launch(10, "gemm", 100 * MS));
            job.wait(11);
            job.measure(700.0, 0, "hw_thermal_slowdown");
        }
    });
    assert_eq!(findings(&store), [("throttling".into(), 10)]);
    let saved_ns = number(&store.json(&["report"])["findings"][0]["per_step_ns"]);
    assert!(saved_ns.abs_diff(40 * MS) < MS, "{saved_ns}");
}

#[test]
fn a_collective_of_few_blocks_is_no_small_grid() {
    check("small_grid", 10, 100, |job, faulty| {
        job.blocks = 36;
        let name = if faulty {
            "reduce"
        } else {
            "vllm::cross_device_reduce_1stage"
        };
        job.launch(10, name, 3 * MS);
    });
}

#[test]
fn one_wait_in_each_long_step_is_no_fault() {
    let store = Store::of(|job| {
        for _ in 0..30 {
            (0..100).for_each(|_| job.launch(10, "gemm", 400 * US));
            job.wait(11);
            job.sleep(300 * US);
        }
    });
    assert_eq!(findings(&store), []);
}

#[test]
fn gaps_while_a_model_is_compiled_are_no_fault() {
    let store = Store::of(|job| {
        for _ in 0..15 {
            job.compute(9, 40 * MS);
            job.upload(10, 64, "pinned");
        }
        (0..500).for_each(|_| job.launch(10, "fused", MS));
    });
    assert_eq!(findings(&store), []);
}

#[test]
fn the_straggler_is_the_rank_that_waits_least() {
    let ranks = |all_reduce, extra_ns: u64| {
        Store::of_host(|host| {
            for rank in 0..4 {
                let mut job = host.job(100 + rank, &[("rank", &rank.to_string())], rank);
                let own_ns = if rank == 2 { extra_ns } else { 0 };
                for _ in 0..20 {
                    job.launch(10, "gemm", 20 * MS);
                    job.launch(11, "embedding", MS + own_ns);
                    job.launch(12, all_reduce, 2 * MS + extra_ns - own_ns);
                }
                job.exit();
            }
        })
    };
    for all_reduce in [ALL_REDUCE, "vllm::cross_device_reduce_1stage"] {
        let slow = ranks(all_reduce, 10 * MS);
        assert_eq!(findings(&slow), [("straggler".into(), 11)]);
        let finding = &slow.json(&["report"])["findings"][0];
        // The first step is start-up.
        assert_eq!(finding["at_stake_ns"], 3 * 19 * 10 * MS);
        assert_mentions(finding["evidence"].as_str().unwrap(), &["Rank 2 (pid 102"]);
        assert_eq!(findings(&ranks(all_reduce, 100 * US)), []);
    }
}

#[test]
fn two_jobs_with_one_name_are_not_each_others_stragglers() {
    let store = Store::of_host(|host| {
        for gpu in 0..4 {
            let mut job = host.job(100 + gpu, &[("rank", &(gpu % 2).to_string())], gpu);
            for _ in 0..20 {
                job.launch(10, "gemm", 20 * MS);
                job.launch(12, ALL_REDUCE, if gpu < 2 { MS } else { 20 * MS });
            }
            job.exit();
        }
    });
    assert_eq!(findings(&store), []);
}

#[test]
fn findings_open_the_report_in_order_of_time_at_stake() {
    let store = Store::of(|job| {
        // Start-up has more samples than the loop, and must not be blamed.
        job.launch(1, "fill", US);
        job.compute(2, 5 * SECOND);
        for _ in 0..20 {
            job.compute(9, 60 * MS);
            job.upload(10, 1 << 20, "pinned");
            job.blocks = 1;
            job.launch(11, "scan", 15 * MS);
        }
    });
    assert_eq!(
        findings(&store),
        [("starved_input".into(), 10), ("small_grid".into(), 11)]
    );
    let text = store.run(&["report"]);
    assert_mentions(
        &text[..text.find("Summary").unwrap()],
        &["Starved input", "/app/train.py:10", "train.py:9"],
    );
}
