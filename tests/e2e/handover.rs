//! gpufl never blinds another profiler.

use crate::faults::{count_calls, cupti_calls, own_profiler};
use crate::support::{
    Agent, Recording, Running, Session, program, run, session, totals, wait_until,
};

pub fn tell(session: &Session, command: &[&str], job: &Running) {
    run(session
        .gpufl(command)
        .args(["--pid", &job.pid().to_string()]))
    .succeeded();
}

/// The states that the one process went through once CUDA had started, without repeats.
fn states(recording: &Recording) -> Vec<String> {
    let mut states =
        recording.sql("SELECT state FROM coverage WHERE state != 'not_started' ORDER BY start");
    states.dedup();
    states
}

#[test]
fn under_record_the_programs_own_profiler_gets_every_kernel() {
    let recording = session!().record(&[&own_profiler(), "later"]);
    assert_eq!(recording.run.stdout, "100\n");
    assert_eq!(recording.kernel_counts()["before"], 10);
    assert_eq!(states(&recording)[..2], ["traced", "conflict"]);
}

#[test]
fn under_an_agent_the_programs_own_profiler_gets_every_kernel() {
    let session = session!().with_installed_shim();
    let mut job = session.serve(&[&own_profiler(), "asked"]);
    let agent = Agent::of(&session, &job, &[]);
    agent.wait_for(1, "traced");
    job.send("");
    job.expect("100");
    job.finish().succeeded();
    assert!(states(&agent.stop()).contains(&"conflict".into()));
}

#[test]
fn a_pause_hands_cupti_over_and_a_resume_takes_back_what_it_can() {
    // With nothing preloaded, the shim cannot notice the other profiler by itself.
    let session = session!().with_installed_shim().without("LD_PRELOAD");
    let mut job = session.serve(&[&own_profiler(), "asked"]);
    let agent = Agent::of(&session, &job, &[]);
    agent.wait_for(1, "traced");
    tell(&session, &["pause"], &job);
    job.send("");
    job.expect("100");
    tell(&session, &["resume"], &job);
    agent.wait_for(0, "paused");
    job.ask("");
    job.finish().succeeded();

    // The other profiler keeps its subscription, and left its own clock behind.
    let store = agent.stop();
    assert_eq!(store.kernel_counts(), totals([("after", 10)]));
    let query = "SELECT count(*) FROM kernels k, recordings r WHERE k.duration_ns = 1000
                 AND epoch(k.start) BETWEEN epoch(r.start) AND epoch(now())";
    assert_eq!(store.sql(query), ["10"]);
}

#[test]
fn a_pause_holds_for_every_agent_and_is_stored_as_a_gap() {
    let session = session!().with_installed_shim();
    let mut job = session.serve(&[&program("launches.c"), "serve"]);
    let agents = [(); 2].map(|()| Agent::of(&session, &job, &[]));
    let wait_for = |state| agents.iter().for_each(|agent| agent.wait_for(1, state));
    wait_for("traced");
    job.ask("before 1");
    tell(&session, &["pause"], &job);
    job.ask("paused 2");
    wait_for("paused");
    tell(&session, &["resume"], &job);
    wait_for("traced");
    job.ask("after 3");
    for agent in agents {
        let store = agent.stop();
        assert_eq!(store.kernel_counts(), totals([("before", 1), ("after", 3)]));
        assert!(states(&store).ends_with(&["traced", "paused", "traced"].map(String::from)));
    }
}

#[test]
fn a_pause_with_a_length_ends_by_itself() {
    let session = session!().with_installed_shim();
    let log = session.path("calls");
    let session = session.with("CUDA_SIM_LOG", &log);
    let job = session.serve(&[&program("launches.c"), "serve"]);
    let agent = Agent::of(&session, &job, &[]);
    agent.wait_for(1, "traced");
    tell(&session, &["pause", "--for", "2s"], &job);
    wait_until("the shim subscribes again", || {
        count_calls(&log, "cuptiSubscribe") == 2
    });
}

#[test]
fn a_variable_opts_a_process_out() {
    let session = session!();
    let log = session.path("calls");
    let session = session.with("CUDA_SIM_LOG", &log).with("GPUFL_OPT_OUT", 1);
    let recording = session.record(&[&program("launches.c"), "ticks", "30"]);
    assert_eq!(cupti_calls(&log), [""; 0]);
    assert!(!recording.has_table("kernels"));
    assert_eq!(states(&recording), ["opted_out"]);
}
