//! Stacks that the shim recognizes by itself give the same profile as those that eBPF takes.

use crate::python::{by_traceback, stored_frames};
use crate::support::{
    Agent, Recording, Running, Session, line_of, program, python, python_versions, script, totals,
    wait_until,
};

/// What the shim says when it first puts a call in a batch.
const RECOGNIZED: &str = "calls from known stacks now skip the probe";
const LATER_ROUNDS: u64 = 20;

/// Asks for rounds until well after the shim knows stacks, and returns how many.
pub fn take_rounds(job: &mut Running, request: &str) -> u64 {
    let mut rounds = LATER_ROUNDS;
    wait_until("the shim recognizes a stack", || {
        job.ask(request);
        rounds += 1;
        job.stderr().contains(RECOGNIZED)
    });
    (0..LATER_ROUNDS).for_each(|_| job.ask(request));
    rounds
}

pub fn record_rounds(session: Session, job: &[&str], request: &str) -> (Recording, u64) {
    let session = session.with("GPUFL_SHIM_DEBUG", 1);
    let mut record = session.start_record(&[], job);
    record.expect("ready");
    let rounds = take_rounds(&mut record, request);
    let recording = session.recording(record.finish().succeeded());
    recording.assert_nothing_lost();
    (recording, rounds)
}

#[test]
fn python_frames_are_those_of_the_traceback_in_every_version() {
    for version in python_versions() {
        let job = [&*python(version), &script("recurring.py")];
        let (recording, _) = record_rounds(Session::new(), &job, "");
        let expected = by_traceback(&recording.run.stdout);
        assert_eq!(stored_frames(&recording, "kernels"), expected, "{version}");
    }
}

#[test]
fn native_callers_of_one_kernel_keep_their_own_counts_and_threads() {
    let (recording, rounds) =
        record_rounds(Session::new(), &[&program("periodic.c"), "serve"], "10 0");
    let site = |site, count| (format!("main;serve;{site}"), count * rounds);
    let expected = totals([
        site("often;cuLaunchKernel;shared", 90),
        site("seldom;cuLaunchKernel;shared", 30),
        site("slow;cuLaunchKernel;shared", 10),
        site("apart;cuLaunchKernel;other", 20),
        site(
            "replay;cuGraphLaunch;[graph];main;serve;capture;captured;cuLaunchKernel;other",
            40,
        ),
        site("rare;cuLaunchKernel;rare", 1),
    ]);
    assert_eq!(recording.profile("launches"), expected);
    let odd = "SELECT count(*) FROM kernels WHERE tid IS DISTINCT FROM pid OR launched IS NULL";
    assert_eq!(recording.sql(odd), ["0"]);
}

#[test]
fn one_stack_in_several_ranges_has_each_launchs_own() {
    let (recording, rounds) =
        record_rounds(Session::new(), &[&crate::nvtx::annotated(), "numbered"], "");
    let by_path = "SELECT coalesce(range_path, ''), count(*) FROM kernels GROUP BY 1";
    let steps = (0..rounds).map(|step| (format!("step {step}"), 10));
    let expected = totals(steps.chain([(String::new(), 10 * rounds)]));
    assert_eq!(recording.sql_totals(by_path), expected);
}

#[test]
fn backward_work_that_comes_late_stands_under_its_own_caller() {
    let torch = crate::backward::engine();
    let job = [&*python("3.12"), &script("backward.py"), &torch, "serve"];
    let (recording, rounds) = record_rounds(Session::new(), &job, "");
    let folded = recording.folded(&["--type", "launches"]);
    for (name, count) in [("critic", 150), ("actor", 50)] {
        let line = format!("backward.py:{})", line_of("backward.py", name));
        let under = folded.iter().filter(|(stack, _)| stack.contains(&line));
        assert_eq!(under.map(|(_, count)| count).sum::<u64>(), count * rounds);
    }
}

#[test]
fn an_agent_that_comes_later_gets_every_stack_too() {
    let session = Session::new()
        .with_installed_shim()
        .with("GPUFL_SHIM_DEBUG", 1);
    let mut job = session.serve(&[&program("launches.c"), "serve"]);
    let first = Agent::of(&session, &job, &[]);
    first.wait_for(1, "traced");
    let rounds = take_rounds(&mut job, "early 10");
    let second = Agent::of(&session, &job, &[]);
    second.wait_for(1, "traced");
    (0..50).for_each(|_| job.ask("late 10"));
    for (agent, early) in [(second, 0), (first, 10 * rounds)] {
        let store = agent.stop();
        store.assert_nothing_lost();
        let exact = "SELECT name, count(*) FROM kernels WHERE attribution = 'exact' GROUP BY 1";
        let counts = [("early", early), ("late", 500)].into_iter();
        assert_eq!(
            store.sql_totals(exact),
            totals(counts.filter(|it| it.1 != 0))
        );
    }
}
