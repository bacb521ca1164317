//! Distributed jobs: collectives, and the rank that is late to them.

use gpufl_store::Collective;
use serde_json::{Value, json};

use crate::hangs::join;
use crate::support::sample::ALL_REDUCE;
use crate::support::*;

fn all_reduce(job: &mut Job, line: u32, communicator: &str, ns: u64) {
    numbered_all_reduce(job, line, communicator, None, ns)
}

fn numbered_all_reduce(
    job: &mut Job,
    line: u32,
    communicator: &str,
    sequence: Option<u64>,
    ns: u64,
) {
    let mut launched = None;
    job.launch_as(line, ALL_REDUCE, ns, |it| {
        launched = Some((it.start, it.stack.clone()))
    });
    let (start, stack) = launched.unwrap();
    job.host.writer.push(&Collective {
        start,
        duration_ns: ns,
        name: ALL_REDUCE,
        collective: Some("AllReduce"),
        communicator: Some(communicator),
        sequence,
        calls: Some(1),
        bytes: Some(100_000_000),
        weight: job.weight,
        correlation_id: 0,
        range_path: None,
        process: &job.process,
        stack: &stack,
        device: &job.device,
    });
}

/// Four ranks, in two pairs that each reduce before all four do.
fn two_pairs(step: impl Fn(&mut Job, u32)) -> Value {
    let store = Store::of_host(|host| {
        for rank in 0..4 {
            let mut job = host.job(100 + rank, &[], rank);
            let counts: &[_] = if rank < 2 {
                &[("world", 0), ("low", 0)]
            } else {
                &[("world", 0), ("high", 0)]
            };
            join(&mut job, (rank, 4), counts);
            (0..20).for_each(|_| step(&mut job, rank));
            job.exit();
        }
    });
    store.json(&["report"])
}

#[test]
fn the_late_rank_is_the_cause_and_not_its_peer_who_comes_late_to_the_next_collective() {
    let report = two_pairs(|job, rank| {
        job.launch(10, "gemm", 20 * MS);
        job.launch(11, "embedding", if rank == 3 { 11 * MS } else { MS });
        all_reduce(
            job,
            12,
            ["low", "high"][rank as usize / 2],
            if rank == 2 { 11 * MS } else { MS },
        );
        all_reduce(job, 13, "world", if rank < 2 { 12 * MS } else { 2 * MS });
    });
    let [finding] = list(&report["findings"]) else {
        panic!("{}", report["findings"])
    };
    assert_eq!(finding["source"]["line"], 11);
    assert_mentions(finding["evidence"].as_str().unwrap(), &["Rank 3 (pid 103"]);
    let rows = list(&report["collectives"]).iter();
    let rows = rows.map(|it| {
        json!([
            it["communicator"],
            it["ranks"],
            it["waiting_ns"],
            it["bus_bytes_per_second"].as_f64().unwrap().round()
        ])
    });
    let expected = json!([
        ["world", 4, 400 * MS, 75e9],
        ["high", 2, 200 * MS, 100e9],
        ["low", 2, 0, 100e9]
    ]);
    assert_eq!(Value::from_iter(rows), expected);
}

#[test]
fn a_few_calls_that_were_seen_do_not_hide_a_late_rank_in_the_rest() {
    let report = two_pairs(|job, rank| {
        job.launch(11, "embedding", if rank == 3 { 11 * MS } else { MS });
        job.launch(12, ALL_REDUCE, if rank == 3 { MS } else { 11 * MS });
        all_reduce(job, 13, "world", MS);
    });
    let evidence = report["findings"][0]["evidence"].as_str().unwrap();
    assert_mentions(evidence, &["Rank 3 (pid 103"]);
}

#[test]
fn only_the_time_that_no_kernel_hides_is_exposed() {
    let report = two_pairs(|job, _| {
        job.stream = 1;
        all_reduce(job, 12, "world", 10 * MS);
        job.stream = 0;
        job.launch(10, "gemm", 3 * MS);
        job.wait(11);
        all_reduce(job, 13, "world", 2 * MS);
        job.wait(14);
    });
    let rows = list(&report["collectives"]).iter();
    let exposed =
        Vec::from_iter(rows.map(|it| (number(&it["source"]["line"]), number(&it["exposed_ns"]))));
    assert_eq!(exposed, [(12, 80 * 7 * MS), (13, 80 * 2 * MS)]);
}

/// Four ranks that have all inherited the label of rank 0. `late` gives the one that comes 10 ms late to a call.
fn spawned_ranks(late: fn(u64) -> u64) -> Value {
    let store = Store::of_host(|host| {
        for rank in 0..4 {
            let mut job = host.job(100 + rank, &[("rank", "0")], rank);
            join(&mut job, (rank, 4), &[("world", 0)]);
            for call in 1..=20 {
                let delay = 10 * MS * u64::from(late(call) == u64::from(rank));
                job.launch(11, "embedding", MS + delay);
                numbered_all_reduce(&mut job, 13, "world", Some(call), 12 * MS - delay);
            }
            job.exit();
        }
    });
    store.json(&["report"])
}

#[test]
fn ranks_that_share_a_label_go_by_their_numbers_in_nccl() {
    let report = spawned_ranks(|_| 2);
    let evidence = report["findings"][0]["evidence"].as_str().unwrap();
    assert_mentions(evidence, &["Rank 2 (pid 102"]);
}

#[test]
fn the_wait_is_the_same_if_ranks_take_turns_at_being_late() {
    for late in [|_| 2, |call| call % 4] {
        let row = &spawned_ranks(late)["collectives"][0];
        assert_eq!(number(&row["waiting_ns"]), 20 * 3 * 10 * MS);
        assert_eq!(row["bus_bytes_per_second"].as_f64().unwrap().round(), 75e9);
    }
}

#[test]
fn skewed_calls_before_a_capture_give_its_replays_no_wait() {
    let report = two_pairs(|job, rank| {
        if job.now < START + MS as i64 {
            let ns = if rank == 0 { 2 * MS } else { 500 * MS };
            numbered_all_reduce(job, 12, "world", Some(1), ns);
        }
        all_reduce(job, 13, "world", 2 * MS);
        job.wait(14);
    });
    let rows = list(&report["collectives"]).iter();
    let waiting: u64 = rows.map(|it| number(&it["waiting_ns"])).sum();
    assert!(waiting.abs_diff(3 * 498 * MS) < 10, "{waiting}");
}

#[test]
fn ranks_that_are_late_together_are_all_named() {
    let late_from = |first: u32| {
        let report = two_pairs(|job, rank| {
            let delay = if rank >= first { 10 * MS } else { 0 };
            job.launch(10, "gemm", 20 * MS + delay);
            all_reduce(job, 13, "world", 12 * MS - delay);
        });
        report["findings"].clone()
    };
    assert_mentions(
        late_from(2)[0]["evidence"].as_str().unwrap(),
        &[
            "Rank 2 (pid 102",
            "the other 2 ranks 12.0 ms",
            "Rank 3 (pid 103",
        ],
    );
    // One rank that has less to do makes no stragglers of the rest.
    assert_eq!(late_from(1), json!([]));
}
