//! gpufl never blinds another profiler.

use gpufl_tests::workload::Workload;

use crate::faults::{count_calls, cupti_calls, own_profiler};
use crate::sessions::{debugged, is_tracing};
use crate::support::{
    Agent, Recording, Running, Session, assert_mentions, built, program, run, totals, wait_until,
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
    let recording = Session::new().record(&[&own_profiler(), "later"]);
    assert_eq!(recording.run.stdout, "100\n");
    assert_eq!(recording.kernel_counts()["before"], 10);
    assert_eq!(states(&recording)[..2], ["traced", "conflict"]);
}

#[test]
fn under_an_agent_the_programs_own_profiler_gets_every_kernel() {
    let session = Session::new().with_installed_shim();
    let mut job = session.serve(&[&own_profiler(), "asked"]);
    let agent = Agent::of(&session, &job, &[]);
    agent.wait_for(1, "traced");
    job.send("");
    job.expect("100");
    job.finish().succeeded();
    assert!(states(&agent.stop()).contains(&"conflict".into()));
}

/// The guest profiles three times. It must see all it asked for, and gpufl all that lies between.
fn check_taking_turns(session: Session, guest_flags: &str) {
    let guest = built(Workload::program("guest.c").flags(guest_flags));
    let mut job = session.serve(&[&guest, "serve"]);
    let agent = Agent::of(&session, &job, &[]);
    agent.wait_for(1, "traced");
    job.ask("turn_0");
    for turn in 1..=3 {
        job.send("profile");
        job.expect(
            "records 100, on own clock 100, launches 100, waits 1, streams 1, size 4096, ids 1, \
             period 7",
        );
        job.expect("ok");
        wait_until("the shim is back", || is_tracing(&job, turn + 1));
        job.ask(&format!("turn_{turn}"));
    }
    job.finish().succeeded();

    let store = agent.stop();
    let turns = (0..=3).map(|turn| {
        (
            format!("main;serve;launch;cuLaunchKernel;turn_{turn}"),
            10_000,
        )
    });
    assert_eq!(store.profile("gpu-time"), totals(turns));
    store.assert_nothing_lost();
    let states = states(&store).join(" ");
    assert_mentions(
        &states,
        &[&format!("traced{}", " conflict traced".repeat(3))],
    );
    let on_wall_clock = "SELECT count(*) FROM kernels k, recordings r
                         WHERE epoch(k.start) BETWEEN epoch(r.start) AND epoch(now())";
    assert_eq!(store.sql(on_wall_clock), ["40"]);
}

#[test]
fn a_guest_that_keeps_its_subscription_takes_turns_and_finds_its_settings_again() {
    check_taking_turns(debugged(Session::new()), "-l:libcupti.so.13");
}

#[test]
fn a_guest_that_was_bound_to_cupti_before_the_shim_came_takes_turns() {
    let session = debugged(Session::new()).without("LD_PRELOAD");
    check_taking_turns(session, "-l:libcupti.so.13 -Wl,-z,now,-z,relro");
}

#[test]
fn a_guest_that_looks_cupti_up_and_finalizes_it_takes_turns() {
    check_taking_turns(debugged(Session::new()), "-DLIKE_XLA");
}

#[test]
fn a_pause_hands_cupti_to_a_profiler_that_the_shim_cannot_see() {
    let session = Session::new().with_installed_shim().without("LD_PRELOAD");
    let hidden = Workload::program("own_profiler.c").flags("-DHIDDEN -l:libcupti.so.13");
    let mut job = session.serve(&[&built(hidden), "asked"]);
    let agent = Agent::of(&session, &job, &[]);
    agent.wait_for(1, "traced");
    tell(&session, &["pause"], &job);
    job.send("");
    job.expect("100");
    // It keeps its subscription, so there is none for the shim.
    run(session
        .gpufl(&["resume", "--pid"])
        .arg(job.pid().to_string()));
    agent.wait_for(1, "conflict");
    job.ask("");
    job.finish().succeeded();
    assert!(!agent.stop().has_table("kernels"));
}

#[test]
fn a_pause_holds_for_every_agent_and_is_stored_as_a_gap() {
    let session = Session::new().with_installed_shim();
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
    let session = Session::new().with_installed_shim();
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
    let session = Session::new();
    let log = session.path("calls");
    let session = session.with("CUDA_SIM_LOG", &log).with("GPUFL_OPT_OUT", 1);
    let recording = session.record(&[&program("launches.c"), "ticks", "30"]);
    assert_eq!(cupti_calls(&log), [""; 0]);
    assert!(!recording.has_table("kernels"));
    assert_eq!(states(&recording), ["opted_out"]);
}
