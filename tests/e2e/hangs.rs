//! Ranks that never arrive, as agents see them.

use std::os::unix::fs::chown;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::collectives::{columns, native_rank, nccl};
use crate::support::{
    Agent, NOBODY, Running, Session, assert_mentions, line_of, program, python, run, script, text,
    wait_until,
};

fn hangs(session: &Session, stores: &[&str]) -> Value {
    let report = run(session.gpufl(&["report", "--format=json"]).args(stores)).stdout;
    serde_json::from_str(&report).map_or(Value::Null, |report: Value| report["hangs"].clone())
}

/// A rank's value of one of the metrics, if the agent has it.
fn metric(agent: &Agent, name: &str, rank: &Running) -> f64 {
    agent.metric(&format!("nccl_{name}{{pid=\"{}\"", rank.pid()))
}

#[test]
fn a_hang_that_blocks_cupti_too_is_named_across_hosts_by_agents_that_came_late() {
    let session = Session::new()
        .with_installed_shim()
        .with("CUDA_SIM_STUCK", "cuptiSubscribe");
    let (python, ranks, nccl) = (python("3.12"), script("ranks.py"), nccl());
    // A rank's stack must be taken with no call that a seccomp filter may kill it for.
    let sandbox = program("no_root.c");
    let ranks = ["0", "1", "2"]
        .map(|rank| session.serve(&[&sandbox, "killing", &python, &ranks, &nccl, rank, "hangs"]));
    let near = Agent::of(&session, &ranks[0], &["--pid", &ranks[1].pid().to_string()]);
    let far = Agent::of(&session, &ranks[2], &[]);
    let agents = [&near, &near, &far];
    let each = |name| [0, 1, 2].map(|rank| metric(agents[rank], name, &ranks[rank]));
    wait_until("the rank is missed", || each("missing_seconds")[1] > 0.0);
    wait_until("the counts are there", || {
        each("collectives_total") == [6.0, 5.0, 6.0]
    });
    assert_eq!(
        each("missing_seconds").map(|it| it > 0.0),
        [false, true, false]
    );
    assert_mentions(
        &far.get("/metrics"),
        &[r#"rank="2",service_name="ranks.py",communicator="0000000000000abc"} 6"#],
    );

    let stores = [near.store(), far.store()];
    let mut hang = Value::Null;
    // Each agent stores its ranks every few seconds, at times of its own.
    wait_until("every rank has waited long", || {
        hang = hangs(&session, &stores)[0].clone();
        hang["waited_ns"].as_u64() >= Some(15_000_000_000)
            && [0, 1, 2].map(|it| &hang["ranks"][it]["state"]) == ["asleep", "waiting", "waiting"]
    });
    // Nothing shows that the read will never return.
    assert_eq!(hang["hung"], false);
    let (stuck, waits) = (line_of("ranks.py", "stuck"), line_of("ranks.py", "waits"));
    assert_eq!(
        columns(&hang["ranks"], &["/rank", "/state", "/source/line"]),
        json!([
            ["1", "asleep", stuck],
            ["0", "waiting", waits],
            ["2", "waiting", waits]
        ])
    );
    assert_mentions(
        &hang["ranks"][1]["frames"].to_string(),
        &["_start", "hangs (", "cuCtxSynchronize"],
    );
    assert_eq!(hangs(&session, &stores[..1])[0]["unseen_ranks"], 1);
    let mut top = String::new();
    wait_until("top, which leaves out the newest rows, has it too", || {
        let once = run(session.gpufl(&["top", "--once"]).args(stores));
        top = once.succeeded().stdout;
        top.contains("Long wait")
    });
    assert_mentions(&top, &["rank 1 (pid", "read_batch", "all_reduce"]);
}

#[test]
fn a_stopped_rank_is_missed_though_its_shim_is_stopped_too() {
    // Both inherit the rank of the one task that starts them.
    let session = Session::new().with_installed_shim().with("SLURM_PROCID", 0);
    let [mut ahead, stopped] =
        ["0", "1"].map(|rank| session.serve(&[&native_rank(), "serves", rank]));
    let agent = Agent::of(&session, &ahead, &["--pid", &stopped.pid().to_string()]);
    wait_until("both have spoken", || {
        agent.metric("nccl_collectives_total") == 20.0
    });
    assert_eq!(metric(&agent, "collectives_total", &stopped), 10.0);
    let metrics = agent.get("/metrics");
    let pid = format!(r#"pid="{}""#, stopped.pid());
    let mut own = metrics.lines().filter(|line| line.contains(&pid));
    assert!(own.all(|line| line.contains(r#"rank="1""#)), "{metrics}");
    stopped.signal(Signal::SIGSTOP);
    ahead.ask("");
    let states = || {
        columns(
            &hangs(&session, &[agent.store()])[0]
                .get("ranks")
                .cloned()
                .unwrap_or(json!([])),
            &["/rank", "/state"],
        )
    };
    wait_until("it is named", || {
        states() == json!([["1", "stopped"], ["0", "waiting"]])
    });
    assert!(metric(&agent, "missing_seconds", &stopped) >= 10.0);
    let export = [
        "export",
        agent.store(),
        "--format",
        "ndjson",
        "--match",
        "rank=1",
    ];
    let rows = run(session.gpufl(&export).args(["--table", "communicators"])).succeeded();
    let pid = format!(r#""pid":{},"#, stopped.pid());
    assert!(!rows.stdout.is_empty() && rows.stdout.lines().all(|row| row.contains(&pid)));
}

#[test]
fn a_rank_that_writes_or_whose_child_computes_is_not_asleep() {
    let session = Session::new().with_installed_shim();
    // Linux counts no blocks for tmpfs, where the session's folder may be.
    let on_disk = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    chown(&on_disk, Some(NOBODY), None).unwrap();
    let saves = ["slow", "saves", &text(&on_disk)];
    let jobs: [&[&str]; 4] = [
        &["serves", "0"],
        &["slow", "writes"],
        &["slow", "computes"],
        &saves,
    ];
    let ranks = jobs.map(|job| session.serve(&[&[&*native_rank()], job].concat()));
    let others = Vec::from_iter(
        ranks[1..]
            .iter()
            .map(|rank| format!("--pid={}", rank.pid())),
    );
    let agent = Agent::of(
        &session,
        &ranks[0],
        &Vec::from_iter(others.iter().map(String::as_str)),
    );
    let each = |name| ranks.each_ref().map(|rank| metric(&agent, name, rank));
    wait_until("the idle rank has slept", || {
        each("asleep_seconds")[0] >= 8.0
    });
    assert_eq!(each("quiet_seconds").map(|it| it >= 5.0), [true; 4]);
    assert_eq!(
        each("asleep_seconds").map(|it| it >= 5.0),
        [true, false, false, false]
    );
}
