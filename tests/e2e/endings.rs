//! Jobs that end with no exit handlers, and jobs whose main thread ends first.

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::main_thread::take_turn_with_perf_events;
use crate::sessions::{debugged, wait_for_sessions};
use crate::support::{
    Agent, Running, Session, assert_mentions, program, python, script, totals, wait_until,
};

const POOL: &str = r#"
import multiprocessing, os, sys
sys.path.insert(0, os.path.dirname(sys.argv[1]))
def work(_):
    import driver
    for _ in range(10):
        driver.launch("pooled")
    driver.finish()
with multiprocessing.get_context("fork").Pool(1) as pool:
    pool.map(work, [0])
"#;

#[test]
fn a_short_job_keeps_all_that_it_waited_for_however_it_ends() {
    let session = Session::new();
    for (how, status) in [("_exit", 0), ("exec", 0), ("15", 143), ("9", 137)] {
        let job = [
            "sh",
            "-c",
            r#""$0" waits $1; echo $?"#,
            &program("endings.c"),
            how,
        ];
        let recording = session.record(&job);
        assert_eq!(recording.run.stdout, format!("{status}\n"));
        assert_eq!(
            recording.sql("SELECT name, count(*), sum(duration_ns) FROM kernels GROUP BY 1"),
            ["awaited|1000|1000000"],
            "{how}"
        );
        recording.assert_nothing_lost();
    }
}

#[test]
fn a_go_program_keeps_all_that_it_waited_for() {
    let job = gpufl_tests::paths::tool("peers/go-job").unwrap();
    let recording = Session::new().record(&[job.to_str().unwrap()]);
    let timed = recording.sql("SELECT name, count(duration_ns) FROM kernels GROUP BY 1");
    assert_eq!(timed, ["from_go|1000"]);
    recording.assert_nothing_lost();
}

#[test]
fn the_calls_that_die_with_a_job_lie_in_unobserved_time() {
    let session = Session::new();
    let job = ["sh", "-c", r#""$0" dies_busy; true"#, &program("endings.c")];
    let recording = session.record(&job);
    let last_call_ns = recording.run.stdout.trim();
    // The job and gpufl each read the wall clock for themselves.
    let covering = format!(
        "SELECT state FROM coverage WHERE epoch_ns(start) + duration_ns > {last_call_ns} - 100000 \
         ORDER BY start DESC LIMIT 1"
    );
    assert_eq!(recording.sql(&covering), ["ended_abruptly"]);
    let report = recording.read("report", &[]);
    assert_mentions(&report, &["its last calls may be missing"]);
    assert!(!report.contains("Nothing was lost"), "{report}");

    let whole = session.record(&[&program("launches.c"), "burst", "10"]);
    assert_mentions(&whole.read("report", &[]), &["Nothing was lost"]);
}

#[test]
fn a_job_that_is_killed_between_windows_says_so() {
    let session = debugged(Session::new()).with("CUDA_SIM_TRACING_NS", 20_000);
    let mut job = session.serve(&[&program("launches.c"), "serve"]);
    let agent = Agent::of(&session, &job, &["--max-overhead", "10%"]);
    wait_for_sessions(&mut job, 2, |job| job.ask("busy 2000"));
    kill(Pid::from_raw(job.pid() as i32), Signal::SIGKILL).unwrap();
    job.wait();
    agent.wait_for(0, "sampled");
    let last = "SELECT state FROM coverage ORDER BY start DESC LIMIT 1";
    assert_eq!(agent.stop().sql(last), ["ended_abruptly"]);
}

#[test]
fn a_pools_worker_keeps_its_kernels() {
    let recording = Session::new().record(&[&python("3.12"), "-c", POOL, &script("driver.py")]);
    let stacks = Vec::from_iter(recording.folded(&["--type", "launches"]));
    let [(stack, 10)] = &stacks[..] else {
        panic!("{stacks:?}");
    };
    assert_mentions(stack, &["work (<string>:7)", ";pooled"]);
    recording.assert_nothing_lost();
}

#[test]
fn work_that_nobody_waits_for_is_collected_all_the_same() {
    let session = Session::new().with_installed_shim();
    let mut job = session.serve(&[&program("endings.c"), "never_waits"]);
    let agent = Agent::of(&session, &job, &[]);
    agent.wait_for(1, "traced");
    job.send("");
    wait_until("they are stored", || agent.metric("launches_total") == 20.0);
    job.finish();
    let store = agent.stop();
    assert_eq!(store.kernel_counts(), totals([("finished", 20)]));
    assert_eq!(store.losses(), totals([("launch_without_record", 1)]));
    assert_eq!(
        store.profile("launches")["main;never_waits;cuLaunchKernel"],
        1
    );
}

#[test]
fn unfinished_work_holds_back_little_of_what_was_launched_with_it() {
    for steps in [0, 2] {
        let session = Session::new().with_installed_shim();
        let mut job = session.serve(&[&program("endings.c"), "runs_ahead", &steps.to_string()]);
        let agent = Agent::of(&session, &job, &[]);
        agent.wait_for(1, "traced");
        job.send("");
        let all_but_20_ms = f64::from(200 + 500 * steps - 20);
        wait_until("the finished work is stored", || {
            agent.metric("launches_total") >= all_but_20_ms
        });
        job.finish();
        let heavy = agent.stop().kernel_counts()["heavy"];
        assert!(heavy >= 200 * (steps as u64 + 1) - 20, "{heavy}");
    }
}

#[test]
fn a_job_ends_with_its_last_thread() {
    let _turn = take_turn_with_perf_events();
    let session = Session::new();
    let mut record = session.start_record(&[], &[&program("endings.c"), "outlived"]);
    record.expect("ready");
    record.ask("work 7");
    let recording = session.recording(record.finish().succeeded());
    assert_eq!(recording.kernel_counts(), totals([("work", 7)]));

    let session = session.with_installed_shim();
    let job = Running::start(&mut session.command(&[&program("endings.c"), "outlived"]));
    job.finish().succeeded();
}

const EXITS_IN_CUINIT: &str = r#"
import ctypes, sys, threading
threading.Thread(target=ctypes.CDLL("libcuda.so.1").cuInit, args=[0], daemon=True).start()
sys.stdin.read()
"#;

#[test]
fn a_job_that_exits_while_another_thread_starts_cuda_ends_as_it_would_alone() {
    let session = debugged(Session::new()).with("CUDA_SIM_INIT_NS", 3_600_000_000_000_u64);
    let mut record = session.start_record(&[], &[&python("3.12"), "-c", EXITS_IN_CUINIT]);
    record.wait_for_stderr("traced: ");
    let recording = session.recording(record.finish().succeeded());
    recording.assert_nothing_lost();
}
