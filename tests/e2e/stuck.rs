//! A job whose memory or files cannot be read holds up no other.

use std::collections::BTreeMap;
use std::time::Duration;

use gpufl_tests::workload::Workload;

use crate::support::{Agent, Running, Session, built, program, run, totals, wait_until};

fn start_stuck(session: &Session, scenario: &str) -> Option<Running> {
    let mut job = Running::start(&mut session.command(&[&program("stuck.c"), scenario]));
    (job.line() == "ready").then_some(job)
}

/// Gives the losses.
fn check_beside(
    scenario: &str,
    meanwhile: impl FnOnce(&Agent, &mut Running),
) -> BTreeMap<String, u64> {
    let session = Session::new();
    let mut stuck = start_stuck(&session, scenario).expect("it needs userfaultfd");
    let session = session.with_installed_shim();
    let mut job = session.serve(&[&program("launches.c"), "serve"]);
    let store = session.path("store");
    let mut agent = Agent::adopt(Agent::spawn(&session, &store, &[&stuck, &job], &[]), &store);
    agent.wait_for(1, "traced");
    meanwhile(&agent, &mut stuck);
    job.ask("beside 100");
    agent.wait_for_stderr("seems stuck");
    let store = agent.stop();
    let kernels =
        store.sql_totals("SELECT name || ' ' || attribution, count(*) FROM kernels GROUP BY 1");
    assert_eq!(kernels, totals([("beside exact", 100)]));
    store.losses()
}

#[test]
fn a_kernels_name_that_cannot_be_read_holds_up_no_other_job() {
    check_beside("handle", |agent, stuck| {
        agent.wait_for(1, "no_shim");
        stuck.ask("");
    });
}

#[test]
fn variables_that_cannot_be_read_hold_up_no_other_job() {
    let losses = check_beside("variables", |agent, _| {
        agent.wait_for(1, "not_attached");
        wait_until("it is counted while it is stuck", || {
            agent.metric("losses_total") == 1.0
        });
    });
    assert_eq!(losses, totals([("process_not_followed", 1)]));
}

#[test]
fn a_job_whose_memory_cannot_be_read_keeps_its_stacks_even_in_a_new_library() {
    let session = Session::new().with_installed_shim();
    let plugin = built(Workload::library("plugin.c", "libplugin.so").flags("-DSITE=site"));
    let mut agent = Agent::of_new_host(&session, &[]);
    let mut command = agent.on_host(&session, &[&program("stuck.c"), "goes_on", &plugin]);
    let mut job = None;
    agent.frozen(|| job.insert(Running::start(&mut command)).expect("ready"));
    agent.wait_for_stderr("seems stuck");
    job.as_mut().unwrap().ask("");
    agent.wait_for_launches(10);
    job.unwrap().finish().succeeded();
    let stack = "main;goes_on;plugin_run;site;cuLaunchKernel;late";
    let store = agent.stop();
    assert_eq!(store.profile("launches"), totals([(stack, 10)]));
    store.assert_nothing_lost();
}

#[test]
fn a_program_on_a_dead_mount_holds_up_no_other_job_and_gets_its_stacks_back() {
    let session = Session::new().with_installed_shim();
    let (folder, dead) = (session.path("mount"), session.path("dead"));
    std::fs::create_dir(&folder).unwrap();
    let serve = [&program("launches.c"), "serve"];
    let mut stuck =
        session.serve(&[&[&program("dead_mount.c"), &*folder, &dead], &serve[..]].concat());
    let mut job = session.serve(&serve);
    let store = session.path("store");
    let agent = Agent::adopt(Agent::spawn(&session, &store, &[&stuck, &job], &[]), &store);
    agent.wait_for(2, "traced");

    std::fs::write(&dead, "").unwrap();
    stuck.ask("during 10");
    job.ask("beside 100");
    session.wait_for_kernels(&store, "beside", 100);
    session.wait_for_kernels(&store, "during", 10);
    std::fs::remove_file(&dead).unwrap();
    let whole = |kernel| format!("main;serve;launch_named;cuLaunchKernel;{kernel}");
    wait_until("its stacks are whole again", || {
        stuck.ask("after 1");
        let folded = run(&mut session.gpufl(&["export", &store, "--format", "folded"])).stdout;
        let is_whole = |line: &str| line.contains(";main") && line.contains(";after ");
        folded.lines().any(is_whole)
    });
    let launches = agent.stop().profile("launches");

    assert_eq!(launches[&whole("beside")], 100);
    assert!(launches.contains_key(&whole("after")), "{launches:?}");
    let mut during = launches.keys().filter(|stack| stack.ends_with("during"));
    assert!(
        during.any(|it| it.starts_with("[unwind failed]")),
        "{launches:?}"
    );
}

/// Starts a job while another that maps its libcuda has its memory locked, and lets that go after `meanwhile`.
fn start_beside_a_lock(
    for_job: fn(Session) -> Session,
    meanwhile: impl FnOnce(&Session, &Agent, &mut Running),
    afterwards: impl FnOnce(Agent),
) {
    // With a libcuda of its own, this holds up no other test's probes.
    let session = Session::new().with_public_driver();
    let (folder, dead) = (session.path("mount"), session.path("dead"));
    std::fs::create_dir(&folder).unwrap();
    let (mount, locks) = (program("dead_mount.c"), program("stuck.c"));
    let mut stuck = session.serve(&[&mount, &folder, &dead, &locks, "locks"]);
    let session = for_job(session);
    let later = r#"echo ready; read line; exec "$0" serve"#;
    let mut job = session.serve(&["sh", "-c", later, &program("launches.c")]);
    let store = session.path("store");
    let agent = Agent::adopt(Agent::spawn(&session, &store, &[&stuck, &job], &[]), &store);
    agent.wait_for(1, "no_shim");

    std::fs::write(&dead, "").unwrap();
    let (done, is_done) = std::sync::mpsc::channel::<()>();
    // If this test fails, no process on the machine can fork until the mount answers.
    let reviver = std::thread::spawn(move || {
        let outcome = is_done.recv_timeout(Duration::from_secs(20));
        std::fs::remove_file(&dead).unwrap();
        outcome
    });
    stuck.send("");
    let status = format!("/proc/{}/status", stuck.pid());
    wait_until("its memory is locked", || {
        (std::fs::read_to_string(&status).unwrap()).contains("State:\tD")
    });
    job.send("");
    meanwhile(&session, &agent, &mut job);
    let _ = done.send(());
    assert_eq!(reviver.join().unwrap(), Ok(()), "it had to wait");
    afterwards(agent);
}

#[test]
fn forks_go_on_while_a_probe_waits_for_a_job_whose_memory_is_locked() {
    let fork = |session: &Session, agent: &Agent, _: &mut Running| {
        agent.wait_for(1, "not_attached");
        run(&mut session.command(&["true"])).succeeded();
    };
    start_beside_a_lock(|it| it, fork, |agent| agent.wait_for(2, "no_shim"));
}

#[test]
fn the_agent_does_not_wait_for_the_probes_that_a_shim_can_do_without() {
    let is_attaching = |agent: &Agent| agent.threads().iter().any(|name| name == "attach");
    let launch = |_: &Session, agent: &Agent, job: &mut Running| {
        job.expect("ready");
        agent.wait_for(1, "traced");
        wait_until("a probe waits apart", || is_attaching(agent));
        job.ask("beside 100");
    };
    start_beside_a_lock(Session::with_installed_shim, launch, |agent| {
        wait_until("the probe is attached", || !is_attaching(&agent));
        let kernels = "SELECT name || ' ' || attribution, count(*) FROM kernels GROUP BY 1";
        assert_eq!(
            agent.stop().sql_totals(kernels),
            totals([("beside exact", 100)])
        );
    });
}
