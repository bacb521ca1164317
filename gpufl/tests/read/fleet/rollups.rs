//! Rollups change no ranking, and spare it the files that they sum.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use gpufl_query::fleet::{line_of, roll_up};
use gpufl_store::{Access, Loss, Table, Timestamp, WriterOptions};
use serde_json::Value;

use super::{fleet, seconds};
use crate::neighbours::hold_memory;
use crate::support::*;
use crate::windows::minute;

const MINUTE: u64 = 60 * SECOND;

fn as_agent() -> WriterOptions {
    WriterOptions {
        segment_age: Duration::from_secs(420),
        line_of: Some(line_of),
        ..WriterOptions::default()
    }
}

/// For 75 minutes, a job is busy for 30% of the time, which windows tell. Then for five it is traced, and busy
/// for 60%. It loses a record in the 13th minute, and a stranger uses its GPU in the 33rd.
fn record(store: &Store, options: WriterOptions) -> Host {
    let mut host = Host::with(&store.path(), "node1", options, START);
    let mut job = host.job(100, &[], 0);
    for number in 0..75 {
        hold_memory(&mut job);
        job.count_strangers((number == 32).into());
        if number == 12 {
            job.host.writer.push(&Loss {
                time: Timestamp(job.now),
                reason: "cupti_dropped",
                count: 1,
                detail: None,
                process: Some(&job.process),
            });
        }
        job.weight = 1.0;
        let start = job.now;
        job.compute(30 + number % 3, 100 * MS);
        job.now = start;
        minute(&mut job, 30, MINUTE, number == 74);
    }
    job.weight = 1.0;
    for _ in 0..30 {
        let end = job.now + 10 * SECOND as i64;
        job.launch(11, "gemm", 6 * SECOND);
        job.wait(20);
        job.now = end;
        job.cover("traced", None);
        job.flush();
    }
    host
}

fn roll_up_at(store: &Store, minutes: u64) {
    let now = Timestamp(START + (minutes * MINUTE) as i64);
    roll_up(&store.path(), Access::default(), now).unwrap();
}

fn files(store: &Store, table: Table) -> Vec<PathBuf> {
    let parts = gpufl_store::Store::unchecked(&[store.path()]).scan(table);
    let parts = parts.parts().unwrap().into_iter();
    Vec::from_iter(parts.map(|part| store.path().join(part.relative_path())))
}

fn rankings(store: &Store) -> [Value; 3] {
    let cut = ["--since", "+610s", "--until", "+3723s"];
    [&[][..], &cut, &["--since", "+4700s"]].map(|filters| fleet(store, filters))
}

#[test]
fn a_ranking_is_the_same_with_and_without_rollups_and_lines() {
    let (store, earlier) = (Store::empty(), Store::empty());
    record(&store, as_agent()).finish();
    let options = WriterOptions {
        line_of: None,
        ..as_agent()
    };
    record(&earlier, options).finish();
    let expected = rankings(&store);
    assert_eq!(seconds(&expected[0]["totals"]), [1530, 2850, 420]);
    assert_eq!(seconds(&expected[1]["totals"]), [936, 1771, 413]);
    assert_eq!(list(&expected[0]["lines"]).len(), 6);
    for (minutes, count) in [(20, 0), (45, 2), (45, 2), (200, 5)] {
        roll_up_at(&store, minutes);
        assert_eq!(files(&store, Table::Rollups).len(), count, "{minutes}");
    }
    assert_eq!(rankings(&store), expected);
    roll_up_at(&earlier, 45);
    assert_eq!(fleet(&earlier, &[]), expected[0]);

    // Neither what rollups sum nor any stack is read.
    for table in [Table::Aggregates, Table::Coverage, Table::Stacks] {
        for file in files(&store, table) {
            fs::write(file, "junk").unwrap();
        }
    }
    assert_eq!(fleet(&store, &[]), expected[0]);
}

#[test]
fn a_rollup_counts_once_and_only_while_all_its_files_are_there() {
    let store = Store::empty();
    record(&store, as_agent()).finish();
    // Retention has taken the first file.
    let first = &files(&store, Table::Aggregates)[0];
    fs::rename(first, store.beside("expired")).unwrap();
    let expected = fleet(&store, &[]);
    roll_up_at(&store, 200);
    fs::rename(store.beside("expired"), first).unwrap();
    let rollups = files(&store, Table::Rollups);
    let copy = rollups[1].to_str().unwrap().replace("-000001", "-000009");
    fs::copy(&rollups[1], copy).unwrap();
    fs::write(&rollups[2], "junk").unwrap();
    // The first file now comes late, and gets a rollup of its own.
    assert_eq!(seconds(&fleet(&store, &[])["totals"]), [1530, 2850, 420]);
    roll_up_at(&store, 200);
    assert_eq!(files(&store, Table::Rollups).len(), rollups.len() + 3);
    assert_eq!(seconds(&fleet(&store, &[])["totals"]), [1530, 2850, 420]);
    fs::remove_file(first).unwrap();
    assert_eq!(fleet(&store, &[])["totals"], expected["totals"]);
    assert_ne!(seconds(&expected["totals"])[0], 1530);
}

#[test]
fn the_newest_files_and_those_of_a_killed_writer_count_beside_rollups() {
    let store = Store::empty();
    let host = record(&store, as_agent());
    let live = fleet(&store, &[]);
    roll_up_at(&store, 80);
    assert_eq!(files(&store, Table::Rollups).len(), 3);
    assert_eq!(fleet(&store, &[]), live);
    assert_eq!(seconds(&live["totals"]), [1524, 2846, 430]);

    drop(host);
    Host::with(&store.path(), "node1", as_agent(), START).finish();
    roll_up_at(&store, 200);
    let recovered = fleet(&store, &["--sort", "used"]);
    assert_eq!(seconds(&recovered["totals"]), [1530, 2850, 420]);
    // The repaired aggregates name no line, and join those that do.
    assert_eq!(recovered["lines"][1]["line"], 11);
    assert_eq!(recovered["lines"][1]["used_ns"], 180 * SECOND);
}

#[test]
fn a_window_keeps_its_line_while_other_stacks_come_and_go() {
    let store = Store::empty();
    let mut host = Host::with(&store.path(), "node1", as_agent(), START);
    let mut job = host.job(100, &[], 0);
    (100..5000).for_each(|line| job.compute(line, MS));
    job.now = START;
    minute(&mut job, 30, MINUTE, true);
    host.finish();
    fs::remove_dir_all(store.path().join("stacks")).unwrap();
    let line = &fleet(&store, &["--sort", "used"])["lines"][0];
    assert_eq!([&line["line"], &line["used_ns"]], [10, 18 * SECOND]);
}
