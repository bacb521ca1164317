//! CUPTI is finalized only where a job's graphs survive that.

use gpufl_tests::workload::Workload;

use crate::faults::count_calls;
use crate::handover::tell;
use crate::main_thread::take_turn_with_perf_events;
use crate::sessions::{is_tracing, logged, pause_and_resume, sessions_ended, start_pause, traced};
use crate::support::{Agent, Session, built, program, wait_until};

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
    let _turn = take_turn_with_perf_events();
    let (session, log) = logged(Session::new());
    let (mut job, _agent) = traced(&session, "sessions.c", "steps");
    job.ask("begin 1");
    job.ask("end 1");
    job.send("leave 0");
    job.wait().succeeded();
    assert!(count_calls(&log, "cuptiFinalize") > 0);
}

/// Has a job of `sessions.c` take the steps, then replay its graph, which fails if that was broken. It says
/// how often `cuptiFinalize` was called.
fn finalizations_after(steps: &str) -> usize {
    let (session, log) = logged(Session::new());
    let (mut job, agent) = traced(&session, "sessions.c", "steps");
    for step in steps.split(',') {
        match step {
            "pause" | "resume" => {
                tell(&session, &[step], &job);
                agent.wait_for(1, if step == "pause" { "paused" } else { "traced" });
            }
            // A thread that has last woken to replay would have to be held.
            "work" => ["rest 5", "short 1"].iter().for_each(|it| job.ask(it)),
            _ => job.ask(step),
        }
    }
    job.ask("replay 1");
    job.finish().succeeded();
    count_calls(&log, "cuptiFinalize")
}

#[test]
fn cupti_is_finalized_if_each_traced_graph_was_last_replayed_with_records_on() {
    for steps in [
        "begin 1,end 1,begin 1,end 1,work,pause",
        "begin 1,end 0,upload 0,work,pause",
        "begin 1,end 1,upload 0,replay 1,work,pause",
        "begin 1,end 1,upload 0,destroy 0,begin 1,end 0,work,pause",
    ] {
        assert_eq!(finalizations_after(steps), 1, "{steps}");
    }
}

#[test]
fn a_graph_that_was_uploaded_or_out_of_sight_keeps_cupti_until_it_is_traced_again() {
    for cause in ["upload 0,work", "replay 1"] {
        let stay = format!("begin 1,end 1,{cause},pause,replay 1,resume");
        assert_eq!(finalizations_after(&format!("{stay},work,pause")), 0);
        let again = format!("{stay},replay 1,work,pause");
        assert_eq!(finalizations_after(&again), 1);
    }
}

/// Has a job of `guest.c` take some steps and profile itself, and then pauses it and replays its graph.
fn finalizations_beside_guest(flags: &str, before: &str, profile: &str) -> usize {
    let (session, log) = logged(Session::new());
    let mut job = session.serve(&[&built(Workload::program("guest.c").flags(flags)), "serve"]);
    let agent = Agent::of(&session, &job, &[]);
    agent.wait_for(1, "traced");
    before.split(',').for_each(|step| job.ask(step));
    job.ask(profile);
    wait_until("the shim is back", || is_tracing(&job, 2));
    job.ask("kernel");
    pause_and_resume(&session, &job, &agent);
    job.ask("replay");
    job.finish().succeeded();
    count_calls(&log, "cuptiFinalize")
}

#[test]
fn the_shim_does_not_finalize_what_another_profiler_has_left_attached() {
    let finalized = finalizations_beside_guest("-l:libcupti.so.13", "build", "trace_replay");
    assert_eq!(finalized, 1, "only the session before the guest");
}

#[test]
fn another_profiler_does_not_finalize_cupti_under_a_graph_that_the_shim_traced() {
    let finalized = finalizations_beside_guest("-DLIKE_XLA", "build,replay,upload", "trace_kernel");
    assert_eq!(finalized, 0);
}
