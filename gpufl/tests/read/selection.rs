//! Filters, groups, many hosts, estimates, expired events and bad input.

use std::fs;
use std::time::Duration;

use gpufl_store::{Attribution, Limits, ProfileType, Retention, Table, Tier, WriterOptions};
use serde_json::json;

use crate::support::*;

/// Each of two hosts runs one rank, as the same pid, for a minute.
fn fleet() -> Store {
    let store = Store::empty();
    for (rank, name) in [(0, "node1"), (1, "node2")] {
        let mut host = Host::new(&store.path(), name);
        let mut job = host.job(100, &[("rank", &rank.to_string())], rank);
        for second in 0..60 {
            job.now = START + second * SECOND as i64;
            job.range("step", |job| {
                job.range("forward", |job| {
                    job.launch(10, "gemm(int)", (1 + u64::from(rank)) * MS)
                });
                job.launch(11, "adam", 100 * US);
            });
        }
        job.exit();
        host.finish();
    }
    store
}

#[test]
fn every_filter_selects_what_it_says() {
    let store = fleet();
    let second_gpu = format!("gpu_uuid={}", gpu(1).uuid);
    for (options, launches) in [
        (&[][..], 240),
        (&["--since", "+45s"], 60),
        (&["--since", "2025-03-01T12:00:10Z", "--until", "+20s"], 40),
        (&["--pid", "100,7"], 240),
        (&["--kernel", r"^gemm\("], 120),
        (&["--range", "forward"], 120),
        (&["--range", "step"], 240),
        (&["--match", "rank!=0", "--kernel", "adam"], 60),
        (&["--match", "host=node1"], 120),
        (&["--match", &second_gpu], 120),
    ] {
        assert_eq!(
            store.sum(&[options, &["--type", "launches"]].concat(), &[]),
            launches,
            "{options:?}"
        );
        assert_eq!(
            store.json(&[&["report"], options].concat())["totals"]["kernel_count"],
            launches,
            "{options:?}"
        );
        let rows = store.run(
            &[
                &["export", "--format", "ndjson", "--table", "kernels"],
                options,
            ]
            .concat(),
        );
        assert_eq!(rows.lines().count() as u64, launches, "{options:?}");
    }
}

#[test]
fn groups_and_ranges_split_the_time() {
    let store = fleet();
    let report = store.json(&["report", "--group-by", "host,rank"]);
    assert_eq!(
        report["groups"][0]["labels"],
        json!({"host": "node2", "rank": "1"})
    );
    assert_eq!(report["groups"][0]["gpu_time_ns"], 126 * MS);
    assert_eq!(
        store.sum(&["--group-by", "rank"], &["[rank=0];python;"]),
        66 * MS
    );
    assert_eq!(
        store.sum(
            &["--group-by", "range"],
            &["[range=step];[range=forward];python;"]
        ),
        180 * MS
    );
    let step = &report["ranges"][0];
    let fields = ["name", "count", "total_ns", "self_ns"].map(|field| step[field].clone());
    assert_eq!(
        fields,
        [json!("step"), json!(120), json!(192 * MS), json!(12 * MS)]
    );
}

#[test]
fn the_library_query_gives_labelled_samples() {
    let store = fleet();
    let mut query = gpufl_query::Query::new(ProfileType::GpuTime);
    query.group_by = vec!["rank".into(), "pod".into()];
    query.selection.kernel = Some("gemm".parse().unwrap());
    let profile = gpufl_query::profile(&[store.path()], &query).unwrap();
    let samples = profile
        .samples
        .iter()
        .map(|sample| (json!(sample.labels), sample.count, sample.value));
    assert_eq!(
        Vec::from_iter(samples),
        [
            (json!({"rank": "0"}), 60, 60 * MS),
            (json!({"rank": "1"}), 60, 120 * MS)
        ]
    );
}

#[test]
fn allocations_in_windows_are_scaled_and_not_taken_for_memory_in_use() {
    let store = Store::of(|job| {
        job.launch(10, "exact", MS);
        job.weight = 8.0;
        job.allocate(11, 512);
    });
    let row = &store.json(&["report"])["allocations"][0];
    assert_eq!(
        json!([row["count"], row["bytes"], row["estimated"]]),
        json!([8, 4096, true])
    );
    assert_mentions(
        &store.json(&["report"])["notes"].to_string(),
        &["not the memory in use"],
    );
}

#[test]
fn frees_with_no_size_are_kept_apart_from_those_with_one() {
    let store = Store::of(|job| {
        job.launch(10, "exact", MS);
        for bytes in [None, Some(64), None] {
            job.memory_call(12, "cuMemFree", bytes);
        }
    });
    let text = store.run(&["report"]);
    let frees = text.lines().filter(|line| line.contains(" free  "));
    let cells = frees.map(|line| {
        let cells = line.split("  ").map(str::trim).filter(|it| !it.is_empty());
        Vec::from_iter(cells.skip(3).take(2))
    });
    assert_eq!(Vec::from_iter(cells), [["64 B", "1"], ["-", "2"]]);
    let report = store.json(&["report"]);
    let rows = report["allocations"].as_array().unwrap().iter();
    assert_eq!(
        Vec::from_iter(rows.map(|it| json!([it["size_known"], it["bytes"], it["count"]]))),
        [json!([true, 64, 1]), json!([false, 0, 2])]
    );
}

#[test]
fn estimates_are_scaled_and_marked() {
    let store = Store::of(|job| {
        job.launch(10, "exact", MS);
        job.launch_as(10, "exact", MS, |kernel| kernel.duration_ns = None);
        job.launch_as(11, "borrowed", MS, |kernel| {
            kernel.attribution = Attribution::Inferred
        });
        job.weight = 8.0;
        job.launch(12, "weighted", MS);
    });
    let report = store.json(&["report"]);
    let kernels = list(&report["kernels"])
        .iter()
        .map(|k| json!([k["name"], k["count"], k["mean_ns"], k["estimated"]]));
    assert_eq!(
        json!(Vec::from_iter(kernels)),
        json!([
            ["weighted", 8, MS, true],
            ["borrowed", 1, MS, false],
            ["exact", 2, MS, false]
        ])
    );
    assert_eq!(report["totals"]["estimated_ns"], 9 * MS);
    assert_eq!(store.sum(&[], &["[estimated]"]), 9 * MS);
    assert_mentions(
        &store.run(&["report"]),
        &["~8.00 ms", "~1.00 ms", "marked ~"],
    );
}

/// Five minutes of steps by process `pid` on GPU `device`, whose raw events are kept for `raw_age`.
fn five_minutes(pid: u32, device: u32, raw_age: Option<Duration>) -> Store {
    let retention = raw_age.map(|age| Retention {
        raw: Limits {
            bytes: None,
            age: Some(age),
        },
        summary: Limits::default(),
    });
    let (store, mut options) = (Store::empty(), WriterOptions::default());
    (options.retention, options.segment_age) = (retention, Duration::from_secs(25));
    let mut host = Host::with(&store.path(), "node1", options, START);
    let mut job = host.job(pid, &[], device);
    for _ in 0..300 {
        job.range("step", |job| {
            job.allocate(9, 4096);
            job.upload(10, 1 << 20, "pinned");
            job.launch(11, "gemm", 250 * MS);
            job.wait(12);
        });
        job.sleep(750 * MS);
        job.flush_each_second();
    }
    job.exit();
    host.finish();
    store
}

const MINUTE: Option<Duration> = Some(Duration::from_secs(60));

#[test]
fn aggregates_stand_in_where_raw_events_were_left_out() {
    let store = five_minutes(100, 0, None);
    let (folded, whole) = (store.folded(&[]), store.json(&["report"]));
    for table in Table::ALL.iter().filter(|table| table.tier() == Tier::Raw) {
        let _ = fs::remove_dir_all(store.path().join(table.name()));
    }
    let report = store.json(&["report"]);
    assert_eq!(store.folded(&[]), folded);
    assert_eq!(report["totals"]["busy_ns"], whole["totals"]["busy_ns"]);
    assert_mentions(report["notes"][0].as_str().unwrap(), &["left out"]);
    assert_mentions(
        &store.refusal(&["export", "--format", "perfetto", "-o", "trace"]),
        &["cannot be drawn from aggregates"],
    );
}

#[test]
fn one_stores_expiry_hides_nothing_in_another() {
    let (expired, whole) = (five_minutes(100, 0, MINUTE), five_minutes(200, 1, None));
    let both = expired.json(&["report", &whole.text_path()]);
    for (index, alone) in [&expired, &whole]
        .map(|store| store.json(&["report"]))
        .iter()
        .enumerate()
    {
        for field in ["busy_ns", "idle_ns", "queue_delay", "estimated"] {
            assert_eq!(
                both["devices"][index][field], alone["devices"][0][field],
                "{index}: {field}"
            );
        }
    }
    assert_eq!(both["totals"]["kernel_count"], 600);
    let idle = ["--type", "gpu-idle", "--pid", "200"];
    assert_eq!(
        expired.folded(&[&idle[..], &[&whole.text_path()]].concat()),
        whole.folded(&idle)
    );
}

#[test]
fn a_gpu_that_two_stores_share_has_no_more_time_than_the_wall() {
    let (expired, whole) = (five_minutes(100, 0, MINUTE), five_minutes(200, 0, None));
    let report = expired.json(&["report", &whole.text_path()]);
    let parts =
        ["busy_ns", "idle_ns", "unobserved_ns"].map(|field| number(&report["devices"][0][field]));
    assert_eq!(parts.iter().sum::<u64>(), number(&report["wall_ns"]));
}

#[test]
fn aggregates_stand_in_for_expired_events() {
    let (whole, expired) = (five_minutes(100, 0, None), five_minutes(100, 0, MINUTE));
    let rows = expired
        .run(&["export", "--format", "ndjson", "--table", "kernels"])
        .lines()
        .count();
    assert!(rows < 200, "{rows} kernels are left");

    for kind in [
        "gpu-time",
        "launches",
        "sync-wait",
        "transfer-bytes",
        "alloc-bytes",
    ] {
        assert_eq!(
            expired.folded(&["--type", kind]),
            whole.folded(&["--type", kind]),
            "{kind}"
        );
    }
    let (exact, report) = (whole.json(&["report"]), expired.json(&["report"]));
    for field in [
        "/kernels/0/count",
        "/kernels/0/total_ns",
        "/ranges/0/total_ns",
        "/totals/gpu_time_ns",
        "/totals/busy_ns",
    ] {
        assert_eq!(
            report.pointer(field).unwrap(),
            exact.pointer(field).unwrap(),
            "{field}"
        );
    }
    assert_eq!(report["devices"][0]["estimated"], true);
    assert_mentions(report["notes"][0].as_str().unwrap(), &["expired"]);
}

#[test]
fn bad_input_is_refused_with_its_cause_and_its_fix() {
    let store = fleet();
    for (words, parts) in [
        (&["report", "nowhere"][..], &["nowhere"][..]),
        (&["report", "--since", "soon"], &["soon", "10m"]),
        (
            &["report", "--since", "+9s", "--until", "+3s"],
            &["must come before"],
        ),
        (
            &["report", "--since", "10m"],
            &["found no events", "began at 2025-03-01T12:00:00Z"],
        ),
        (
            &["report", "--match", "rank=7"],
            &["rank=7", "Values of rank: 0, 1"],
        ),
        (&["report", "--group-by", "rnak"], &["rnak", "rank"]),
        (&["report", "--kernel", "("], &["unclosed group"]),
        (
            &["report", "-o", "nowhere/report.txt"],
            &["cannot write nowhere/report.txt"],
        ),
        (
            &["export", "--format", "folded", "--type", "cpu-time"],
            &["found no cpu-time"],
        ),
        (
            &[
                "export",
                "--format",
                "folded",
                "--type",
                "sync-wait",
                "--kernel",
                "a",
            ],
            &["no kernel"],
        ),
        (
            &[
                "export", "--format", "perfetto", "--kernel", "absent", "--since", "1s",
            ],
            &["found no events"],
        ),
        (
            &["export", "--format", "ndjson", "--type", "launches"],
            &["leave out --type"],
        ),
    ] {
        assert_mentions(&store.refusal(words), parts);
    }
}

#[test]
fn wrong_options_exit_with_2_and_other_errors_with_1() {
    let store = fleet();
    for (words, code) in [
        (&["diff"][..], 2),
        (
            &["diff", "run1", "--per", "call", "--step-range", "step"],
            2,
        ),
        (&["report", "--no-such-option"], 2),
        (&["report", "nowhere"], 1),
    ] {
        let status = store.command(words).output().unwrap().status;
        assert_eq!(status.code(), Some(code), "{words:?}");
    }
}

#[test]
fn a_damaged_file_is_named_and_the_totals_stay_whole() {
    let store = fleet();
    let mut files = fs::read_dir(store.path().join("kernels/date=2025-03-01")).unwrap();
    let file = files.next().unwrap().unwrap();
    fs::write(file.path(), "not Parquet").unwrap();
    let report = store.json(&["report"]);
    assert_eq!(report["totals"]["kernel_count"], 240);
    assert_mentions(
        &report["notes"].to_string(),
        &[file.file_name().to_str().unwrap()],
    );
}

#[test]
fn a_newer_format_is_refused() {
    let store = fleet();
    store.python("raise_version.py", &["run1"]);
    assert_mentions(&store.refusal(&["report"]), &["version 999", "upgrade"]);
}

#[test]
fn a_process_that_was_not_traced_is_explained() {
    let detail = "found no libcupti.so: install it, or set GPUFL_CUPTI_PATH";
    let store = Store::of_host(|host| {
        let mut job = host.job(100, &[], 0);
        job.sleep(SECOND);
        job.cover("no_cupti", Some(detail));
    });
    assert_mentions(
        &store.run(&["report"]),
        &["No GPU time", "no_cupti", detail],
    );
    assert_mentions(
        &gpufl_report::summary(&store.path()).unwrap(),
        &["pid 100", detail],
    );
    assert_eq!(store.json(&["report"])["kernels"], json!([]));
}

#[test]
fn absurd_durations_break_nothing() {
    let store = Store::of(|job| {
        for line in 0..12 {
            job.stream = line as usize % 2;
            job.range("step", |job| {
                job.launch_as(line % 4, "forged", MS, |kernel| {
                    kernel.duration_ns = Some(u64::MAX)
                })
            });
        }
    });
    for format in ["text", "json", "html"] {
        assert_mentions(&store.run(&["report", "--format", format]), &["forged"]);
    }
    assert_mentions(
        &store.run(&["export", "--format", "flamegraph"]),
        &["forged"],
    );
}
