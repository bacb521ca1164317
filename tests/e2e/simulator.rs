//! The simulated driver has the real one's hazards. Without them, other tests would prove nothing.

use gpufl_tests::workload::Workload;

use crate::support::{Session, built, run};

fn outcome(scenario: &str) -> String {
    let rules = built(Workload::program("cupti_rules.c").flags("-l:libcupti.so.13"));
    let finished = run(&mut Session::new().command(&[&rules, scenario])).succeeded();
    finished.stdout.replace("done\n", "")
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
fn finalizing_cupti_breaks_a_graph_that_was_traced() {
    assert_eq!(outcome("finalized"), "719\n");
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
