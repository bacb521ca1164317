//! CUPTI is finalized only where a job's graphs survive that.

use crate::faults::count_calls;
use crate::handover::tell;
use crate::sessions::{is_tracing, logged, pause_and_resume, sessions_ended, start_pause, traced};
use crate::support::{Agent, Session, program, wait_until};

/// Pauses a job of `sessions.c replays` three times, and says how often `cuptiFinalize` was called.
fn finalizations_beside_replays(habit: &str, threads: &str) -> usize {
    let (session, log) = logged(Session::new().with("CUDA_SIM_FINALIZE_NS", 500_000_000));
    let mut job = session.serve(&[&program("sessions.c"), "replays", habit, threads]);
    let _agent = Agent::of(&session, &job, &[]);
    for pauses in 1..=3 {
        wait_until("it traces", || is_tracing(&job, pauses));
        job.ask("");
        let _pause = start_pause(&session, &job);
        wait_until("the session ends", || sessions_ended(&job) == pauses);
        tell(&session, &["resume"], &job);
    }
    job.finish().succeeded();
    count_calls(&log, "cuptiFinalize")
}

#[test]
fn a_thread_that_is_about_to_replay_is_held_before_cupti_is_finalized() {
    for (habit, threads) in [("sleeps", "1"), ("spins", "1"), ("prepares", "2")] {
        assert!(finalizations_beside_replays(habit, threads) > 0, "{habit}");
    }
}

#[test]
fn cupti_stays_if_such_threads_cannot_all_be_held() {
    assert_eq!(finalizations_beside_replays("sleeps", "2"), 0);
}

#[test]
fn a_main_thread_that_has_replayed_and_ended_is_not_waited_for() {
    let (session, log) = logged(Session::new());
    let (mut job, _agent) = traced(&session, "sessions.c", "steps");
    job.ask("begin 1");
    job.ask("end 1");
    job.send("leave 0");
    job.wait().succeeded();
    assert!(count_calls(&log, "cuptiFinalize") > 0);
}

#[test]
fn cupti_stays_for_good_after_a_use_of_graphs_that_is_not_known_to_be_safe() {
    let cases = [
        ("begin 1,end 2", true),
        ("begin 1,end 1,destroy 0,begin 1,end 1", true),
        ("begin 1,end 0,begin 1,end 0,upload 0", true),
        ("begin 1,add_apart 0,end 0", true),
        ("begin 1,end 0,replay_apart 0", false),
        ("begin 1,add_apart 0,end 1", false),
        ("begin 1,end 1,begin 1,end 1", false),
        ("begin 1,end 1,upload 0", false),
    ];
    for (steps, is_safe) in cases {
        let (session, log) = logged(Session::new());
        let (mut job, agent) = traced(&session, "sessions.c", "steps");
        steps.split(',').for_each(|step| job.ask(step));
        for _ in 0..2 {
            // A thread that has last woken to replay would have to be held.
            job.ask("rest 5");
            job.ask("short 1");
            pause_and_resume(&session, &job, &agent);
        }
        let finalized = count_calls(&log, "cuptiFinalize");
        assert_eq!(finalized, if is_safe { 2 } else { 0 }, "{steps}");
        job.finish().succeeded();
    }
}

#[test]
fn any_thread_may_replay_a_graph_that_is_older_than_the_session() {
    let (session, log) = logged(Session::new());
    let mut job = session.serve(&[&program("sessions.c"), "steps"]);
    job.ask("begin 1");
    job.ask("end 1");
    let agent = Agent::of(&session, &job, &[]);
    agent.wait_for(1, "traced");
    job.ask("replay_apart 0");
    pause_and_resume(&session, &job, &agent);
    assert_eq!(count_calls(&log, "cuptiFinalize"), 1);
}
