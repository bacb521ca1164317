//! A program with AddressSanitizer runs as it does alone, and is traced.

use gpufl_tests::workload::Workload;

use crate::support::{Agent, Session, assert_mentions, built, totals};

fn checked() -> String {
    built(Workload::program("launches.c").flags("-fsanitize=address"))
}

fn session() -> Session {
    let session = Session::new();
    // The simulated driver keeps no list of its modules and functions.
    std::fs::write(session.path("leaks"), "leak:cuModule").unwrap();
    session.with("LSAN_OPTIONS", "suppressions=leaks")
}

#[test]
fn it_passes_under_record() {
    for has_ebpf in [true, false] {
        let recording = (session().with_ebpf(has_ebpf)).record(&[&checked(), "burst", "7"]);
        let expected = totals([("main;burst;cuLaunchKernel;empty", 7)]);
        assert_eq!(recording.profile("launches"), expected);
    }
}

#[test]
fn it_passes_under_an_agent_whether_or_not_the_shim_is_preloaded() {
    let preloaded = session().with_installed_shim();
    let injected = session().with_installed_shim().without("LD_PRELOAD");
    for session in [preloaded, injected] {
        let mut job = session.serve(&[&checked(), "serve"]);
        let agent = Agent::of(&session, &job, &[]);
        agent.wait_for(1, "traced");
        job.ask("work 7");
        job.finish().succeeded();
        assert_eq!(agent.stop().kernel_counts(), totals([("work", 7)]));
    }
}

#[test]
fn its_other_leaks_are_still_found() {
    let session = Session::new();
    let record = session.start_record(&[], &[&checked(), "burst", "7"]);
    let errors = record.finish().failed().stderr;
    assert_mentions(&errors, &["detected memory leaks", "cuModuleGetFunction"]);
    assert!(!errors.contains("libcupti"), "{errors}");
}
