//! Tracing goes off under a running job, and the job comes to no harm.
//!
//! The simulated CUPTI aborts where the real one would corrupt its heap.

use nix::sys::signal::Signal;

use crate::faults::cupti_calls;
use crate::handover::tell;
use crate::support::{Agent, Running, Session, program, session, wait_until};

fn copying_job(session: &Session) -> Running {
    session.serve(&[&program("periodic.c"), "copies"])
}

fn begin(job: &mut Running, steps: u32, kernel_ms: u64) {
    job.send(&format!("{steps} {}", kernel_ms * 1_000_000));
    job.expect("busy");
}

#[test]
fn a_pause_waits_for_the_copy_that_is_under_way() {
    let session = session!().with_installed_shim();
    let mut job = copying_job(&session);
    let agent = Agent::of(&session, &job, &[]);
    for (steps, kernel_ms) in [(200, 2), (1, 1500)] {
        tell(&session, &["resume"], &job);
        agent.wait_for(1, "traced");
        begin(&mut job, steps, kernel_ms);
        tell(&session, &["pause"], &job);
        job.expect("ok");
        agent.wait_for(1, "paused");
    }
    job.finish().succeeded();
}

#[test]
fn the_shim_outstays_its_agent_until_a_copy_has_returned() {
    let session = session!().with_installed_shim();
    let log = session.path("calls");
    let session = session.with("CUDA_SIM_LOG", &log);
    let mut job = copying_job(&session);
    let agent = Agent::of(&session, &job, &[]);
    agent.wait_for(1, "traced");
    begin(&mut job, 1, 3000);
    agent.crash();
    job.expect("ok");
    wait_until("the shim unsubscribes", || {
        cupti_calls(&log).contains(&"cuptiUnsubscribe".into())
    });
    job.finish().succeeded();
}

#[test]
fn no_window_ends_during_a_copy() {
    let session = session!().with_installed_shim();
    let mut job = copying_job(&session);
    let agent = Agent::of(&session, &job, &["--max-overhead", "1%"]);
    let had_windows = "SELECT count(*) > 0 FROM coverage WHERE state = 'window'";
    let mut sampled_rounds = 0;
    wait_until("it has been sampled for a while", || {
        begin(&mut job, 500, 1);
        job.expect("ok");
        sampled_rounds += agent.metric("processes{state=\"sampled\"}") as u32;
        sampled_rounds >= 8
    });
    job.finish().succeeded();
    assert_eq!(agent.stop().sql(had_windows), ["true"]);
}

#[test]
fn the_shims_thread_takes_no_signal_but_a_fault() {
    let session = session!().with_installed_shim();
    let job = copying_job(&session);
    let mut mask = None;
    wait_until("the thread has its name", || {
        let threads = std::fs::read_dir(format!("/proc/{}/task", job.pid())).unwrap();
        mask = threads.flatten().find_map(|thread| {
            let status = std::fs::read_to_string(thread.path().join("status")).ok()?;
            let (_, rest) = status
                .strip_prefix("Name:\tgpufl-shim\n")?
                .split_once("SigBlk:\t")?;
            u64::from_str_radix(rest.lines().next()?, 16).ok()
        });
        mask.is_some()
    });
    let is_blocked = |signal| mask.unwrap() >> (signal as u32 - 1) & 1 == 1;
    let signals = [
        Signal::SIGINT,
        Signal::SIGTERM,
        Signal::SIGSEGV,
        Signal::SIGBUS,
    ];
    assert_eq!(signals.map(is_blocked), [true, true, false, false]);
}
