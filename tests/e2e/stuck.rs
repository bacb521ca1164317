//! A job whose memory cannot be read holds up no other.

use crate::support::{Agent, Running, Session, program, totals};

fn start_stuck(session: &Session, scenario: &str) -> Option<Running> {
    let mut job = Running::start(&mut session.command(&[&program("stuck.c"), scenario]));
    (job.line() == "ready").then_some(job)
}

fn check_beside(scenario: &str, meanwhile: impl FnOnce(&Agent, &mut Running)) {
    let session = Session::new();
    let mut stuck = start_stuck(&session, scenario).expect("it needs userfaultfd");
    let session = session.with_installed_shim();
    let mut job = session.serve(&[&program("launches.c"), "serve"]);
    let store = session.path("store");
    let agent = Agent::adopt(Agent::spawn(&session, &store, &[&stuck, &job], &[]), &store);
    agent.wait_for(1, "traced");
    meanwhile(&agent, &mut stuck);
    job.ask("beside 100");
    let store = agent.stop();
    assert!(store.run.stderr.contains("seems stuck"));
    let kernels =
        store.sql_totals("SELECT name || ' ' || attribution, count(*) FROM kernels GROUP BY 1");
    assert_eq!(kernels, totals([("beside exact", 100)]));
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
    check_beside("variables", |agent, _| agent.wait_for(1, "not_attached"));
}
