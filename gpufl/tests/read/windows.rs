//! A job that is traced in windows has the right totals for any time.

use std::fs;
use std::time::Duration;

use gpufl_store::{Coverage, Extrapolation, Limits, Retention, Timestamp, WriterOptions};

use crate::support::*;

const MINUTE: u64 = 60 * SECOND;
const INTERVAL: u64 = 10 * SECOND;
const DAMAGED: &str = "are missing or damaged";

/// The minute from now has a window in its middle, which says that the GPU is busy for `percent` of it.
/// The window stands for `stood_ns`.
pub fn minute(job: &mut Job, percent: u64, stood_ns: u64, is_last: bool) {
    let (from, window_start) = (job.now, job.now + 31 * SECOND as i64);
    let process = job.process.clone();
    let part = |start, duration_ns| Extrapolation {
        start: Timestamp(start),
        duration_ns,
        window_start: Timestamp(window_start),
        window_duration_ns: 200 * MS,
        factor: duration_ns as f64 / MINUTE as f64,
        is_last: false,
        process: &process,
    };
    job.host.writer.push(&part(window_start, 0));
    (job.now, job.weight) = (window_start, 600.0);
    (0..percent).for_each(|_| job.launch(10, "gemm", MS));
    job.host.writer.push(&Coverage {
        start: Timestamp(window_start),
        duration_ns: 200 * MS,
        state: "window",
        detail: None,
        process: &process,
    });
    for offset in (0..stood_ns).step_by(INTERVAL as usize) {
        let row = part(from + offset as i64, INTERVAL.min(stood_ns - offset));
        job.host.writer.push(&row);
        job.now = row.start.0 + row.duration_ns as i64;
        job.cover("sampled", None);
        job.flush();
    }
    job.host.writer.push(&Extrapolation {
        is_last,
        ..part(job.now, 0)
    });
}

/// Busy for 20% of a minute, 50% of the next, and 80% of the 45 s until it ends.
pub fn three_windows(options: WriterOptions) -> Store {
    let store = Store::empty();
    let mut host = Host::with(&store.path(), "node1", options, START);
    let mut job = host.job(100, &[], 0);
    minute(&mut job, 20, MINUTE, false);
    minute(&mut job, 50, MINUTE, false);
    minute(&mut job, 80, 45 * SECOND, true);
    host.finish();
    store
}

/// GPU time in milliseconds.
fn selected(store: &Store, since: &str, until: &str) -> u64 {
    (store.sum(&["--since", since, "--until", until], &["gemm"]) + MS / 2) / MS
}

#[track_caller]
fn assert_totals(store: &Store) {
    let times = [
        ("+0s", "+999s"),
        ("+0s", "+10s"),
        ("+30s", "+40s"),
        ("+50s", "+70s"),
        ("+160s", "+999s"),
    ];
    let totals = times.map(|(since, until)| selected(store, since, until));
    assert_eq!(totals, [78_000, 2_000, 2_000, 7_000, 4_000]);
}

#[test]
fn a_selected_time_gets_its_share_of_the_windows_that_stand_for_it() {
    let store = three_windows(WriterOptions::default());
    assert_totals(&store);
    assert_eq!(selected(&store, "+91s", "+92s"), 500);

    let report = store.json(&["report", "--since", "+60s", "--until", "+70s"]);
    assert_eq!(report["totals"]["gpu_time_ns"], 5 * SECOND);
    let notes = report["notes"].as_array().unwrap();
    assert!(
        notes.len() == 1 && notes[0].to_string().contains("estimates"),
        "{notes:?}"
    );
    let top = store.run(&["top", "--until", "+70s"]);
    assert_mentions(&top, &["gemm", "5.00 s"]);
    assert!(!top.contains("No GPU work"), "{top}");
}

#[test]
fn an_old_jobs_window_counts_twenty_hours_later_and_on_the_next_day() {
    const HOUR: u64 = 60 * MINUTE;
    let evening = Timestamp(START).date().start().0 + 22 * HOUR as i64;
    let store = Store::empty();
    let options = WriterOptions {
        segment_age: Duration::from_secs(3600),
        ..WriterOptions::default()
    };
    let mut host = Host::with(&store.path(), "node1", options, evening);
    minute(&mut host.job(100, &[], 0), 20, 20 * HOUR, true);
    host.finish();
    assert_eq!(selected(&store, "+0s", "+99h"), 4 * HOUR / MS);
    assert_eq!(selected(&store, "+70000s", "+70010s"), 2_000);
    for since in ["+0s", "+19h"] {
        let report = store.json(&["report", "--since", since]);
        assert!(!report["notes"].to_string().contains(DAMAGED), "{since}");
        assert_mentions(&store.run(&["report", "--since", since]), &["train.py:10"]);
    }
}

#[test]
fn aggregates_give_the_same_shares_where_a_windows_file_is_missing() {
    let store = three_windows(WriterOptions {
        segment_age: Duration::from_secs(10),
        ..WriterOptions::default()
    });
    let date = fs::read_dir(store.path().join("kernels")).unwrap().next();
    let files = fs::read_dir(date.unwrap().unwrap().path()).unwrap();
    let mut files = Vec::from_iter(files.map(|file| file.unwrap().path()));
    files.sort();
    fs::remove_file(&files[1]).unwrap();
    assert_totals(&store);
    assert_mentions(&store.json(&["report"])["notes"].to_string(), &[DAMAGED]);
}

#[test]
fn a_window_whose_events_have_expired_still_counts() {
    let raw = Limits {
        age: Some(Duration::from_secs(50)),
        ..Limits::default()
    };
    let store = three_windows(WriterOptions {
        retention: Some(Retention {
            raw,
            ..Retention::default()
        }),
        segment_age: Duration::from_secs(10),
        ..WriterOptions::default()
    });
    let notes = store.json(&["report"])["notes"].to_string();
    assert!(
        notes.contains("expired") && !notes.contains(DAMAGED),
        "{notes}"
    );
    assert_totals(&store);
}

#[test]
fn the_latest_window_stands_in_until_the_next_has_come() {
    let store = Store::of_host(|host| {
        let mut job = host.job(100, &[], 0);
        minute(&mut job, 20, MINUTE, false);
        job.sleep(20 * SECOND);
        job.cover("sampled", None);
    });
    assert_eq!(selected(&store, "+70s", "+999s"), 2_000);
}

#[test]
fn it_stands_in_until_now_for_a_job_that_is_running_and_not_for_one_that_has_ended() {
    let gpu_ms = |is_last| {
        let store = Store::empty();
        let start = Timestamp::now().0 - (MINUTE + SECOND) as i64;
        let mut host = Host::with(&store.path(), "node1", WriterOptions::default(), start);
        minute(&mut host.job(100, &[], 0), 20, MINUTE, is_last);
        host.finish();
        selected(&store, "+59s", "+61s")
    };
    assert_eq!([false, true].map(gpu_ms), [400, 200]);
}
