//! PC sampling, SASS metrics and hardware counters. `tests/sim/cupti` says what each engine gives.

use serde_json::json;

use crate::faults::{count_calls, cupti_calls};
use crate::support::{
    Agent, Recording, Running, Session, assert_mentions, line_of, program, run, script, totals,
    wait_until,
};

const CHASE: &str = "chase(unsigned int const*, unsigned int*, unsigned int)";
const ENGINES: [&str; 3] = ["--pc-sampling", "--sass-metrics", "--counters"];

fn job(scenario: &str) -> [String; 3] {
    [program("inside.c"), scenario.into(), script("lines.cubin")]
}

fn record(session: &Session, flags: &[&str]) -> Recording {
    let recording = session.record_with(flags, &job("sites").each_ref().map(String::as_str));
    assert_eq!(recording.run.stdout, "done\n");
    assert_eq!(recording.kernel_counts()[CHASE], 4);
    recording.assert_nothing_lost();
    recording
}

/// Each format's report has these words.
fn assert_reported(recording: &Recording, words: &[&str]) {
    for format in ["text", "markdown", "html"] {
        let report = recording
            .read("report", &["--format", format])
            .replace('\\', "");
        assert_mentions(&Vec::from_iter(report.split_whitespace()).join(" "), words);
    }
}

#[test]
fn samples_extend_each_stack_to_a_line_and_a_reason() {
    let recording = record(
        &Session::new(),
        &["--pc-sampling", "--kernel", r"^(chase\(|fill)"],
    );
    let [load, caller] = ["load", "loop"].map(|name| line_of("lines.cu", name));
    let stalls = recording.profile("stalls");
    let waiting = "chase;chase;follow;[stall long_scoreboard]";
    // Two stacks launched `chase`, and share its samples by their GPU time.
    assert_eq!(
        stalls[&format!("main;sites;thrice;cuLaunchKernel;[estimated];{waiting}")],
        9000
    );
    let replayed = "main;sites;in_graph;cuGraphLaunch;[graph];main;sites;in_graph;cuLaunchKernel";
    assert_eq!(stalls[&format!("{replayed};[estimated];{waiting}")], 3000);
    assert!(
        stalls
            .keys()
            .any(|stack| stack.starts_with("main;sites;cuLaunchKernel;fill;fill"))
    );
    assert_eq!(stalls.values().sum::<u64>(), 4 * 6000);

    let folded = recording.folded(&["--type", "stalls", "--range", "thrice", "--kernel", "chase"]);
    let leaf = format!(
        "(/src/lines.cu:{caller});follow(unsigned int const*, unsigned int) (/src/lines.cu:{load});[stall long_scoreboard]"
    );
    assert_eq!(
        folded
            .iter()
            .find(|(stack, _)| stack.ends_with(&leaf))
            .map(|(_, samples)| *samples),
        Some(9000),
        "{folded:?}"
    );
    assert_eq!(
        recording.sql_totals("SELECT line || ' ' || reason, sum(samples) FROM pc_samples WHERE kernel LIKE 'chase%' GROUP BY 1"),
        totals([(format!("{load} long_scoreboard"), 12_000), (format!("{} selected", line_of("lines.cu", "chase")), 4000)])
    );
    assert_eq!(
        recording.sql("SELECT sum(value) FROM aggregates WHERE profile_type = 'stalls'"),
        ["24000"]
    );

    let inside = &recording.report()["inside_kernels"];
    assert_eq!(
        inside["stalls"][0]["reasons"][0],
        json!({"reason": "long_scoreboard", "samples": 12_000})
    );
    assert_eq!(
        inside["hot_lines"][0]["source"],
        json!({"function": "follow", "file": "/src/lines.cu", "line": load})
    );
    assert_reported(
        &recording,
        &[
            "Hot GPU lines",
            "75.0% of samples are long_scoreboard. Warps wait for loads",
        ],
    );
}

#[test]
fn sass_metrics_show_idle_lanes_and_excess_sectors() {
    let session = Session::new();
    let recording = record(&session, &["--sass-metrics"]);
    let query = "SELECT kernel, sum(instructions), sum(thread_instructions), sum(sectors), sum(ideal_sectors) \
                 FROM sass_metrics WHERE kernel NOT LIKE 'nccl%' GROUP BY 1 ORDER BY 1";
    assert_eq!(
        recording.sql(query),
        [format!("{CHASE}|4|64|128|16"), "fill|1|32|4|4".into()]
    );
    let line = &recording.report()["inside_kernels"]["instruction_lines"][0];
    assert_eq!(
        [
            &line["source"]["line"],
            &line["active_share"],
            &line["excess_sectors"]
        ],
        [
            &json!(line_of("lines.cu", "load")),
            &json!(0.5),
            &json!(112)
        ]
    );
    assert_reported(
        &recording,
        &[
            "Only 50.0% of lanes are active",
            "87.5% of sectors are excess",
            "[instrumented] fill",
        ],
    );

    let limited = record(&session, &["--sass-metrics", "--kernel", "^fill$"]);
    assert_eq!(limited.sql(query), ["fill|1|32|4|4"]);
    let report = limited.report();
    let marked = report["kernels"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|kernel| kernel["instrumented"] == true);
    assert_eq!(
        Vec::from_iter(marked.map(|kernel| &kernel["name"])),
        ["fill"]
    );
}

#[test]
fn counters_belong_to_a_launch_and_its_range() {
    let session = Session::new();
    let recording = record(
        &session,
        &[
            "--counters",
            "dram,sm,sm__cycles_active.sum",
            "--counter-launches",
            "2",
        ],
    );
    // Neither a graph nor a collective is replayed, and a replayed kernel is timed by its counters.
    let measured = "SELECT k.name, k.duration_ns, c.value::BIGINT, c.range_path FROM counters c JOIN kernels k \
                    USING (correlation_id, stack_id) WHERE metric = 'dram__bytes_read.sum' ORDER BY 1";
    let chase = format!("{CHASE}|1000000|1000000000|thrice");
    assert_eq!(recording.sql(measured)[..2], [chase.clone(), chase]);
    assert_eq!(
        recording.sql("SELECT count(DISTINCT correlation_id) FROM counters"),
        ["3"]
    );
    let range = &recording.report()["inside_kernels"]["range_counters"][0];
    assert_eq!(
        [
            &range["name"],
            &range["launches"],
            &range["metrics"]["dram__bytes_read.sum"]
        ],
        [&json!("thrice"), &json!(2), &json!(2e9)]
    );
    assert_reported(
        &recording,
        &[
            "Counters by range",
            "sm__cycles_active.sum",
            "DRAM runs at 75.0% of its peak",
        ],
    );

    let limited = record(&session, &["--kernel", "fill", "--counters"]);
    assert_eq!(
        limited.sql("SELECT kernel, count(*) FROM counters GROUP BY 1"),
        ["fill|9"]
    );
}

#[test]
fn a_wrong_metric_is_named_with_its_near_matches() {
    let recording = record(&Session::new(), &["--counters", "l1,dram__byte_read.sum"]);
    assert_mentions(
        &recording.run.stderr,
        &["no metric `dram__byte_read.sum`; the nearest are dram__bytes_read.sum,"],
    );
}

#[test]
fn flags_that_cannot_work_are_refused_before_the_job_starts() {
    let session = Session::new();
    for (flags, reason) in [
        (
            "--pc-sampling --sass-metrics -- true",
            "CUPTI allows only one",
        ),
        (
            "--pc-sampling --counters -- true",
            "both need the GPU's counters",
        ),
        (
            "--counters l1 --sass-metrics -- true",
            "would measure the patched code",
        ),
        ("--kernel gemm -- true", "give one of them"),
        ("--counters --pid 1", "cannot join a running process"),
        (
            "--counters ocupancy -- true",
            "sm, occupancy, l1, l2, dram, tensor",
        ),
        ("--sass-metrics --kernel ( -- true", "--kernel"),
    ] {
        let arguments = Vec::from_iter(["record"].into_iter().chain(flags.split(' ')));
        assert_mentions(
            &run(&mut session.gpufl(&arguments)).failed().stderr,
            &[reason],
        );
    }
}

#[test]
fn timing_goes_on_with_one_warning_where_an_engine_cannot_run() {
    let old = Session::new().driver("cupti12/libcupti.so.12");
    for (variable, value, cause) in [
        (
            "CUDA_SIM_COUNTERS_ERROR",
            "35",
            "NVreg_RestrictProfilingToAdminUsers=0",
        ),
        ("CUDA_SIM_COUNTERS_ERROR", "26", "dcgmi profile --pause"),
        ("CUDA_SIM_COUNTERS_ERROR", "27", "compute capability"),
        ("GPUFL_CUPTI_PATH", &old, "is too old"),
    ] {
        let session = Session::new().with(variable, value);
        for engine in ENGINES {
            let twice = ["sh", "-c", r#""$@" && "$@""#, "sh"].map(String::from);
            let job = [&twice[..], &job("sites")].concat();
            let recording =
                session.record_with(&[engine], &Vec::from_iter(job.iter().map(String::as_str)));
            assert_eq!(recording.run.stderr.matches(cause).count(), 1, "{engine}");
            assert_eq!(recording.kernel_counts()[CHASE], 8);
            assert_mentions(&recording.report()["notes"].to_string(), &[engine, cause]);
        }
    }
}

#[test]
fn each_call_of_an_engine_may_fail_and_none_is_made_unasked() {
    let session = Session::new();
    let log = session.path("calls");
    let mut session = session.with("CUDA_SIM_LOG", &log);
    let calls_under = |session: &Session, flags: &[&str]| {
        let _ = std::fs::remove_file(&log);
        record(session, flags);
        std::collections::BTreeSet::from_iter(cupti_calls(&log))
    };
    let plain = calls_under(&session, &[]);
    assert!(!plain.iter().any(|call| {
        ["Sampling", "Sass", "Profiler", "Crc"]
            .iter()
            .any(|part| call.contains(part))
    }));
    for engine in ENGINES {
        let calls = Vec::from_iter(calls_under(&session, &[engine]).difference(&plain).cloned());
        assert!(calls.len() > 5);
        session = session.with("FAILURES", calls.join(" "));
        let each = [
            "sh",
            "-ec",
            r#"for f in $FAILURES; do CUDA_SIM_FAIL=$f "$@"; done"#,
            "sh",
        ]
        .map(String::from);
        let job = [&each[..], &job("sites")].concat();
        let recording =
            session.record_with(&[engine], &Vec::from_iter(job.iter().map(String::as_str)));
        assert_eq!(recording.run.stdout, "done\n".repeat(calls.len()));
        assert_eq!(recording.kernel_counts()[CHASE], 4 * calls.len() as u64);
    }
}

#[test]
fn the_agent_samples_a_running_job_in_windows_and_lets_go() {
    let session = Session::new().with_installed_shim();
    let log = session.path("calls");
    let session = session.with("CUDA_SIM_LOG", &log);
    let job: Running = session.serve(&job("busy").each_ref().map(String::as_str));
    let agent = Agent::of(
        &session,
        &job,
        &["--pc-sampling", "--pc-sampling-interval", "500ms"],
    );
    let count = |name| count_calls(&log, name);
    wait_until("two windows have closed", || {
        count("cuptiPCSamplingStop") >= 2
    });
    let store = agent.stop();
    wait_until("the shim gives the sampler back", || {
        count("cuptiPCSamplingDisable") == count("cuptiPCSamplingEnable")
    });
    assert!(
        count("cuptiPCSamplingEnable") >= 2,
        "each window has its own"
    );
    job.finish().succeeded();
    let stalls = store.profile("stalls");
    assert!(
        !stalls.is_empty()
            && stalls
                .keys()
                .all(|stack| stack.starts_with("main;busy;cuLaunchKernel;")),
        "{stalls:?}"
    );
}

#[test]
fn doctor_says_which_engines_there_are() {
    let doctor = |session: Session| run(&mut session.gpufl(&["doctor"])).stdout;
    assert_mentions(&doctor(Session::new()), &[&ENGINES.join(", ")]);
    let old = Session::new().driver("cupti12");
    assert_mentions(
        &doctor(Session::new().with("GPUFL_CUPTI_PATH", old)),
        &["--counters needs the CUPTI of CUDA 12.6"],
    );
}
