//! Distributed jobs in which ranks wait for long, or for ever.

use gpufl_store::{Communicator, Stack, Timestamp};
use serde_json::{Value, json};

use crate::support::*;

/// A rank that made its last call as the recording began, and has stood still since.
#[derive(Clone, Copy)]
struct Rank {
    /// Each communicator, with the count of its collectives.
    counts: &'static [(&'static str, u64)],
    leaf: &'static str,
    is_asleep: bool,
    seconds: u64,
    /// That of each row but the last.
    state: &'static str,
    last_state: &'static str,
    last_call: &'static str,
    sends: u64,
    in_graphs: bool,
    went_on: bool,
    /// How much its GPU's memory is used, in percent.
    traffic: u32,
}

const WAITING: Rank = Rank {
    counts: &[("world", 8)],
    leaf: "cuStreamSynchronize",
    is_asleep: false,
    seconds: 40,
    state: "open",
    last_state: "open",
    last_call: "AllReduce",
    sends: 0,
    in_graphs: false,
    went_on: false,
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
                rank.state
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
            went_on: Some(rank.went_on && second == rank.seconds),
            process: &job.process,
            stack: &stack,
        });
    }
}

/// Makes the job a member of some communicators.
pub fn join(job: &mut Job, place: (u32, u32), counts: &'static [(&'static str, u64)]) {
    let rank = Rank {
        counts,
        seconds: 0,
        ..IDLE
    };
    stand(job, place, rank);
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

/// Two ranks that stand still as each pair says, a second apart, and then go on.
fn catching_up(pauses: &[[Rank; 2]]) -> Store {
    Store::of_host(|host| {
        for number in 0..2 {
            let mut job = host.job(100 + number, &[], number);
            job.sleep(u64::from(number) * SECOND);
            for ranks in pauses {
                stand(&mut job, (number, 2), ranks[number as usize]);
                job.sleep(5 * SECOND);
            }
            join(&mut job, (number, 2), &[("world", 99)]);
            job.launch(10, "gemm", MS);
            job.exit();
        }
    })
}

#[test]
fn a_rank_that_slept_on_a_checkpoint_and_then_came_was_late_and_never_hung() {
    let store = catching_up(&[[STUCK, WAITING]]);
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
fn a_rank_is_late_only_if_one_that_is_ahead_waited_for_it() {
    let waited = |pauses: &[[Rank; 2]]| {
        catching_up(pauses).json(&["report"])["late_rank"]["waited_ns"].as_u64()
    };
    let in_broadcast = |rank| Rank {
        last_call: "Broadcast",
        ..rank
    };
    assert_eq!(waited(&[[in_broadcast(STUCK), WAITING]]), Some(39 * SECOND));
    assert_eq!(waited(&[[STUCK, in_broadcast(WAITING)]]), None);

    // The whole job is suspended for longer, with one rank a call ahead.
    let suspended = |counts| Rank {
        counts,
        state: "silent",
        last_state: "silent",
        seconds: 300,
        ..IDLE
    };
    let suspended = [suspended(&[("world", 20)]), suspended(&[("world", 21)])];
    assert_eq!(waited(&[[STUCK, WAITING], suspended]), Some(39 * SECOND));
}

#[test]
fn a_wait_of_hours_has_its_whole_length() {
    let for_hours = |rank| Rank {
        seconds: 3 * 3600,
        ..rank
    };
    let in_graphs = |rank| Rank {
        in_graphs: true,
        ..rank
    };
    for ranks in [
        [WAITING, STUCK],
        [SPINNING; 2],
        [WAITING, IDLE].map(in_graphs),
    ] {
        let report = standing(&ranks.map(for_hours)).json(&["report"]);
        assert_eq!(report["hangs"][0]["waited_ns"], 3 * 3600 * SECOND);
    }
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

#[test]
fn a_long_collective_that_finishes_just_before_the_end_is_no_hang() {
    for last_state in ["closed", "ended"] {
        let ended = |went_on| Rank {
            last_state,
            went_on,
            ..SPINNING
        };
        let hangs = [false, true].map(|went_on| verdicts(&[ended(went_on); 2]).len());
        assert_eq!(hangs, [1, 0], "{last_state}");
    }
}
