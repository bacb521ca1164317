//! Recordings that lost records, lost files, or repeat one another.

use std::fs;
use std::path::PathBuf;

use gpufl_store::{Loss, Timestamp, WriterOptions};
use serde_json::{Value, json};

use crate::support::*;

fn lose(job: &mut Job, reason: &str, count: u64) {
    job.host.writer.push(&Loss {
        time: Timestamp(job.now),
        reason,
        count,
        detail: None,
        process: Some(&job.process),
    });
}

/// Kernels of 10 ms, back to back.
fn work(job: &mut Job, kernels: u64) {
    for _ in 0..kernels {
        job.launch(10, "gemm", 10 * MS);
        job.flush_each_second();
    }
    job.now = job.done();
}

/// A busy GPU, whose agent stops for the time of `lost` kernels and counts them in four ways.
fn stopped(kept: u64, lost: u64) -> Store {
    Store::of(|job| {
        work(job, kept / 2);
        job.sleep(lost * 10 * MS);
        work(job, 10);
        lose(job, "activity_ring_full", lost);
        lose(job, "call_ring_full", lost / 2);
        lose(job, "record_without_launch", 10);
        work(job, kept / 2 - 10);
        lose(job, "launch_without_record", lost / 2);
    })
}

fn milliseconds(report: &Value, field: &str) -> u64 {
    number(&report["totals"][field]) / MS
}

#[track_caller]
fn assert_no_verdict(a: &Store, b: &Store, cause: &str) {
    let words = ["diff", &b.text_path(), "--threshold", "5"];
    let output = a.command(&words).output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert_mentions(&message, &["cannot test the threshold", cause]);
    assert_eq!(output.status.code(), Some(1));
}

#[test]
fn a_stopped_agent_gives_unobserved_time_and_the_share_that_was_lost() {
    let store = stopped(560, 440);
    let report = store.json(&["report"]);
    assert_eq!(milliseconds(&report, "unobserved_ns"), 4400);
    assert_eq!(milliseconds(&report, "idle_ns"), 0);
    assert_eq!(report["totals"]["lost_operations"], 440);
    assert_mentions(&report["notes"].to_string(), &["44.0%", "440 of 1,000"]);
    // The filter keeps a part of the work, and the loss is still a share of all of it.
    let mixed = Store::of(|job| {
        work(job, 59);
        job.launch(11, "adam", MS);
        lose(job, "cupti_dropped", 40);
    });
    let report = mixed.json(&["report", "--kernel", "adam"]);
    assert_eq!(report["totals"]["lost_share"], 0.4);
}

#[test]
fn only_gaps_near_lost_work_stop_being_idle() {
    let pausing = |reason, every| {
        let store = Store::of(|job| {
            for step in 1..=20 {
                work(job, 1);
                job.sleep(5 * SECOND);
                if step % every == 0 {
                    lose(job, reason, 500);
                }
            }
        });
        let report = store.json(&["report"]);
        (
            milliseconds(&report, "idle_ns"),
            list(&report["findings"]).len(),
        )
    };
    assert_eq!(pausing("cupti_dropped", 1), (0, 0));
    assert_eq!(pausing("cupti_dropped", 10), (90_000, 1));
    assert_eq!(pausing("launch_without_record", 20), (95_000, 1));
    assert_eq!(pausing("stack_lost", 1), (100_000, 1));
}

#[test]
fn a_threshold_is_not_passed_by_losing_work() {
    let whole = Store::of(|job| work(job, 1000));
    assert_no_verdict(&whole, &stopped(400, 600), "lost 60.0%");
    assert_no_verdict(&stopped(400, 600), &whole, "lost 60.0%");
    assert_no_verdict(&whole, &stopped(1000, 250), "lost 20.0%");
    whole.run(&["diff", &stopped(980, 20).text_path(), "--threshold", "5"]);
}

/// A minute of steps, in several files of each table.
fn training() -> Store {
    let (store, mut options) = (Store::empty(), WriterOptions::default());
    options.segment_age = std::time::Duration::from_secs(15);
    let mut host = Host::with(&store.path(), "node1", options, START);
    let mut job = host.job(100, &[], 0);
    for _ in 0..600 {
        job.upload(9, 1 << 20, "pinned");
        work(&mut job, 10);
    }
    job.exit();
    host.finish();
    store
}

fn kernel_files(store: &Store) -> Vec<PathBuf> {
    let files = fs::read_dir(store.path().join("kernels/date=2025-03-01")).unwrap();
    let mut files = Vec::from_iter(files.map(|file| file.unwrap().path()));
    files.sort();
    assert!(files.len() > 2, "{files:?}");
    files
}

fn cut_short(file: &PathBuf) {
    let bytes = fs::read(file).unwrap();
    fs::write(file, &bytes[..bytes.len() / 2]).unwrap();
}

#[test]
fn aggregates_stand_in_for_missing_and_damaged_files() {
    let whole = training();
    let expected = whole.json(&["report"]);
    assert_eq!(expected["notes"], json!([]));
    let harms: [fn(&Store); 4] = [
        |store| fs::remove_dir_all(store.path().join("kernels")).unwrap(),
        |store| fs::remove_file(&kernel_files(store)[1]).unwrap(),
        |store| fs::remove_file(kernel_files(store).last().unwrap()).unwrap(),
        |store| cut_short(&kernel_files(store)[1]),
    ];
    for harm in harms {
        let store = training();
        harm(&store);
        let report = store.json(&["report"]);
        for field in ["gpu_time_ns", "kernel_count"] {
            assert_eq!(report["totals"][field], expected["totals"][field]);
        }
        assert!(
            milliseconds(&report, "idle_ns") < 50,
            "{}",
            report["totals"]
        );
        assert_eq!(report["findings"], json!([]));
        assert_mentions(&report["notes"].to_string(), &["missing or damaged"]);
        assert_eq!(store.folded(&[]), whole.folded(&[]));
        assert_no_verdict(&whole, &store, "missing or damaged");
    }
}

#[test]
fn a_damaged_file_without_aggregates_is_not_idle_time() {
    let store = training();
    fs::remove_dir_all(store.path().join("aggregates")).unwrap();
    cut_short(&kernel_files(&store)[1]);
    let report = store.json(&["report"]);
    assert_eq!(milliseconds(&report, "idle_ns"), 0);
    assert_eq!(report["findings"], json!([]));
}

#[test]
fn a_part_of_an_interval_is_not_taken_for_missing_events() {
    let report = training().json(&["report", "--since", "+18s", "--until", "+42s"]);
    assert_eq!(report["notes"], json!([]));
}

#[test]
fn hidden_files_give_no_note_and_foreign_ones_fail_no_threshold() {
    let store = training();
    let file = &kernel_files(&store)[0];
    let twin = format!("._{}", file.file_name().unwrap().display());
    let folder = store.path().join("kernels");
    for path in [
        file.with_file_name(twin),
        folder.join("._date=2025-03-01"),
        folder.join(".DS_Store"),
    ] {
        fs::write(path, "Mac OS X").unwrap();
    }
    assert_eq!(store.json(&["report"])["notes"], json!([]));
    fs::write(folder.join("notes.txt"), "").unwrap();
    assert_mentions(
        &store.json(&["report"])["notes"].to_string(),
        &["notes.txt"],
    );
    store.run(&["diff", "run1", "--threshold", "0"]);
}

/// Records the `seconds` of one job that runs a kernel in the middle of each second.
fn follow(store: &Store, seconds: std::ops::Range<i64>) {
    let start = START + seconds.start * SECOND as i64;
    let mut host = Host::with(&store.path(), "node1", WriterOptions::default(), start);
    let mut job = host.job(100, &[], 0);
    for second in seconds {
        job.sleep(SECOND / 2);
        job.launch(10, "gemm", MS);
        lose(&mut job, "stack_lost", 1);
        job.now = START + (second + 1) * SECOND as i64;
    }
    job.exit();
    host.finish();
}

#[test]
fn a_job_that_two_recordings_followed_counts_once() {
    for (first, second) in [
        (0..100, 0..100),
        (0..100, 23..47),
        (0..60, 35..100),
        (0..50, 50..100),
    ] {
        let (agent, recording, shared) = (Store::empty(), Store::empty(), Store::empty());
        for (store, seconds) in [(&agent, first), (&recording, second)] {
            follow(store, seconds.clone());
            follow(&shared, seconds);
        }
        for report in [
            agent.json(&["report", &recording.text_path()]),
            shared.json(&["report"]),
        ] {
            assert_eq!(report["totals"]["kernel_count"], 100);
            assert_eq!(report["coverage"][0]["total_ns"], 100 * SECOND);
            assert_eq!(report["losses"], json!({"stack_lost": 100}));
            assert_eq!(list(&report["notes"]).len(), 1, "{}", report["notes"]);
        }
        let rows = shared.run(&["export", "--format", "ndjson", "--table", "kernels"]);
        assert_eq!(rows.lines().count(), 100);
    }
}

#[test]
fn a_job_counts_once_where_either_recording_has_only_aggregates() {
    for bare in 0..2 {
        let stores = [Store::empty(), Store::empty()];
        follow(&stores[0], 0..100);
        follow(&stores[1], 23..47);
        fs::remove_dir_all(stores[bare].path().join("kernels")).unwrap();
        let report = stores[0].json(&["report", &stores[1].text_path()]);
        assert_eq!(report["totals"]["kernel_count"], 100);
    }
}
