//! Every kernel is counted once, with its own time, device and call site.

use std::collections::BTreeMap;

use crate::support::{Session, assert_mentions, program, run, totals};

/// The launches of `steps` steps under `root`, each weighed by `weigh(its duration)`.
pub fn step_stacks(root: &str, steps: u64, weigh: fn(u64) -> u64) -> BTreeMap<String, u64> {
    let sites = [
        ("site_a;cuLaunchKernel;add", 2, 1000),
        ("wrapper;site_a;cuLaunchKernel;add", 1, 1000),
        ("site_b;cuLaunchKernel;scale<float>", 1, 3000),
    ];
    totals(sites.map(|(site, n, ns)| (format!("{root};steps;{site}"), steps * n * weigh(ns))))
}

#[test]
fn each_call_site_gets_its_launches_and_its_time() {
    let recording = Session::new().record(&[&program("launches.c"), "simple", "250"]);
    assert_eq!(recording.run.stdout, "done\n");
    let stacks = |weigh| step_stacks("main;simple", 250, weigh);
    assert_eq!(recording.profile("launches"), stacks(|_| 1));
    assert_eq!(recording.profile("gpu-time"), stacks(|ns| ns));
    for stack in recording.folded(&[]).keys() {
        assert!(stack.starts_with("launches"), "{stack}");
        assert_mentions(stack, &[";_start;"]);
    }
    recording.assert_nothing_lost();
}

#[test]
fn threads_and_descendants_are_told_apart() {
    let job = r#""$0" threads 300 & ("$0" threads 200 &  wait) & "$0" simple 100; wait"#;
    let recording = Session::new().record(&["sh", "-c", job, &program("launches.c")]);
    let expected = [
        step_stacks("main;threads", 500, |_| 1),
        step_stacks("worker", 3 * 500, |_| 1),
        step_stacks("main;simple", 100, |_| 1),
    ];
    let expected = totals(expected.into_iter().flatten());
    assert_eq!(recording.profile("launches"), expected);
    assert_eq!(
        recording.sql(
            "SELECT count(DISTINCT tid), count(*) AS n FROM kernels GROUP BY process_id ORDER BY n"
        ),
        ["1|400", "4|3200", "4|4800"]
    );
    recording.assert_nothing_lost();
}

#[test]
fn a_burst_loses_nothing() {
    let recording = Session::new().record(&[&program("launches.c"), "burst", "30000"]);
    assert_eq!(
        recording.profile("launches"),
        totals([("main;burst;cuLaunchKernel;empty", 30000)])
    );
    recording.assert_nothing_lost();
}

#[test]
fn every_launch_variant_counts_once_and_has_a_stack() {
    let recording = Session::new().record(&[&program("launches.c"), "variants"]);
    let expected = [
        "plain;cuLaunchKernel;plain",
        "plain;cuLaunchKernel;plain_ptsz",
        "plain;cuLaunchKernel;plain_looked_up",
        "extended;cuLaunchKernelEx;extended",
        "extended;cuLaunchKernelEx;extended_ptsz",
        "extended;cuLaunchKernelEx;extended_looked_up",
        "cooperative;cuLaunchCooperativeKernel;cooperative",
        "cooperative;cuLaunchCooperativeKernel;cooperative_ptsz",
    ];
    assert_eq!(
        recording.profile("launches"),
        totals(expected.map(|stack| (format!("main;variants;{stack}"), 1)))
    );
    assert_eq!(
        recording.sql(
            "SELECT DISTINCT grid_x, grid_y, grid_z, block_x, block_y, block_z, registers,
                 static_shared_bytes, dynamic_shared_bytes, local_bytes, graph_id FROM kernels"
        ),
        ["2|3|4|5|6|7|40|512|2048|16|null"]
    );
    assert_eq!(
        recording.sql("SELECT count(DISTINCT stream) FROM kernels"),
        ["2"]
    );
    recording.assert_nothing_lost();
}

#[test]
fn reordered_gpus_keep_their_uuids() {
    let session = Session::new()
        .with("CUDA_SIM_DEVICES", 4)
        .with("CUDA_VISIBLE_DEVICES", "3,1");
    let recording = session.record(&[&program("launches.c"), "devices"]);
    assert_eq!(
        recording.sql(
            "SELECT name, device_uuid, model, max(sm_count)
             FROM kernels JOIN devices USING (device_uuid) GROUP BY ALL ORDER BY name"
        ),
        [
            "on_0|GPU-51510000-0000-4000-8000-000000000003|Simulated GPU|132",
            "on_1|GPU-51510000-0000-4000-8000-000000000001|Simulated GPU|132"
        ]
    );
}

#[test]
fn a_30_s_kernel_and_the_short_ones_beside_it_get_their_true_durations() {
    let recording = Session::new().record(&[&program("launches.c"), "long_beside_short", "30"]);
    assert_eq!(
        recording.profile("gpu-time"),
        totals([
            ("main;long_beside_short;cuLaunchKernel;long", 30_000_000_000),
            ("main;long_beside_short;cuLaunchKernel;short", 100 * 5000),
        ])
    );
    recording.assert_nothing_lost();
}

#[test]
fn correlation_ids_may_wrap() {
    let session = Session::new().with("CUDA_SIM_FIRST_CORRELATION", u32::MAX - 200);
    let recording = session.record(&[&program("launches.c"), "simple", "100"]);
    assert_eq!(
        recording.profile("launches"),
        step_stacks("main;simple", 100, |_| 1)
    );
    assert_eq!(
        recording.sql("SELECT min(correlation_id), max(correlation_id) FROM kernels"),
        [format!("0|{}", u32::MAX)]
    );
    recording.assert_nothing_lost();
}

#[test]
fn a_record_may_arrive_before_its_launch() {
    let session = Session::new().with("CUDA_SIM_RECORDS_FIRST", 1);
    let recording = session.record(&[&program("launches.c"), "simple", "50"]);
    assert_eq!(
        recording.profile("gpu-time"),
        step_stacks("main;simple", 50, |ns| ns)
    );
    recording.assert_nothing_lost();
}

#[test]
fn a_reused_pid_is_another_process() {
    let recording = Session::new()
        .with_ebpf(true)
        .record(&[&program("same_pid.c"), &program("launches.c")]);
    let mut expected = step_stacks("main;simple", 1, |_| 1);
    expected.insert("main;burst;cuLaunchKernel;empty".into(), 3);
    assert_eq!(recording.profile("launches"), expected);
    assert_eq!(
        recording.sql("SELECT count(DISTINCT pid), count(DISTINCT process_id) FROM kernels"),
        ["1|2"]
    );
}

#[test]
fn a_fork_after_cuda_starts_neither_hangs_nor_repeats_records() {
    let recording = Session::new().record(&[&program("launches.c"), "forks"]);
    assert_eq!(
        recording.profile("launches"),
        totals([
            ("main;forks;launch_named;cuLaunchKernel;before", 10),
            ("main;forks;launch_named;cuLaunchKernel;after", 10),
            ("main;burst;cuLaunchKernel;empty", 7),
        ])
    );
    recording.assert_nothing_lost();
}

#[test]
fn gpu_and_cpu_times_share_the_wall_clock() {
    let now = || std::time::UNIX_EPOCH.elapsed().unwrap().as_nanos();
    let (session, launches) = (Session::new(), program("launches.c"));
    let before = now();
    let recording = session.record(&[&launches, "ticks", "20"]);
    let after = now();
    // Each kernel is idle-launched, so it starts after its own call began and before the next did.
    let query = format!(
        "SELECT count(*) FROM (SELECT *, lead(launched) OVER (ORDER BY start) AS next FROM kernels)
         WHERE epoch_ns(start) BETWEEN {before} AND {after}
           AND start >= launched AND (next IS NULL OR start < next)"
    );
    assert_eq!(recording.sql(&query), ["20"]);
}

#[test]
fn duckdb_and_pyarrow_read_the_parquet() {
    let session = Session::new();
    let job = [&program("launches.c"), "simple", "10"];
    let recording = session.record_with(&["--label", "team=vision"], &job);
    assert_eq!(
        recording.sql(
            "SELECT k.name, sum(k.duration_ns), k.attribution, k.weight, s.frames[-2].function,
                 p.name, p.labels['team'], r.mode
             FROM kernels k JOIN stacks s USING (stack_id) JOIN processes p USING (process_id)
             JOIN recordings r ON r.recording_id = k.recording_id AND r.host = k.host
             GROUP BY ALL ORDER BY 1"
        ),
        [
            "add|30000|exact|1.0|site_a|launches|vision|record",
            "void scale<float>(float*, int)|30000|exact|1.0|site_b|launches|vision|record"
        ]
    );
    assert_eq!(
        recording.sql("SELECT sum(value) FROM aggregates WHERE profile_type = 'gpu-time'"),
        ["60000"]
    );

    let python = gpufl_tests::paths::tool("venv/bin/python3").unwrap();
    let code = "import sys, pyarrow.parquet as pq
table = pq.read_table(sys.argv[1] + '/kernels')
print(table.num_rows, table.schema.field('start').type)";
    let mut pyarrow = std::process::Command::new(python);
    let read = run(pyarrow.args(["-c", code, &recording.path])).succeeded();
    assert_eq!(read.stdout, "40 timestamp[ns, tz=UTC]\n");
}
