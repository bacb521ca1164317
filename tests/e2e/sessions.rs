//! The shim enters and leaves CUPTI under a running job, and the job comes to no harm.
//!
//! The simulated CUPTI aborts, hangs or breaks a graph where the real one would.

use nix::sys::signal::Signal;

use crate::faults::{count_calls, cupti_calls};
use crate::handover::tell;
use crate::support::{Agent, Running, Session, program, totals, wait_until};

/// API versions. A graph that was traced does not survive the last one's `cuptiFinalize`.
pub const CUPTI_13: u32 = 130001;
pub const CUPTI_12_8: u32 = 26;
pub const CUPTI_12_0: u32 = 18;

/// Installs a shim that says on standard error what it does.
pub fn debugged(session: Session) -> Session {
    session.with_installed_shim().with("GPUFL_SHIM_DEBUG", 1)
}

#[track_caller]
pub fn sessions_ended(job: &Running) -> usize {
    let said = job.stderr();
    assert!(!said.contains("simulated CUPTI:"), "{said}");
    said.matches("session ended").count()
}

/// Whether the job's session of this number, or a later one, has begun to trace.
pub fn is_tracing(job: &Running, number: usize) -> bool {
    let said = job.stderr();
    let mut sessions = said.split("session opened").skip(number);
    sessions.any(|lines| lines.contains("traced: "))
}

/// Repeats `step` until so many sessions have ended. A loaded machine makes windows rarer, so each
/// session has its own deadline.
#[track_caller]
pub fn wait_for_sessions(job: &mut Running, count: usize, mut step: impl FnMut(&mut Running)) {
    for ended in 1..=count {
        wait_until(&format!("session {ended} ends"), || {
            step(job);
            sessions_ended(job) >= ended
        });
    }
}

/// Gives the session, and the path of its log of CUPTI's calls.
pub fn logged(session: Session) -> (Session, String) {
    let log = session.path("calls");
    (debugged(session).with("CUDA_SIM_LOG", &log), log)
}

pub fn traced(session: &Session, source: &str, scenario: &str) -> (Running, Agent) {
    let job = session.serve(&[&program(source), scenario]);
    let agent = Agent::of(session, &job, &[]);
    agent.wait_for(1, "traced");
    (job, agent)
}

/// The command waits for the shim, which may not be able to pause yet.
pub fn start_pause(session: &Session, job: &Running) -> Running {
    Running::start(&mut session.gpufl(&["pause", "--pid", &job.pid().to_string()]))
}

pub fn pause_and_resume(session: &Session, job: &Running, agent: &Agent) {
    tell(session, &["pause"], job);
    agent.wait_for(1, "paused");
    tell(session, &["resume"], job);
    agent.wait_for(1, "traced");
}

/// Has the job serve a request that the shim does not see.
fn ask_in_pause(session: &Session, job: &mut Running, agent: &Agent, request: &str) {
    tell(session, &["pause"], job);
    agent.wait_for(1, "paused");
    job.ask(request);
    tell(session, &["resume"], job);
    agent.wait_for(1, "traced");
}

fn begin(job: &mut Running, steps: u32, kernel_ms: u64) {
    job.send(&format!("{steps} {}", kernel_ms * 1_000_000));
    job.expect("busy");
}

#[test]
fn a_pause_waits_for_the_copy_that_is_under_way() {
    let session = Session::new().with_installed_shim();
    let (mut job, agent) = traced(&session, "periodic.c", "copies");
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
fn a_pause_waits_for_the_module_that_is_being_loaded() {
    let (session, log) = logged(Session::new().with("CUDA_SIM_MODULE_NS", 1_500_000_000));
    let (mut job, agent) = traced(&session, "launches.c", "serve");
    job.ask("first 1");
    job.send("second 1");
    wait_until("the second load begins", || {
        job.stderr().matches("preparing a module").count() == 2
    });
    tell(&session, &["pause"], &job);
    job.expect("ok");
    agent.wait_for(1, "paused");
    assert!(count_calls(&log, "cuptiFinalize") > 0);
    job.finish().succeeded();
}

#[test]
fn the_shim_outstays_its_agent_until_a_copy_has_returned() {
    let (session, log) = logged(Session::new());
    let (mut job, agent) = traced(&session, "periodic.c", "copies");
    begin(&mut job, 1, 3000);
    agent.crash();
    job.expect("ok");
    wait_until("the session ends", || sessions_ended(&job) == 1);
    assert!(count_calls(&log, "cuptiFinalize") > 0);
    job.finish().succeeded();
}

#[test]
fn every_kind_of_record_is_off_before_cupti_is_finalized() {
    let (session, log) = logged(Session::new());
    let (mut job, agent) = traced(&session, "sessions.c", "steps");
    job.ask("short 1");
    tell(&session, &["pause"], &job);
    agent.wait_for(1, "paused");
    let mut calls = cupti_calls(&log);
    calls.retain(|call| {
        call.ends_with("Enable") || call.ends_with("Disable") || call.ends_with("Finalize")
    });
    let expected = [
        &["cuptiActivityEnable"; 3][..],
        &["cuptiActivityDisable"; 3],
        &["cuptiFinalize"],
    ];
    assert_eq!(calls, expected.concat());
    job.finish().succeeded();
}

#[test]
fn pauses_harm_no_job_that_copies_and_builds_graphs() {
    for version in [CUPTI_13, CUPTI_12_8, CUPTI_12_0] {
        let session = debugged(Session::new()).with_cupti(version);
        let (mut job, agent) = traced(&session, "sessions.c", "churn");
        for pauses in 1..=30 {
            job.ask("");
            let _pause = start_pause(&session, &job);
            wait_until("the session ends", || sessions_ended(&job) == pauses);
            job.ask("");
            tell(&session, &["resume"], &job);
            wait_until("the next one traces", || is_tracing(&job, pauses + 1));
        }
        job.finish().succeeded();
        // The thread that replays one graph is the hardest on times.
        let wrong =
            "SELECT count(*) > 0, count(*) FILTER (coalesce(duration_ns, 0) NOT IN (20000, 500000))
                     FROM kernels";
        assert_eq!(agent.stop().sql(wrong), ["true|0"], "{version}");
    }
}

#[test]
fn windows_harm_no_job_that_copies_and_builds_graphs() {
    for version in [CUPTI_13, CUPTI_12_8, CUPTI_12_0] {
        let session = debugged(Session::new()).with_cupti(version);
        // Calls that take long are the more likely to meet the end of a session.
        let session = session.with("CUDA_SIM_TRACING_NS", 20_000);
        let mut job = session.serve(&[&program("sessions.c"), "churn"]);
        let agent = Agent::of(&session, &job, &["--max-overhead", "15%"]);
        wait_for_sessions(&mut job, 10, |job| job.ask(""));
        job.finish().succeeded();
        let had_windows = "SELECT count(*) > 0 FROM kernels WHERE weight > 1";
        assert_eq!(agent.stop().sql(had_windows), ["true"], "{version}");
    }
}

/// Keeps the job working while the shim, which flushes at each try, tries many times to leave.
#[track_caller]
fn assert_the_session_stays(job: &mut Running, log: &str) {
    let before = count_calls(log, "cuptiActivityFlushAll");
    wait_until("the shim has tried for a while", || {
        job.ask("short 1");
        assert_eq!(count_calls(log, "cuptiFinalize"), 0);
        assert_eq!(sessions_ended(job), 0);
        count_calls(log, "cuptiActivityFlushAll") > before + 40
    });
}

#[test]
fn an_endless_kernel_puts_a_pause_off_and_holds_nothing_up() {
    let (session, log) = logged(Session::new());
    let (mut job, agent) = traced(&session, "sessions.c", "steps");
    job.ask("long 3600");
    let _pause = start_pause(&session, &job);
    assert_the_session_stays(&mut job, &log);
    assert_eq!(agent.metric("processes{state=\"paused\"}"), 0.0);
    job.finish().succeeded();
}

#[test]
fn an_endless_kernel_that_is_older_than_the_session_holds_nothing_up() {
    for first in ["short 0", "context 0"] {
        let (session, log) = logged(Session::new());
        let mut job = session.serve(&[&program("sessions.c"), "steps"]);
        job.ask(first);
        job.ask("long 3600");
        let agent = Agent::of(&session, &job, &[]);
        agent.wait_for(1, "traced");
        job.ask("short 1");
        let _pause = start_pause(&session, &job);
        assert_the_session_stays(&mut job, &log);
        job.finish().succeeded();
    }
}

#[test]
fn an_endless_kernel_holds_nothing_up_when_the_agent_leaves() {
    let (session, log) = logged(Session::new());
    let (mut job, agent) = traced(&session, "sessions.c", "steps");
    job.ask("long 3600");
    agent.stop();
    assert_the_session_stays(&mut job, &log);

    // The next agent finds the session still open.
    let agent = Agent::of(&session, &job, &[]);
    agent.wait_for(1, "traced");
    job.ask("short 7");
    job.finish().succeeded();
    let launches = agent.stop().profile("launches");
    assert_eq!(launches["main;steps;cuLaunchKernel;short"], 7);
}

#[test]
fn a_pause_begins_once_a_long_kernel_has_ended_and_keeps_its_time() {
    let session = Session::new().with_installed_shim();
    let (mut job, agent) = traced(&session, "sessions.c", "steps");
    job.ask("long 3");
    let _pause = start_pause(&session, &job);
    agent.wait_for(1, "paused");
    let store = agent.stop();
    let expected = [("main;steps;cuLaunchKernel;long", 3_000_000_000)];
    assert_eq!(store.profile("gpu-time"), totals(expected));
    store.assert_nothing_lost();
}

fn assert_a_pause_waits_for_the_capture(
    session: &Session,
    mut job: Running,
    agent: &Agent,
    log: &str,
) {
    let _pause = start_pause(session, &job);
    assert_the_session_stays(&mut job, log);
    job.ask("end 1");
    agent.wait_for(1, "paused");
    job.finish().succeeded();
}

#[test]
fn a_pause_waits_for_the_end_of_a_capture() {
    let (session, log) = logged(Session::new());
    let (mut job, agent) = traced(&session, "sessions.c", "steps");
    job.ask("begin 0");
    assert_a_pause_waits_for_the_capture(&session, job, &agent, &log);
}

#[test]
fn a_capture_that_is_older_than_the_session_is_waited_for_once_it_shows() {
    let (session, log) = logged(Session::new());
    let mut job = session.serve(&[&program("sessions.c"), "steps"]);
    job.ask("begin 1");
    let agent = Agent::of(&session, &job, &[]);
    agent.wait_for(1, "traced");
    job.ask("add 1");
    assert_a_pause_waits_for_the_capture(&session, job, &agent, &log);
}

#[test]
fn a_capture_that_is_silent_through_a_whole_session_is_not_harmed() {
    let (session, log) = logged(Session::new());
    let mut job = session.serve(&[&program("sessions.c"), "steps"]);
    job.ask("begin 1");
    let agent = Agent::of(&session, &job, &[]);
    agent.wait_for(1, "traced");
    let before = count_calls(&log, "cuptiActivityFlushAll");
    let _pause = start_pause(&session, &job);
    wait_until("the shim has left, or has tried for a while", || {
        sessions_ended(&job) > 0 || count_calls(&log, "cuptiActivityFlushAll") > before + 40
    });
    job.ask("end 1");
    job.finish().succeeded();
}

#[test]
fn the_next_agent_takes_over_the_session_that_a_silent_job_kept_open() {
    let session = debugged(Session::new());
    let mut job = session.serve(&[&program("launches.c"), "serve"]);
    let first = Agent::of(&session, &job, &[]);
    first.wait_for(1, "traced");
    first.stop();
    let agent = Agent::writing_to(&session, &session.path("second"), &[&job]);
    agent.wait_for(1, "traced");
    job.ask("burst 20000");
    assert_eq!(sessions_ended(&job), 0);
    job.finish().succeeded();
    assert_eq!(agent.stop().kernel_counts(), totals([("burst", 20_000)]));
}

#[test]
fn a_graph_keeps_its_capture_lines_across_pauses_and_lends_them_to_no_other() {
    for version in [CUPTI_13, CUPTI_12_8, CUPTI_12_0] {
        let session = Session::new().with_installed_shim().with_cupti(version);
        let (mut job, agent) = traced(&session, "graphs.c", "replaces");
        job.ask("attention");
        for unseen in ["again", "again", "projection"] {
            ask_in_pause(&session, &mut job, &agent, unseen);
            job.ask("again");
        }
        job.finish().succeeded();
        let store = agent.stop();
        let replay = |capture| format!("main;replaces;replay;cuGraphLaunch;[graph];{capture};gemm");
        let expected = totals([
            (
                replay("main;replaces;capture;attention;cuLaunchKernel"),
                3 * 3000,
            ),
            (replay("[capture not seen]"), 1000),
        ]);
        assert_eq!(store.profile("gpu-time"), expected, "{version}");
        store.assert_nothing_lost();
    }
}

#[test]
fn a_graph_that_is_updated_never_keeps_its_old_lines() {
    let (old, new, unseen) = ("attention", "projection", "[capture not seen]");
    // The request in a pause, the one after it, and then the lines of the three graphs.
    let cases = [
        (CUPTI_13, "update", "again", [unseen, old, old]),
        (CUPTI_12_8, "child", "again", [old, old, unseen]),
        (CUPTI_13, "again", "update", [new, old, old]),
        (CUPTI_13, "again", "repeat", ["twin;attention", old, old]),
        (CUPTI_12_8, "again", "child", [old, old, new]),
    ];
    for (version, during, after, lines) in cases {
        let session = Session::new().with_installed_shim().with_cupti(version);
        let (mut job, agent) = traced(&session, "graphs.c", "updates");
        job.ask("build");
        ask_in_pause(&session, &mut job, &agent, during);
        job.ask(after);
        job.finish().succeeded();
        let stack = |(graph, line): (&str, &str)| {
            let capture = match line == unseen {
                true => line.into(),
                false => format!("main;updates;capture;{line};cuLaunchKernel"),
            };
            let replay = format!("main;updates;{graph};replay;cuGraphLaunch");
            (format!("{replay};[graph];{capture};gemm"), 1)
        };
        let replays = |lines| ["first", "second", "third"].into_iter().zip(lines);
        let expected = totals(replays([old; 3]).chain(replays(lines)).map(stack));
        let found = agent.stop().profile("launches");
        assert_eq!(found, expected, "{version} {during} {after}");
    }
}

#[test]
fn a_graph_that_takes_anothers_handle_between_sessions_never_keeps_its_old_lines() {
    let session = Session::new().with_installed_shim();
    let (mut job, agent) = traced(&session, "graphs.c", "updates");
    job.ask("build");
    ask_in_pause(&session, &mut job, &agent, "rebuild");
    // The second update gives the same work from another line, so CUPTI names no node.
    job.ask("repeat");
    job.ask("restore");
    job.finish().succeeded();
    let launches = agent.stop().profile("launches");
    let under = |frame| {
        launches
            .iter()
            .filter(move |(stack, _)| stack.contains(frame))
    };
    let counts = [";twin;", "[capture not seen]"].map(|it| under(it).map(|(_, n)| n).sum::<u64>());
    assert_eq!(counts, [1, 1], "{launches:?}");
}

#[test]
fn a_child_that_is_replaced_between_sessions_costs_only_the_children_their_lines() {
    let (own, unseen) = ("add_by_hand", "[capture not seen]");
    // The requests before a pause, in it and after it, and then the last replay's lines.
    let cases = [
        (["again", "left", "again"], [own, unseen, unseen]),
        (["again", "left", "right"], [own, unseen, "projection"]),
        (["all", "left", "again"], [own, unseen, unseen]),
        (["right", "again", "left"], [own, "twin", "projection"]),
        (["right", "all", "again"], [unseen; 3]),
    ];
    for ([before, during, after], lines) in cases {
        let session = Session::new().with_installed_shim();
        let (mut job, agent) = traced(&session, "graphs.c", "swaps");
        job.ask(before);
        ask_in_pause(&session, &mut job, &agent, during);
        job.ask(after);
        job.finish().succeeded();
        let found = agent.stop().sql(
            "SELECT list_filter(list_transform(frames, lambda it: it.function), lambda it: it IN
                 ('add_by_hand', 'twin', 'projection', 'attention', '[capture not seen]'))[1]
             FROM kernels JOIN stacks USING (stack_id) QUALIFY launched = max(launched) OVER ()
             ORDER BY start",
        );
        assert_eq!(found, lines, "{before} {during} {after}");
    }
}

#[test]
fn every_cupti_gives_each_wait_of_a_cuda_13_program_once() {
    for version in [CUPTI_13, CUPTI_12_8] {
        let session = Session::new().with_installed_shim().with_cupti(version);
        let (mut job, agent) = traced(&session, "launches.c", "both_waits");
        (0..5).for_each(|_| job.ask(""));
        let store = agent.stop();
        job.finish().succeeded();
        let waits = store.sql("SELECT api, sum(weight) FROM syncs GROUP BY 1");
        assert_eq!(waits, ["cuCtxSynchronize|10.0"], "{version}");
        let stacks = Vec::from_iter(store.profile("sync-wait").into_keys());
        assert_eq!(stacks, ["main;both_waits;cuCtxSynchronize"], "{version}");
    }
}

#[test]
fn correlation_ids_that_start_again_join_the_right_launches() {
    let session = Session::new().with_installed_shim();
    let (mut job, agent) = traced(&session, "sessions.c", "steps");
    for request in ["short 5", "begin 1\nend 5", "short 5"] {
        request.lines().for_each(|line| job.ask(line));
        pause_and_resume(&session, &job, &agent);
    }
    let store = agent.stop();
    let replayed = "main;steps;cuGraphLaunch;[graph];main;steps;cuLaunchKernel;node";
    let expected = [("main;steps;cuLaunchKernel;short", 10), (replayed, 5)];
    assert_eq!(store.profile("launches"), totals(expected));
    store.assert_nothing_lost();
}

#[test]
fn where_finalizing_fails_the_shim_unsubscribes_and_comes_back() {
    let (session, log) = logged(Session::new().with("CUDA_SIM_FAIL", "cuptiFinalize"));
    let (mut job, agent) = traced(&session, "sessions.c", "steps");
    job.ask("short 2");
    pause_and_resume(&session, &job, &agent);
    assert_eq!(count_calls(&log, "cuptiUnsubscribe"), 1);
    job.ask("short 3");
    job.finish().succeeded();
    assert_eq!(agent.stop().kernel_counts(), totals([("short", 5)]));
}

#[test]
fn the_shims_thread_takes_no_signal_but_a_fault() {
    let session = Session::new().with_installed_shim();
    let job = session.serve(&[&program("launches.c"), "serve"]);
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
