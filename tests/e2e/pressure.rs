//! The disk or gpufl itself stops taking events. The job goes on, and what is lost is counted.

use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::Signal;

use crate::support::{
    Agent, Recording, Running, Session, assert_mentions, program, run, totals, wait_until,
};

/// Several times what either ring holds.
const FLOOD: u64 = 400_000;

fn shell(session: &Session, script: &str) {
    run(&mut session.command(&["sh", "-ec", script])).succeeded();
}

/// A file system of 4 MiB at `disk`, which only this thread and its children can see.
struct SmallDisk<'a>(&'a Session);

impl<'a> SmallDisk<'a> {
    fn new(session: &'a Session) -> Self {
        unshare(CloneFlags::CLONE_NEWNS).unwrap();
        shell(session, "mount --make-rprivate /");
        shell(session, "mkdir disk; mount -t tmpfs -o size=4m tmpfs disk");
        Self(session)
    }
}

impl Drop for SmallDisk<'_> {
    fn drop(&mut self) {
        run(&mut self.0.command(&["umount", "--lazy", "disk"]));
    }
}

fn check_an_outage(session: Session, begin: &str, end: &str, cause: &str) {
    let session = session.with_installed_shim();
    let _disk = SmallDisk::new(&session);
    let mut job = session.serve(&[&program("launches.c"), "serve"]);
    let agent = Agent::writing_to(&session, &session.path("disk/store"), &[&job]);
    shell(&session, begin);
    for round in 1..=5 {
        job.ask("during 20000");
        agent.wait_for_launches(round * 20_000);
    }
    wait_until("it says why it is unhealthy", || {
        agent.get("/healthz").contains(cause)
    });
    agent.assert_inside_memory_cap();

    shell(&session, end);
    wait_until("it is healthy", || agent.get("/healthz").contains("200 OK"));
    job.ask("after 10");
    let store = agent.stop_and_copy(&session);
    assert_mentions(&store.run.stderr, &[cause]);
    let stored = store.sql_totals("SELECT name, count(*) FROM kernels GROUP BY 1");
    let lost =
        store.sql_totals("SELECT reason || ' ' || detail, sum(count) FROM losses GROUP BY 1");
    let lost = lost["store_write_failed kernels"];
    assert_eq!(stored.get("during").unwrap_or(&0) + lost, 100_000);
    assert_eq!(stored["after"], 10);
    // Aggregates wait in memory, so the profile is whole.
    let summed = store.sql("SELECT sum(value) FROM aggregates WHERE profile_type = 'launches'");
    assert_eq!(summed, ["100010"]);
}

#[test]
fn a_full_disk_costs_counted_rows_until_there_is_room() {
    let fill = "cat /dev/zero > disk/filler || true";
    check_an_outage(Session::new(), fill, "rm disk/filler", "No space left");
}

#[test]
fn a_store_that_turns_read_only_costs_counted_rows_until_it_is_writable() {
    // A file system with open files cannot be remounted, so its folders are made immutable.
    let chattr = |change| format!("find disk -type d -exec chattr {change} {{}} +");
    check_an_outage(
        Session::new(),
        &chattr("+i"),
        &chattr("-i"),
        "not permitted",
    );
}

#[test]
fn an_agent_that_starts_again_on_a_full_disk_makes_room_from_its_own_rows() {
    let session = Session::new().with_installed_shim();
    let (_disk, store) = (SmallDisk::new(&session), session.path("disk/store"));
    let mut job = session.serve(&[&program("launches.c"), "serve"]);
    let agent = Agent::writing_to(&session, &store, &[&job]);
    for round in 1..=5 {
        job.ask("before 20000");
        agent.wait_for_launches(round * 20_000);
    }
    session.wait_for_kernels(&store, "before", 100_000);
    agent.crash();
    shell(&session, "cat /dev/zero > disk/filler || true");

    let agent = Agent::writing_to(&session, &store, &[&job]);
    job.ask("after 10");
    session.wait_for_kernels(&store, "after", 10);
    assert_mentions(&agent.get("/healthz"), &["200 OK"]);
    let store = agent.stop_and_copy(&session);
    let summed = store.sql("SELECT sum(value) FROM aggregates WHERE profile_type = 'launches'");
    let summed: u64 = summed[0].parse().unwrap();
    let lost = store
        .losses()
        .get("store_write_failed")
        .copied()
        .unwrap_or(0);
    // Rows that were deleted may have been summed before the kill.
    assert!(summed + lost >= 100_010, "{summed} and {lost}");
    assert!((50_000..=100_010).contains(&summed), "{summed}");
}

#[test]
fn an_agent_whose_store_is_removed_makes_it_again_and_counts_the_loss() {
    for removal in ["rm -rf store/*", "rm -rf store"] {
        let session = Session::new().with_installed_shim();
        let (mut job, store) = (
            session.serve(&[&program("launches.c"), "serve"]),
            session.path("store"),
        );
        let agent = Agent::writing_to(&session, &store, &[&job]);
        job.ask("before 100");
        session.wait_for_kernels(&store, "before", 100);
        agent.frozen(|| shell(&session, removal));
        job.ask("after 10");
        session.wait_for_kernels(&store, "after", 10);
        assert_mentions(&agent.get("/healthz"), &["200 OK"]);
        let stored = agent.stop().sql_totals(
            "SELECT name, count(*) FROM kernels WHERE stack_id IN (SELECT stack_id FROM stacks) GROUP BY 1
             UNION ALL SELECT 'lost', sum(count) FROM losses WHERE detail = 'kernels'",
        );
        assert_eq!(stored, totals([("after", 10), ("lost", 100)]));
    }
}

#[test]
fn a_disk_that_is_read_only_from_the_start_is_named() {
    let session = Session::new();
    let _disk = SmallDisk::new(&session);
    shell(&session, "mount -o remount,ro disk");
    let job = session.serve(&[&program("launches.c"), "serve"]);
    let store = session.path("disk/store");
    let refused = Agent::spawn(&session, &store, &[&job], &[]).wait().failed();
    assert_mentions(&refused.stderr, &[&store, "Read-only"]);
    job.finish().succeeded();
}

fn flood(job: &mut Running) {
    job.ask(&format!("flood {FLOOD}"));
}

fn assert_the_flood_adds_up(recording: &Recording) {
    let (counts, losses) = (recording.kernel_counts(), recording.losses());
    assert!(losses["call_ring_full"] > 0, "{losses:?}");
    let dropped = losses.get("cupti_dropped").unwrap_or(&0);
    let lost = losses["activity_ring_full"] + dropped;
    assert_eq!(counts["flood"] + lost, FLOOD, "{losses:?}");
    assert_eq!(counts["after"], 10);
    // The reasons overlap, and the share counts each kernel once.
    let report = recording.report();
    let share = report["totals"]["lost_share"].as_f64().unwrap();
    assert!(
        (share - lost as f64 / FLOOD as f64).abs() < 0.001,
        "{share}: {losses:?}"
    );
    assert!(
        report["totals"]["unobserved_ns"].as_u64() > Some(0),
        "{}",
        report["totals"]
    );
}

/// Waits until the shim has sent all that it holds. It flushes by itself.
fn wait_for_a_flush(log: &str) {
    let flushes = || {
        std::fs::read_to_string(log)
            .unwrap()
            .matches("Flush")
            .count()
    };
    let before = flushes();
    wait_until("the shim flushes", || flushes() >= before + 2);
}

#[test]
fn a_stopped_agent_fills_its_rings_and_never_holds_up_the_job() {
    let session = Session::new().with_installed_shim();
    let log = session.path("calls");
    let session = session.with("CUDA_SIM_LOG", &log);
    let mut job = session.serve(&[&program("launches.c"), "serve"]);
    // A stopped agent cannot renew `off`, so the shim would soon fall back to windows.
    let agent = Agent::of(&session, &job, &["--max-overhead", "100%"]);
    agent.wait_for(1, "traced");
    agent.frozen(|| {
        flood(&mut job);
        wait_for_a_flush(&log);
    });
    wait_until("it drains", || agent.metric("launches_total") > 0.0);
    wait_for_a_flush(&log);
    job.ask("after 10");
    agent.assert_inside_memory_cap();
    assert_the_flood_adds_up(&agent.stop());
}

#[test]
fn a_stopped_record_does_likewise() {
    let session = Session::new();
    let log = session.path("calls");
    let session = session.with("CUDA_SIM_LOG", &log);
    let mut record = session.start_record(&[], &[&program("launches.c"), "serve"]);
    record.expect("ready");
    record.signal(Signal::SIGSTOP);
    flood(&mut record);
    wait_for_a_flush(&log);
    record.signal(Signal::SIGCONT);
    wait_for_a_flush(&log);
    record.ask("after 10");
    assert_the_flood_adds_up(&session.recording(record.finish().succeeded()));
}
