//! Distributed jobs: collectives, late ranks and hangs.

use gpufl_store::{Collective, Communicator, Stack, Timestamp};
use serde_json::{Value, json};

use crate::support::sample::ALL_REDUCE;
use crate::support::*;

fn all_reduce(job: &mut Job, line: u32, communicator: &str, ns: u64) {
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
        sequence: None,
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

/// A rank that made its last call as the recording began, and has stood still since.
#[derive(Clone, Copy)]
struct Rank {
    /// Each communicator, with the count of its collectives.
    counts: &'static [(&'static str, u64)],
    leaf: &'static str,
    is_asleep: bool,
    seconds: u64,
    last_state: &'static str,
    last_call: &'static str,
    sends: u64,
    in_graphs: bool,
    /// How much its GPU's memory is used, in percent.
    traffic: u32,
}

const WAITING: Rank = Rank {
    counts: &[("world", 8)],
    leaf: "cuStreamSynchronize",
    is_asleep: false,
    seconds: 40,
    last_state: "open",
    last_call: "AllReduce",
    sends: 0,
    in_graphs: false,
    traffic: 40,
};
const SPINNING: Rank = Rank {
    traffic: 0,
    ..WAITING
};
const IDLE: Rank = Rank {
    leaf: "read",
    is_asleep: true,
    ..WAITING
};
const STUCK: Rank = Rank {
    counts: &[("world", 7)],
    ..IDLE
};

fn stand(job: &mut Job, (number, size): (u32, u32), rank: Rank) {
    let line = python(HOSTILE, "/app/train.py", 10 + number);
    let stack = Stack::new([vec![line], frames(&[rank.leaf])].concat());
    let start = job.now;
    for (second, &(communicator, collectives)) in (0..=rank.seconds)
        .step_by(5)
        .flat_map(|it| rank.counts.iter().map(move |count| (it, count)))
    {
        let is_world = communicator == "world";
        job.now = start + (second * SECOND) as i64;
        job.measure_traffic(rank.traffic);
        job.host.writer.push(&Communicator {
            time: Timestamp(job.now),
            communicator,
            state: if second == rank.seconds {
                rank.last_state
            } else {
                "open"
            },
            rank: is_world.then_some(number),
            ranks: is_world.then_some(size),
            local_ranks: 1,
            collectives,
            sends: rank.sends,
            receives: 0,
            last_call: Some(rank.last_call),
            last_bytes: 4,
            quiet_ns: second * SECOND,
            asleep_ns: if rank.is_asleep { second * SECOND } else { 0 },
            in_graphs: rank.in_graphs,
            process: &job.process,
            stack: &stack,
        });
    }
}

fn standing(ranks: &[Rank]) -> Store {
    Store::of_host(|host| {
        for (number, rank) in (0..).zip(ranks) {
            let mut job = host.job(100 + number, &[], number);
            stand(&mut job, (number, ranks.len() as u32), *rank);
            job.exit();
        }
    })
}

/// For each hang: whether it is hung, and what each missing rank does.
fn verdicts(ranks: &[Rank]) -> Vec<String> {
    let report = standing(ranks).json(&["report"]);
    Vec::from_iter(list(&report["hangs"]).iter().map(|hang| {
        let missing = list(&hang["ranks"])
            .iter()
            .filter(|it| it["missing"] == true);
        let missing = missing.map(|it| format!(", {} {}", it["rank"], it["state"]));
        let verdict = if hang["hung"] == true { "hung" } else { "wait" };
        format!("{verdict}{}", String::from_iter(missing)).replace('"', "")
    }))
}

#[test]
fn a_missing_rank_is_named_and_is_hung_only_on_evidence() {
    let ended = |rank, seconds| Rank {
        last_state: "ended",
        seconds,
        ..rank
    };
    let other_call = Rank {
        last_call: "AllGather",
        ..WAITING
    };
    let in_graphs = |rank| Rank {
        in_graphs: true,
        ..rank
    };
    let cases = [
        ([WAITING, ended(STUCK, 0), WAITING], "hung, 1 gone"),
        // As after PyTorch's watchdog has killed them all.
        (
            [WAITING, STUCK, WAITING].map(|it| ended(it, 600)),
            "hung, 1 asleep",
        ),
        ([ended(SPINNING, 600); 3], "hung"),
        ([WAITING, WAITING, other_call], "hung, 2 mismatched"),
        // These may yet go on, or were preempted.
        ([WAITING, STUCK, WAITING], "wait, 1 asleep"),
        ([WAITING, STUCK, STUCK], "wait, 1 asleep, 2 asleep"),
        ([WAITING, IDLE, WAITING].map(in_graphs), "wait, 1 asleep"),
        (
            [WAITING, STUCK, WAITING].map(|it| ended(it, 40)),
            "wait, 1 asleep",
        ),
        ([SPINNING; 3], "wait"),
        ([SPINNING, ended(IDLE, 0), SPINNING], "wait, 1 gone"),
    ];
    for (ranks, verdict) in cases {
        assert_eq!(verdicts(&ranks), [verdict]);
    }
    // Of two ranks that disagree, neither is known to be right.
    let both = "hung, 0 mismatched, 1 mismatched";
    assert_eq!(verdicts(&[WAITING, other_call]), [both]);
}

#[test]
fn a_finished_idle_or_slow_job_is_not_hung() {
    let until = |rank, seconds| Rank { seconds, ..rank };
    let shut_down = |rank| Rank {
        last_state: "ended",
        ..until(rank, 900)
    };
    let killed = Rank {
        last_state: "ended",
        seconds: 0,
        ..STUCK
    };
    // Idle, in long kernels, in a short wait, on a host whose store stops, and beside an untold last call.
    for ranks in [
        [IDLE; 2],
        [WAITING, IDLE],
        [WAITING; 2],
        [SPINNING, WAITING],
        [Rank { traffic: 0, ..IDLE }; 2],
        [WAITING, STUCK].map(|it| until(it, 5)),
        [WAITING, until(STUCK, 5)],
        [IDLE, killed],
    ] {
        assert_eq!(verdicts(&ranks), [""; 0]);
    }
    let cases = [
        (
            [
                WAITING,
                Rank {
                    is_asleep: false,
                    ..STUCK
                },
            ],
            "wait, 1 running",
        ),
        ([WAITING, STUCK].map(|it| until(it, 900)), "wait, 1 asleep"),
        // Servers that wait for their next request, also as they are shut down.
        (
            [
                Rank {
                    last_call: "Broadcast",
                    ..WAITING
                },
                STUCK,
            ]
            .map(shut_down),
            "wait, 1 asleep",
        ),
        (
            [
                Rank {
                    sends: 1,
                    ..WAITING
                },
                IDLE,
            ],
            "wait, 1 asleep",
        ),
    ];
    for (ranks, verdict) in cases {
        assert_eq!(verdicts(&ranks), [verdict]);
    }
}

#[test]
fn a_rank_that_is_held_up_in_another_communicator_is_not_blamed() {
    let waits = |counts| Rank { counts, ..WAITING };
    let stuck = Rank {
        counts: &[("world", 7), ("pair", 3)],
        ..STUCK
    };
    let chain = [WAITING, waits(&[("world", 7), ("pair", 4)]), stuck];
    assert_eq!(verdicts(&chain), ["wait, 2 asleep"]);
    let cycle = [
        waits(&[("world", 8), ("pair", 3)]),
        waits(&[("world", 7), ("pair", 4)]),
    ];
    assert_eq!(verdicts(&cycle), ["hung, 0 deadlocked, 1 deadlocked"]);
}

#[test]
fn a_hang_opens_the_report_and_shows_each_ranks_stack_as_text() {
    let store = standing(&[WAITING, STUCK]);
    let text = store.run(&["report", "--pid", "100"]);
    assert_mentions(
        &text,
        &[
            "Long wait: rank 1 (pid 101 on node1) has not arrived at AllReduce",
            "train.py:10",
            "train.py:11",
        ],
    );
    let top = store.run(&["top", "--once", "--since", "+30s"]);
    assert_mentions(&top, &["rank 1 (pid 101", "asleep", "waiting"]);
    assert!(!text.contains('\x1b') && !top.contains('\x1b'));
    assert!(
        !store
            .run(&["report", "--format", "html"])
            .contains("<img src=x")
    );
    let earlier = store.json(&["report", "--until", "+12s"]);
    assert_eq!(earlier["hangs"][0]["waited_ns"], 10 * SECOND);
    assert_mentions(
        &standing(&[SPINNING; 2]).run(&["top", "--once", "--since", "+30s"]),
        &[
            "Long wait: after the same calls, 2 ranks waited",
            "train.py:11",
        ],
    );
}

#[test]
fn a_rank_that_slept_on_a_checkpoint_and_then_came_was_late_and_never_hung() {
    let store = Store::of_host(|host| {
        for (number, rank) in [(0, STUCK), (1, WAITING)] {
            let mut job = host.job(100 + number, &[], number);
            job.sleep(u64::from(number) * SECOND);
            stand(&mut job, (number, 2), rank);
            job.sleep(5 * SECOND);
            let caught_up = Rank {
                counts: &[("world", 9)],
                seconds: 0,
                ..WAITING
            };
            stand(&mut job, (number, 2), caught_up);
            job.launch(10, "gemm", MS);
            job.exit();
        }
    });
    let during = store.json(&["report", "--until", "+42s"]);
    assert_eq!(
        json!([during["hangs"][0]["hung"], during["late_rank"]]),
        json!([false, null])
    );
    let after = store.json(&["report"]);
    let (late, rank) = (&after["late_rank"], &after["late_rank"]["ranks"][0]);
    assert_eq!(
        json!([after["hangs"], late["waited_ns"], rank["source"]["line"]]),
        json!([[], 39 * SECOND, 10])
    );
    assert_eq!(late["since"], during["hangs"][0]["since"]);
    assert_mentions(
        &store.run(&["report"]),
        &["Late rank: rank 0 (pid 100 on node1) kept 1 rank waiting"],
    );
    let later = store.json(&["report", "--since", "+42s"]);
    assert_eq!(later["late_rank"], Value::Null);
}

#[test]
fn a_neighbours_gpu_neither_hides_nor_feigns_a_collective_that_does_not_finish() {
    let waits = |own, neighbours| {
        let store = Store::of_host(|host| {
            for number in 0..3 {
                let mut job = host.job(100 + number, &[], number);
                let traffic = if number < 2 { own } else { neighbours };
                job.sleep(35 * SECOND);
                crate::neighbours::hold_memory(&mut job);
                job.measure_traffic(traffic);
                job.now = START;
                if number < 2 {
                    stand(&mut job, (number, 2), Rank { traffic, ..WAITING });
                }
            }
        });
        list(&store.json(&["report"])["hangs"]).len()
    };
    assert_eq!([waits(0, 40), waits(40, 0)], [1, 0]);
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
            stand(
                &mut job,
                (rank, 4),
                Rank {
                    counts,
                    seconds: 0,
                    ..IDLE
                },
            );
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
