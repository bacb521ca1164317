//! A filter reads only the files and rows that it needs. A file that is read is noticed by damaging
//! it, since a report names each damaged file that it meets.

use std::path::PathBuf;
use std::time::Duration;

use gpufl_store::communicator_state::ENDED;
use gpufl_store::{Communicator, Stack, Table, Timestamp, WriterOptions};

use crate::support::*;

const DAY: i64 = 86_400 * SECOND as i64;

fn record(store: &Store, name: &str, start: i64, seconds: u64) {
    let options = WriterOptions {
        segment_age: Duration::from_secs(5),
        ..WriterOptions::default()
    };
    let mut host = Host::with(&store.path(), name, options, start);
    let mut job = host.job(100, &[("job_id", name)], 0);
    for _ in 0..seconds / 10 {
        job.launch(10, "gemm", SECOND);
        job.sleep(10 * SECOND - LAUNCH_NS);
        job.cover("traced", None);
        job.flush();
    }
    host.finish();
}

/// By date, recording and sequence.
fn files(store: &Store, tables: &[Table]) -> Vec<PathBuf> {
    let opened = gpufl_store::Store::open(&[store.path()]).unwrap();
    let parts = tables
        .iter()
        .flat_map(|&table| opened.scan(table).parts().unwrap());
    Vec::from_iter(parts.map(|part| store.path().join(part.relative_path())))
}

#[track_caller]
fn assert_unread(store: &Store, files: &[PathBuf], filters: &[&str], kernels: u64) {
    let words = [&["report"], filters].concat();
    let before = store.json(&words);
    assert_eq!(before["totals"]["kernel_count"], kernels);
    assert!(!files.is_empty());
    files
        .iter()
        .for_each(|file| std::fs::write(file, "junk").unwrap());
    assert_eq!(store.json(&words), before);
    assert_mentions(&store.run(&["report"]), &["Skipped"]);
}

#[test]
fn a_time_opens_few_files_of_a_long_recording() {
    let store = Store::empty();
    record(&store, "node1", START, 2800);
    let kernels = files(&store, &[Table::Kernels]);
    assert!(kernels.len() > 129, "{}", kernels.len());
    // The newest file and every 128th before it tell the times of the others.
    let far = kernels[10..]
        .iter()
        .rev()
        .enumerate()
        .filter(|(n, _)| n % 128 != 0);
    let far = Vec::from_iter(far.map(|(_, file)| file.clone()));
    assert_unread(&store, &far, &["--since", "+20s", "--until", "+40s"], 2);
}

#[test]
fn a_time_leaves_out_other_dates_and_the_lookups_of_other_recordings() {
    let store = Store::empty();
    record(&store, "node1", START - 3 * DAY, 20);
    record(&store, "node1", START + 3 * DAY, 20);
    let mut others = files(&store, Table::ALL);
    record(&store, "node2", START - 3600 * SECOND as i64, 20);
    others.extend(files(
        &store,
        &[Table::Stacks, Table::Processes, Table::Devices],
    ));
    record(&store, "node1", START, 20);
    let filters = [
        "--since",
        "2025-03-01T12:00:00Z",
        "--until",
        "2025-03-01T12:00:14Z",
    ];
    assert_unread(&store, &others, &filters, 2);
}

#[test]
fn a_label_leaves_out_other_hosts() {
    let store = Store::empty();
    record(&store, "node1", START, 20);
    let tables = [
        Table::Kernels,
        Table::Aggregates,
        Table::Coverage,
        Table::Stacks,
    ];
    let others = files(&store, &tables);
    record(&store, "node2", START, 30);
    assert_unread(&store, &others, &["--match", "job_id=node2"], 3);
}

#[test]
fn a_short_time_in_a_large_file_has_its_events_and_its_idle_gpus() {
    let store = Store::of_host(|host| {
        let mut stalled = host.job(100, &[], 0);
        stalled.launch(10, "before", MS);
        stalled.sleep(100 * SECOND);
        stalled.launch(11, "after", MS);
        stalled.exit();
        let mut busy = host.job(101, &[], 1);
        for _ in 0..20_000 {
            busy.launch(20, "gemm", 4 * MS);
            busy.sleep(5 * MS - LAUNCH_NS);
        }
        busy.exit();
    });
    let report = store.json(&["report", "--since", "+43s", "--until", "+57s"]);
    assert_eq!(report["totals"]["kernel_count"], 2800);
    assert_eq!(report["totals"]["busy_ns"], 2800 * 4 * MS);
    assert_eq!(report["totals"]["idle_ns"], 14 * SECOND + 2800 * MS);
    let opened = gpufl_store::Store::open(&[store.path()]).unwrap();
    let at = |seconds| Timestamp(START + seconds * SECOND as i64);
    let batches = opened
        .scan(Table::Kernels)
        .since(at(43))
        .until(at(57))
        .batches();
    let rows: usize = batches
        .unwrap()
        .map(|batch| batch.unwrap().num_rows())
        .sum();
    assert_eq!(
        rows,
        2800 + 4,
        "each process adds a row before and a row after"
    );
}

#[test]
fn a_filter_still_finds_the_rank_on_another_host_that_a_job_waits_for() {
    let store = Store::empty();
    // Rank 1 ends with its host, ten minutes before the selected time.
    for (rank, seconds, state) in [(0, 700, "open"), (1, 5, ENDED)] {
        let mut host = Host::new(&store.path(), &format!("node{rank}"));
        let mut job = host.job(100, &[("rank", &rank.to_string())], rank);
        let stack = Stack::new(frames(&[
            "main",
            ["cuStreamSynchronize", "exit"][rank as usize],
        ]));
        for second in (5..=seconds).step_by(5) {
            job.launch(10, "gemm", MS);
            job.sleep(5 * SECOND - LAUNCH_NS);
            job.cover("traced", None);
            job.host.writer.push(&Communicator {
                time: Timestamp(job.now),
                communicator: "c",
                state,
                rank: Some(rank),
                ranks: Some(2),
                local_ranks: 1,
                collectives: 8 - u64::from(rank),
                sends: 0,
                receives: 0,
                last_call: Some("AllReduce"),
                last_bytes: 4,
                quiet_ns: second * SECOND,
                asleep_ns: 0,
                in_graphs: false,
                went_on: None,
                process: &job.process,
                stack: &stack,
            });
        }
        host.finish();
    }
    let all = store.json(&["report"]);
    assert_eq!(all["hangs"][0]["ranks"][0]["host"], "node1");
    for filters in [&["--match", "rank=0"][..], &["--since", "+600s"]] {
        let report = store.json(&[&["report"], filters].concat());
        assert_eq!(report["hangs"], all["hangs"], "{filters:?}");
    }
}
