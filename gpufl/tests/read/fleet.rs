//! `gpufl fleet`, which has only aggregates, beside `gpufl report`, which has the events.

mod rollups;

use std::path::Path;

use gpufl_store::{Loss, Timestamp, WriterOptions};
use serde_json::{Value, json};

use crate::neighbours::hold_memory;
use crate::support::*;
use crate::windows::three_windows;

fn python() -> String {
    let tools = Path::new(GPUFL).ancestors().nth(2).unwrap().join("tools");
    let python = installed(tools.join("venv/bin/python3").to_str().unwrap());
    python.to_str().unwrap().into()
}

#[track_caller]
fn fleet(store: &Store, options: &[&str]) -> Value {
    store.json(&[&["fleet", "--duckdb", &python()], options].concat())
}

/// Used, wasted and unobserved time, in whole seconds.
fn seconds(time: &Value) -> [u64; 3] {
    ["used_ns", "wasted_ns", "unobserved_ns"].map(|key| (number(&time[key]) + SECOND / 2) / SECOND)
}

/// DuckDB reads times to the microsecond.
#[track_caller]
fn assert_near(found: &Value, wanted: &Value) {
    assert!(
        number(found).abs_diff(number(wanted)) < MS,
        "{found} is not {wanted}"
    );
}

/// Each second, line 10 keeps the GPU busy for `busy_ms`, and then line 30 computes on the CPU.
fn train(job: &mut Job, seconds: u64, busy_ms: u64, state: &str) {
    for _ in 0..seconds {
        let end = job.now + SECOND as i64;
        job.launch(10, "gemm", busy_ms * MS);
        job.wait(20);
        job.compute(30, (end - job.now) as u64);
        job.cover(state, None);
    }
}

/// `llm` has a rank on each of two hosts, and is busy 90% of the time. `vision` has one, at 25%.
fn two_hosts() -> Store {
    let store = Store::of_host(|host| {
        train(
            &mut host.job(100, &[("job_id", "llm")], 0),
            400,
            900,
            "traced",
        );
        let labels = [("service_name", "vision"), ("namespace", HOSTILE)];
        train(&mut host.job(101, &labels, 1), 120, 250, "traced");
    });
    let mut host = Host::new(&store.path(), "node2");
    train(
        &mut host.job(100, &[("job_id", "llm")], 2),
        400,
        900,
        "traced",
    );
    host.finish();
    store
}

#[test]
fn jobs_and_lines_are_ranked_as_a_report_measures_them() {
    let store = two_hosts();
    let ranking = fleet(&store, &[]);
    let jobs = list(&ranking["jobs"]).iter();
    let jobs = jobs.map(|job| json!([job["labels"], seconds(job), job["gpus"], job["hosts"]]));
    assert_eq!(
        Vec::from_iter(jobs),
        [
            json!([{"service_name": "vision", "namespace": HOSTILE}, [30, 90, 0], 1, 1]),
            json!([{"job_id": "llm"}, [720, 80, 0], 2, 2]),
        ]
    );
    let worst = &ranking["lines"][0];
    let wasted = (number(&worst["wasted_ns"]) + SECOND / 2) / SECOND;
    assert_eq!(
        json!([worst["line"], worst["used_ns"], wasted, worst["jobs"]]),
        json!([30, 0, 170, 2])
    );
    let by_use = fleet(&store, &["--sort", "used", "--top", "1"]);
    assert_eq!(by_use["lines"][0]["line"], 10);
    assert_eq!(by_use["lines"][0]["top_job"], json!({"job_id": "llm"}));
    assert_eq!(list(&by_use["jobs"]).len(), 1);

    for filters in [
        &[][..],
        &["--match", "job_id=llm"],
        &[
            "--match",
            "host=node2",
            "--since",
            "+250s",
            "--until",
            "+350s",
        ],
    ] {
        let ranking = fleet(&store, &[filters, &["--sort", "used"]].concat());
        let report = store.json(&[&["report"], filters].concat());
        assert_near(&ranking["totals"]["used_ns"], &report["totals"]["busy_ns"]);
        assert_near(
            &ranking["totals"]["wasted_ns"],
            &report["totals"]["idle_ns"],
        );
        assert_near(
            &ranking["lines"][0]["used_ns"],
            &report["totals"]["gpu_time_ns"],
        );
    }
    let by_host = fleet(&store, &["--group-by", "host,gpu_model"]);
    assert_eq!(by_host["jobs"][1]["labels"]["host"], "node2");
    assert_eq!(seconds(&by_host["jobs"][1]), [360, 40, 0]);

    let text = store.run(&["fleet", "--duckdb", &python()]);
    assert_mentions(
        &text,
        &["2 jobs on 3 GPUs of 2 hosts", "job_id=llm", "train.py:30"],
    );
    assert!(!text.contains(['\x1b', '\u{9b}']) && !text.contains("¶\n"));
}

#[test]
fn a_real_recording_has_the_gpu_time_of_its_report() {
    let (store, fixture) = (Store::empty(), Path::new(env!("CARGO_MANIFEST_DIR")));
    std::fs::remove_dir(store.path()).unwrap();
    std::os::unix::fs::symlink(fixture.join("../tests/fixtures/training"), store.path()).unwrap();
    let (ranking, report) = (fleet(&store, &[]), store.json(&["report"]));
    let (found, wanted) = (&ranking["totals"], &report["totals"]);
    assert_near(&found["used_ns"], &wanted["gpu_time_ns"]);
    let sum =
        |time: &Value, keys: [&str; 2]| json!(number(&time[keys[0]]) + number(&time[keys[1]]));
    assert_near(
        &sum(found, ["used_ns", "wasted_ns"]),
        &sum(wanted, ["busy_ns", "idle_ns"]),
    );
}

#[test]
fn windows_count_for_the_time_that_they_stand_for() {
    let store = three_windows(WriterOptions::default());
    for (filters, wanted) in [
        (&[][..], [78, 87, 0]),
        (&["--since", "+50s", "--until", "+70s"], [7, 13, 0]),
    ] {
        let totals = &fleet(&store, filters)["totals"];
        assert_eq!(
            (seconds(totals), &totals["estimated"]),
            (wanted, &json!(true))
        );
        let report = store.json(&[&["report"], filters].concat());
        assert_near(&totals["used_ns"], &report["totals"]["gpu_time_ns"]);
    }

    // No window stands for the last minute yet.
    let waiting = Store::of_host(|host| {
        let mut job = host.job(100, &[], 0);
        job.weight = 10.0;
        train(&mut job, 60, 50, "sampled");
        job.sleep(60 * SECOND);
        job.cover("sampled", None);
    });
    assert_eq!(seconds(&fleet(&waiting, &[])["totals"]), [30, 30, 60]);
}

#[test]
fn time_that_was_not_seen_is_never_wasted() {
    type Event = fn(&mut Job);
    fn rest(job: &mut Job, state: &str) {
        job.sleep(300 * SECOND);
        job.cover(state, None);
    }
    fn work(job: &mut Job) {
        train(job, 300, 900, "traced");
    }
    // Each fills the second of three buckets, on a GPU of its own.
    let cases: [(&str, Event, [u64; 3]); 5] = [
        ("hung", |job| rest(job, "traced"), [540, 360, 0]),
        ("paused", |job| rest(job, "paused"), [540, 60, 300]),
        ("no window", |job| rest(job, "sampled"), [540, 60, 300]),
        (
            "stranger",
            |job| {
                hold_memory(job);
                job.count_strangers(1);
                work(job);
            },
            [810, 60, 30],
        ),
        (
            "loss",
            |job| {
                job.host.writer.push(&Loss {
                    time: Timestamp(job.now + 100 * SECOND as i64),
                    reason: "cupti_dropped",
                    count: 1,
                    detail: None,
                    process: Some(&job.process),
                });
                work(job);
            },
            [810, 60, 30],
        ),
    ];
    let store = Store::of_host(|host| {
        for ((name, event, _), gpu) in cases.into_iter().zip(0..) {
            let mut job = host.job(100 + gpu, &[("job_id", name)], gpu);
            work(&mut job);
            event(&mut job);
            work(&mut job);
        }
    });
    let ranking = fleet(&store, &[]);
    for (name, _, wanted) in cases {
        let job = list(&ranking["jobs"])
            .iter()
            .find(|job| job["labels"]["job_id"] == name);
        assert_eq!(seconds(job.unwrap()), wanted, "{name}");
    }
    assert_eq!(ranking["lines"][0]["function"], "[not on a CPU]");
}

#[test]
fn a_job_that_holds_a_gpu_and_does_no_work_wastes_it() {
    let store = Store::of(|job| {
        hold_memory(job);
        job.sleep(600 * SECOND);
    });
    assert_eq!(seconds(&fleet(&store, &[])["totals"]), [0, 585, 15]);
}

#[test]
fn a_gpu_counts_once_whoever_shares_or_records_it() {
    let totals = |store: &Store| seconds(&fleet(store, &[])["totals"]);
    let shared = |state: &str, busy_ms| {
        Store::of_host(|host| {
            train(&mut host.job(100, &[], 0), 60, 500, "traced");
            train(&mut host.job(101, &[], 0), 60, busy_ms, state);
        })
    };
    assert_eq!(totals(&shared("traced", 250)), [45, 15, 0]);
    assert_eq!(totals(&shared("paused", 0)), [30, 0, 30]);

    // The second recording is still being written.
    let twice = Store::of(|job| train(job, 30, 500, "traced"));
    let mut host = Host::with(&twice.path(), "node1", WriterOptions::default(), START);
    let mut job = host.job(100, &[], 0);
    train(&mut job, 60, 500, "traced");
    job.sleep(10 * SECOND);
    job.flush();
    assert_eq!(totals(&twice), [30, 30, 0]);
}

#[test]
fn work_on_parallel_streams_hides_no_idle_time() {
    let store = Store::of(|job| {
        for _ in 0..60 {
            job.stream = 1;
            job.launch(11, "reduce", 400 * MS);
            job.stream = 0;
            train(job, 1, 500, "traced");
            job.flush();
        }
    });
    let ranking = fleet(&store, &[]);
    assert_eq!(seconds(&ranking["totals"]), [30, 30, 0]);
    let used = list(&ranking["lines"])
        .iter()
        .map(|it| number(&it["used_ns"]));
    assert_eq!(used.sum::<u64>(), 54 * SECOND);

    std::fs::remove_dir_all(store.path().join("kernels")).unwrap();
    let totals = &store.json(&["report"])["totals"];
    assert_eq!(number(&totals["gpu_time_ns"]), 54 * SECOND);
    assert_near(&totals["busy_ns"], &ranking["totals"]["used_ns"]);
}

#[test]
fn errors_name_the_fix() {
    let store = Store::of(|job| train(job, 1, 500, "traced"));
    let mut without_duckdb = store.command(&["fleet"]);
    let output = without_duckdb.env("PATH", store.path()).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert_mentions(
        &String::from_utf8_lossy(&output.stderr),
        &["needs DuckDB", "pip install"],
    );
    assert_mentions(
        &store.refusal(&["fleet", "--duckdb", "true"]),
        &["true is neither"],
    );
    let refusal =
        |words: &[&str]| store.refusal(&[&["fleet", "--duckdb", &python()], words].concat());
    assert_mentions(&refusal(&["--kernel", "gemm"]), &["no kernel or range"]);
    assert_mentions(
        &refusal(&["--pid", "7"]),
        &["found no GPU time", "Values of pid: 100"],
    );
    let folder = store.path().join("aggregates/date=2025-03-01");
    let file = std::fs::read_dir(folder).unwrap().next().unwrap().unwrap();
    std::fs::write(file.path(), "junk").unwrap();
    assert_mentions(
        &refusal(&[]),
        &[file.file_name().to_str().unwrap(), "damaged"],
    );
}
