//! Jobs whose main thread has exited. `/proc` and uprobes can then reach them only through another.

use std::sync::{Mutex, MutexGuard, PoisonError};

use nix::sys::signal::Signal;

use crate::sessions::debugged;
use crate::support::{
    Agent, Cgroup, Recording, Running, Session, assert_mentions, program, python, script, totals,
    wait_until,
};

/// Such a job's probes are perf events, which Linux opens and closes one at a time for the whole host.
/// One test's detach would hold up another's attach for over a second, and gpufl counts that as a loss.
pub fn take_turn_with_perf_events() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

fn wait_for_the_main_thread_to_exit(job: &Running) {
    wait_until("the main thread exits", || {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", job.pid()));
        stat.unwrap().contains(") Z ")
    });
}

fn outlived(session: &Session) -> Running {
    let job = session.serve(&["env", "RANK=3", &program("endings.c"), "outlived"]);
    wait_for_the_main_thread_to_exit(&job);
    job
}

fn assert_seven_launches(recording: &Recording) {
    let stacks = Vec::from_iter(recording.profile("launches"));
    let [(stack, 7)] = &stacks[..] else {
        panic!("{stacks:?}");
    };
    let own = ";serve;launch_named;cuLaunchKernel;work";
    assert!(stack.ends_with(own) && !stack.starts_with('['), "{stack}");
    recording.assert_nothing_lost();
}

#[test]
fn an_agent_that_comes_later_traces_every_launch() {
    let _turn = take_turn_with_perf_events();
    let session = Session::new().with_installed_shim();
    let mut job = outlived(&session);
    let agent = Agent::of(&session, &job, &[]);
    agent.wait_for(1, "traced");
    job.ask("work 7");
    let store = agent.stop();
    assert_seven_launches(&store);
    assert_eq!(store.sql("SELECT labels['rank'] FROM processes"), ["3"]);
    assert_eq!(store.sql("SELECT sum(duration_ns) FROM kernels"), ["7000"]);
}

#[test]
fn a_job_with_no_shim_is_recorded_from_the_attach_on() {
    let _turn = take_turn_with_perf_events();
    let session = Session::new();
    let mut job = outlived(&session);
    let words = ["record", "-o", "recording", "--pid", &job.pid().to_string()];
    let mut record = Running::start(&mut session.gpufl(&words));
    record.wait_for_stderr("recording process");
    job.ask("work 7");
    record.signal(Signal::SIGINT);
    assert_seven_launches(&session.recording(record.wait().succeeded()));
}

#[test]
fn record_joins_one_that_has_the_shim_and_has_its_times() {
    let _turn = take_turn_with_perf_events();
    let session = debugged(Session::new());
    let mut job = outlived(&session);
    let words = ["record", "-o", "recording", "--pid", &job.pid().to_string()];
    let record = Running::start(&mut session.gpufl(&words));
    job.wait_for_stderr("traced: ");
    job.ask("work 7");
    record.signal(Signal::SIGINT);
    let recording = session.recording(record.wait().succeeded());
    assert_seven_launches(&recording);
    assert_eq!(
        recording.sql("SELECT sum(duration_ns) FROM kernels"),
        ["7000"]
    );
}

#[test]
fn probes_stay_when_one_thread_after_another_exits() {
    let _turn = take_turn_with_perf_events();
    let session = Session::new().with_installed_shim();
    let mut job = session.serve(&["env", "RANK=3", &program("endings.c"), "relay"]);
    let agent = Agent::of(&session, &job, &[]);
    agent.wait_for(1, "traced");
    for _ in 0..2 {
        job.send("");
        job.expect("ready");
    }
    wait_for_the_main_thread_to_exit(&job);
    // At any detach, the kernel takes the file's breakpoints from each process that no link claims.
    let other = session.serve(&[&program("launches.c"), "serve"]);
    let second = Agent::of(&session, &other, &[]);
    second.wait_for(1, "traced");
    second.stop();
    job.ask("work 7");
    assert_seven_launches(&agent.stop());
}

#[test]
fn the_probes_of_jobs_that_have_ended_do_not_hold_up_those_of_a_new_one() {
    let _turn = take_turn_with_perf_events();
    let session = Session::new();
    let cgroup = Cgroup::new("").expect("it needs version 2 of control groups, writable");
    let start = || {
        let job = cgroup.serve(&session, &[&program("endings.c"), "outlived"]);
        wait_for_the_main_thread_to_exit(&job);
        job
    };
    let earlier = [start(), start()];
    let agent = Agent::of_cgroup(&session, &cgroup, &[]);
    agent.wait_for(2, "no_shim");
    for job in earlier {
        job.finish().succeeded();
    }
    agent.wait_for(0, "no_shim");
    let mut job = start();
    agent.wait_for(1, "no_shim");
    job.ask("work 7");
    assert_seven_launches(&agent.stop());
}

const STARTS_CUDA_LATE: &str = r#"
import ctypes, os, signal, sys, threading
sys.path.insert(0, os.path.dirname(sys.argv[1]))
def work():
    while ") Z " not in open("/proc/self/stat").read():
        os.sched_yield()
    signal.pthread_sigmask(signal.SIG_BLOCK, map(int, sys.argv[2:]))
    import driver
    driver.launch("late")
    driver.finish()
    ctypes.CDLL(None).exit(0)
threading.Thread(target=work).start()
ctypes.CDLL(None).pthread_exit(None)
"#;

#[test]
fn one_that_then_starts_cuda_in_a_container_has_its_stacks_without_ebpf() {
    let (sandbox, python, driver) = (program("no_root.c"), python("3.12"), script("driver.py"));
    let job = [
        &sandbox,
        "sandbox",
        &python,
        "-c",
        STARTS_CUDA_LATE,
        &driver,
    ];
    let recording = Session::new().with_ebpf(false).record(&job);
    let stacks = Vec::from_iter(recording.folded(&[]).into_keys());
    assert_eq!(stacks.len(), 1, "{stacks:?}");
    assert_mentions(
        &stacks[0],
        &["start_thread", ";work (", "ffi_call", ";late"],
    );
    recording.assert_nothing_lost();
}

#[test]
fn a_thread_in_cuinit_that_blocks_sigterm_is_not_taken_for_a_helper() {
    let session = Session::new().with_ebpf(false);
    let session = session.with("CUDA_SIM_INIT_NS", 300_000_000);
    let (python, driver) = (python("3.12"), script("driver.py"));
    let recording = session.record(&[&python, "-c", STARTS_CUDA_LATE, &driver, "15"]);
    assert_eq!(recording.kernel_counts(), totals([("late", 1)]));
    recording.assert_nothing_lost();
}
