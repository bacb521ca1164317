//! The simulated driver has the real one's hazards. Without them, other tests would prove nothing.

use std::os::unix::process::ExitStatusExt;

use gpufl_tests::workload::Workload;
use nix::sys::signal::Signal;

use crate::support::{Finished, Session, assert_mentions, built, run};

fn try_in(session: &Session, scenario: &str) -> Finished {
    let rules = built(Workload::program("cupti_rules.c").flags("-l:libcupti.so.13"));
    run(session.command(&[&rules]).args(scenario.split(' ')))
}

fn outcome_in(session: &Session, scenario: &str) -> String {
    let finished = try_in(session, scenario).succeeded();
    finished.stdout.replace("done\n", "")
}

fn outcome(scenario: &str) -> String {
    outcome_in(&Session::new(), scenario)
}

#[track_caller]
fn assert_aborted(finished: &Finished, why: &str) {
    assert_eq!(finished.status.signal(), Some(Signal::SIGABRT as i32));
    assert_mentions(&finished.stderr, &[why]);
}

#[test]
fn unfinished_work_holds_its_buffer_until_a_forced_flush() {
    assert_eq!(
        outcome("flushes"),
        "plain: 0 records, 0 with no end\n\
         forced: 21 records, 1 with no end\n\
         again: 0 records, 0 with no end\n\
         unordered\n"
    );
}

#[test]
fn a_flush_in_a_forked_child_hangs() {
    assert_eq!(outcome("forked_flush"), "hung\n");
}

#[test]
fn a_traced_graph_survives_finalizing_only_from_an_exit_callback_of_a_new_cupti() {
    for (version, place, results) in [
        (130001, "exit", "0 0\n"),
        (24, "exit", "0 0\n"),
        (23, "exit", "719 0\n"),
        (130001, "entry", "719 0\n"),
        (130001, "outside", "719 0\n"),
    ] {
        let session = Session::new().with("CUDA_SIM_CUPTI_VERSION", version);
        let scenario = format!("finalized {place}");
        assert_eq!(
            outcome_in(&session, &scenario),
            results,
            "{version} {place}"
        );
    }
}

#[test]
fn finalizing_resets_everything_and_cupti_starts_again() {
    assert_eq!(
        outcome("restarted"),
        "size 4096, ids 1, period 7, other clock, flush gives 0\n\
         callback 307, correlation 1\n\
         size 0, ids 0, period 0, wall clock, flush gives 7\n\
         the old handle gives 1\n\
         callback 307, correlation 1\n\
         not enabled: 0 records, 0 with no end\n\
         enabled: 1 records, 0 with no end\n"
    );
}

#[test]
fn several_threads_may_finalize_at_once() {
    assert_eq!(outcome("together"), "400\n");
}

#[test]
fn finalizing_waits_even_for_work_that_was_not_traced() {
    assert_eq!(outcome("unfinished"), "0\n");
}

#[test]
fn an_event_of_a_context_invalidates_its_captures_and_covers_all_its_streams() {
    assert_eq!(outcome("context_event"), "900\n901\n600\n");
}

#[test]
fn captures_have_callbacks_and_finalizing_during_one_aborts() {
    let finished = try_in(&Session::new(), "capturing");
    assert_eq!(
        finished.stdout,
        "callback 4, correlation 1\n\
         callback 539, correlation 2\n\
         callback 497, correlation 3\n\
         callback 539, correlation 4\n"
    );
    assert_aborted(&finished, "during a stream capture");
}

#[test]
fn disabling_a_kind_during_one_of_its_calls_aborts() {
    let session = Session::new();
    let kinds = [("copy", 1), ("memset", 2), ("kernel", 10)];
    for call in ["copy", "memset", "kernel", "graph"] {
        for (name, kind) in kinds {
            let finished = try_in(&session, &format!("disabled {call} {kind}"));
            match call == name || call == "graph" {
                true => assert_aborted(&finished, "double free or corruption"),
                false => drop(finished.succeeded()),
            }
        }
    }
}

#[test]
fn flushing_a_threads_own_buffer_during_its_call_aborts() {
    let finished = try_in(&Session::new(), "disabled kernel 0");
    assert_aborted(&finished, "own buffer was flushed");
}

#[test]
fn a_second_subscriber_is_refused() {
    assert_eq!(outcome("two_subscribers"), "0\n39\n");
}

#[test]
fn libcuda_is_stripped_to_its_unwind_tables() {
    let session = Session::new();
    let readelf = ["readelf", "--sections", &session.driver("libcuda.so.1")];
    let sections = run(&mut session.command(&readelf)).succeeded().stdout;
    assert!(sections.contains(".eh_frame") && !sections.contains(".symtab"));
}
