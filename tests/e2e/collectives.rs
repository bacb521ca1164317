//! Distributed jobs, with a fake NCCL that gives a profiler what the real one does.

use gpufl_tests::workload::Workload;
use serde_json::{Value, json};

use crate::support::{
    Recording, Running, Session, assert_mentions, built, line_of, python, run, script, wait_until,
};

pub fn nccl() -> String {
    built(Workload::library("fake_nccl.c", "libnccl.so.2"))
}

pub fn native_rank() -> String {
    built(Workload::program("ranks.c").link(nccl().as_ref()))
}

/// The fields of each of a list's rows.
pub fn columns(rows: &Value, fields: &[&str]) -> Value {
    let rows = rows.as_array().unwrap().iter();
    Value::from_iter(
        rows.map(|row| Value::from_iter(fields.iter().map(|it| row.pointer(it).cloned()))),
    )
}

#[test]
fn calls_groups_and_replays_have_their_communicator_and_bytes() {
    let recording = Session::new().record(&[&native_rank(), "forms"]);
    assert_eq!(
        recording.sql(
            "SELECT collective, ltrim(communicator, '0'), sequence, calls, bytes, duration_ns
             FROM collectives ORDER BY start"
        ),
        [
            &["AllGather|a1|1|1|4000|4000", "AllGather|a1|2|1|4000|4000"][..],
            &["AllGather|a1|3|1|4000|4000", "AllReduce|a|3|3|6000|6000"],
            // What a rank sends to itself is left out.
            &["SendRecv|a|null|8|300|800"],
            &["AllReduce|a|null|1|7000|7000"; 5],
            &["AllGather|c|1|1|900|900", "AllGather|c|2|1|900|900"],
        ]
        .concat()
    );
    assert_eq!(
        recording.sql(
            "SELECT ltrim(communicator, '0'), state, rank, ranks, collectives, sends, receives, went_on
             FROM communicators WHERE state != 'open' ORDER BY 1"
        ),
        [
            "a|ended|1|4|4|4|4|true",
            "a1|closed|0|2|3|0|0|true",
            "c|ended|5|8|2|0|0|true"
        ]
    );
    let report = recording.report();
    let fields = ["/name", "/count", "/exposed_ns", "/bus_bytes_per_second"];
    assert_eq!(
        columns(&report["collectives"], &fields),
        json!([
            ["AllReduce", 5, 35_000, 1.5e9],
            ["AllGather", 3, 12_000, 1e9],
            ["AllReduce", 3, 6000, 1.5e9],
            ["AllGather", 2, 1800, 7e9],
            ["SendRecv", 8, 800, 0.375e9],
        ])
    );
    assert_eq!(report["collectives"][2]["source"]["function"], "gradients");
    recording.assert_nothing_lost();
}

#[test]
fn no_payload_harms_the_job_or_its_other_communicators() {
    let recording = Session::new().record(&[&native_rank(), "bad_payloads"]);
    let rows = recording.sql("SELECT ltrim(communicator, '0'), sequence, bytes FROM collectives");
    assert_eq!(rows, ["a|1|5000"]);
    assert_eq!(
        Vec::from_iter(recording.losses().into_keys()),
        ["nvtx_buffer_full"]
    );
}

#[test]
fn the_late_rank_is_named_with_the_line_where_it_lost_the_time() {
    let ranks = r#"for rank in 0 1 2; do CUDA_VISIBLE_DEVICES=$rank "$@" $rank late & done; wait"#;
    let job = [
        "sh",
        "-c",
        ranks,
        "sh",
        &python("3.12"),
        &script("ranks.py"),
        &nccl(),
    ];
    let report = Session::new()
        .with("CUDA_SIM_DEVICES", 3)
        .record(&job)
        .report();
    let mut findings = report["findings"].as_array().unwrap().iter();
    let finding = findings.find(|it| it["kind"] == "straggler").unwrap();
    assert_eq!(finding["source"]["line"], line_of("ranks.py", "delay"));
    let evidence = finding["evidence"].as_str().unwrap();
    assert_mentions(
        evidence,
        &[
            "Rank 1 (",
            "communicator 0000000000000abc",
            "2 ranks 11.0 ms",
        ],
    );
    let fields = ["/ranks", "/count", "/total_ns", "/waiting_ns"];
    let expected = json!([[3, 60, 460_000_000, 400_000_000]]);
    assert_eq!(columns(&report["collectives"], &fields), expected);
    assert_eq!(report["hangs"], json!([]));
}

/// Lets a recorded rank go quiet until its stack is stored with `function` in it, and then lets it finish.
pub fn finish_once_quiet(session: &Session, mut job: Running, function: &str) -> Recording {
    job.expect("ready");
    let store = session.path("recording");
    let export = [
        "export",
        &store,
        "--format=ndjson",
        "--table=communicators,stacks",
    ];
    wait_until("its stack is stored", || {
        run(&mut session.gpufl(&export)).stdout.contains(function)
    });
    job.ask("");
    job.send("");
    session.recording(job.finish().succeeded())
}

/// The quiet rank's stack must have `function` in it, and reach its root.
fn go_quiet(arguments: &[&str], function: &str) {
    let session = Session::new();
    let job = session.start_record(
        &[],
        &[&[&*native_rank(), "serves", "0"], arguments].concat(),
    );
    let recording = finish_once_quiet(&session, job, function);
    let stacks = recording.sql(&format!(
        "SELECT DISTINCT frames[1].function,
             list_has_all([it.function FOR it IN frames], ['main', 'serves', '{function}'])
         FROM communicators JOIN stacks USING (stack_id) WHERE len(frames) > 0"
    ));
    assert_eq!(stacks, ["_start|true"]);
    assert_eq!(recording.report()["hangs"], json!([]));
}

#[test]
fn a_blocked_ranks_stack_is_taken_without_disturbing_its_system_call() {
    go_quiet(&[], "load_batch");
}

#[test]
fn a_spinning_rank_has_the_stack_of_its_last_cpu_sample() {
    go_quiet(&["spinning"], "spin");
}
