//! Whatever CUPTI or the job does wrong, the job is unharmed and the recording says what happened.

use std::collections::BTreeSet;

use gpufl_tests::workload::Workload;

use crate::launches::step_stacks;
use crate::support::{Recording, Session, assert_mentions, built, program, totals};

const ADD: &str = "add";
const SCALE: &str = "void scale<float>(float*, int)";

fn record_ten_steps(session: &Session) -> Recording {
    let recording = session.record(&[&program("launches.c"), "simple", "10"]);
    assert_eq!(recording.run.stdout, "done\n");
    recording
}

fn details(recording: &Recording, state: &str) -> String {
    let query = format!("SELECT DISTINCT detail FROM coverage WHERE state = '{state}'");
    recording.sql(&query).join("\n")
}

/// The lines of a `CUDA_SIM_LOG`, without their pids.
pub fn cupti_calls(log: &str) -> Vec<String> {
    let log = std::fs::read_to_string(log).unwrap_or_default();
    let calls = log.lines().filter_map(|line| line.split_once(' '));
    calls.map(|(_, call)| call.into()).collect()
}

pub fn count_calls(log: &str, name: &str) -> usize {
    cupti_calls(log).iter().filter(|call| *call == name).count()
}

pub fn own_profiler() -> String {
    built(Workload::program("own_profiler.c").flags("-l:libcupti.so.13"))
}

#[test]
fn each_cupti_call_may_fail() {
    let session = Session::new();
    let log = session.path("calls");
    let graphs = program("graphs.c");
    let job = ["sh", "-c", r#""$0" split; exit 3"#, &graphs];
    let mut session = session.with("CUDA_SIM_LOG", &log);
    session.recording(session.start_record(&[], &job).finish());
    let calls = BTreeSet::from_iter(cupti_calls(&log));
    assert!(calls.contains("cuptiSubscribe") && !calls.contains("cuptiFinalize"));

    // One process for each call, failing from the first time and from the second.
    let calls = calls.iter().filter(|call| call.starts_with("cupti"));
    let failures = calls.flat_map(|call| [call.clone(), format!("{call}:2")]);
    let failures = failures.collect::<Vec<_>>();
    session = session.with("FAILURES", failures.join(" "));
    let each =
        r#"for f in $FAILURES; do echo $f $(CUDA_SIM_FAIL=$f "$0" split 2>&1; echo $?); done"#;
    let recording = session.record(&["sh", "-c", each, &graphs]);
    let unchanged = failures.iter().map(|failure| format!("{failure} done 0\n"));
    assert_eq!(recording.run.stdout, unchanged.collect::<String>());

    let explained = recording.sql("SELECT DISTINCT detail FROM coverage WHERE state != 'traced'");
    let needed = [
        "cuptiSubscribe",
        "cuptiEnableCallback",
        "cuptiActivityRegisterCallbacks",
        "cuptiActivityEnable",
        "libcupti.so.13",
    ];
    assert_mentions(&explained.join("\n"), &needed);
    assert_mentions(&recording.run.stderr, &["libcupti.so.13"]);
}

#[test]
fn with_no_cupti_the_fix_is_named() {
    let session = Session::new().without_cupti();
    let nowhere = session.path("driver");
    let recording = record_ten_steps(&session.with("GPUFL_CUPTI_PATH", nowhere));
    assert!(!recording.has_table("kernels"));
    assert_mentions(&details(&recording, "no_cupti"), &["GPUFL_CUPTI_PATH"]);
    assert_mentions(&recording.run.stderr, &["CUPTI", "GPUFL_CUPTI_PATH"]);
}

#[test]
fn a_cupti_too_old_for_the_gpu_is_named_with_its_version() {
    let session = Session::new();
    let old = session.driver("cupti12/libcupti.so.12");
    let session = session
        .with("GPUFL_CUPTI_PATH", &old)
        .with("CUDA_SIM_CUPTI_TOO_OLD", 1)
        .with("CUDA_SIM_CUPTI_VERSION", 22);
    let recording = record_ten_steps(&session);
    assert!(!recording.has_table("kernels"));
    assert_mentions(&recording.run.stderr, &[&old, "12.4", "GPUFL_CUPTI_PATH"]);
}

#[test]
fn cupti_is_found_where_pip_conda_and_the_toolkit_put_it() {
    let places = [
        (
            "VIRTUAL_ENV",
            "lib/python3.12/site-packages/nvidia/cu13/lib",
            13,
        ),
        (
            "VIRTUAL_ENV",
            "lib/python3.12/site-packages/nvidia/cuda_cupti/lib",
            12,
        ),
        ("CONDA_PREFIX", "lib", 13),
        ("CUDA_HOME", "extras/CUPTI/lib64", 12),
    ];
    for (variable, place, major) in places {
        let session = Session::new().without_cupti();
        let root = session.path("root");
        let library = ["cupti12/libcupti.so.12", "libcupti.so.13"][major - 12];
        session.link_driver(library, &format!("{root}/{place}"));
        let recording = record_ten_steps(&session.with(variable, &root));
        let expected = step_stacks("main;simple", 10, |ns| ns);
        assert_eq!(recording.profile("gpu-time"), expected, "{place}");
        assert_mentions(&details(&recording, "traced"), &[&format!(".so.{major}")]);
    }
}

#[test]
fn another_subscriber_keeps_cupti_and_the_conflict_is_reported() {
    let recording = Session::new().record(&[&own_profiler(), "first"]);
    assert_eq!(recording.run.stdout, "100\n");
    let conflict = details(&recording, "conflict");
    assert_mentions(&conflict, &["CUPTI"]);
    assert_mentions(&recording.run.stderr, &[conflict.lines().next().unwrap()]);
}

#[test]
fn a_second_injection_and_an_invalid_symbol_name_do_no_harm() {
    let session = Session::new()
        .with("CUDA_SIM_INJECTIONS", 2)
        .with("CUDA_SIM_BAD_SYMBOL_NAME", 1);
    let counts = record_ten_steps(&session).kernel_counts();
    assert_eq!(counts, totals([(ADD, 30), (SCALE, 10)]));
}

#[test]
fn invalid_times_are_counted_and_kept_out_of_durations() {
    for fault in ["CUDA_SIM_ZERO_TIMES", "CUDA_SIM_REVERSED_TIMES"] {
        let recording = record_ten_steps(&Session::new().with(fault, ADD));
        assert_eq!(recording.losses(), totals([("invalid_timestamp", 30)]));
        assert_eq!(recording.kernel_counts(), totals([(ADD, 30), (SCALE, 10)]));
        assert_eq!(recording.profile("gpu-time").values().sum::<u64>(), 30_000);
        assert_eq!(
            recording.sql(
                "SELECT count(*), count(duration_ns), min(year(start)) > 2000, min(attribution)
                 FROM kernels WHERE name = 'add'"
            ),
            ["30|0|true|exact"]
        );
    }
}

#[test]
fn a_start_before_the_launch_is_counted_and_keeps_its_duration() {
    let recording = record_ten_steps(&Session::new().with("CUDA_SIM_EARLY_START", ADD));
    assert_eq!(recording.losses(), totals([("start_before_launch", 30)]));
    assert_eq!(
        recording.profile("gpu-time"),
        step_stacks("main;simple", 10, |ns| ns)
    );
}

#[test]
fn records_that_cupti_drops_are_counted() {
    let recording = record_ten_steps(&Session::new().with("CUDA_SIM_DROP", ADD));
    assert_eq!(recording.kernel_counts(), totals([(SCALE, 10)]));
    assert_eq!(
        recording.losses(),
        totals([("cupti_dropped", 30), ("launch_without_record", 30)])
    );
    let launches = recording.profile("launches");
    assert_eq!(
        launches["main;simple;steps;wrapper;site_a;cuLaunchKernel"],
        10
    );
    assert_eq!(launches.values().sum::<u64>(), 40);
}

#[test]
fn an_exit_with_a_kernel_still_running_does_not_wait_for_it() {
    let recording = Session::new().record(&[&program("launches.c"), "abandons"]);
    assert_eq!(
        recording.sql("SELECT name, count(*), sum(duration_ns) FROM kernels GROUP BY 1 ORDER BY 1"),
        ["finished|5|5000", "unfinished|1|null"]
    );
    assert_eq!(recording.losses(), totals([("invalid_timestamp", 1)]));
}
