//! Many threads, stacks or processes at once.

use nix::libc;
use nix::unistd::Pid;

use crate::support::{Agent, Recording, Running, Session, gpufl_binary, program, text, wait_until};

/// How many stacks there are with each number of kernels. Lost stacks would make another row.
fn kernels_by_stack(store: &Recording) -> Vec<String> {
    store.assert_nothing_lost();
    store.sql(
        "SELECT kernels, count(*)
         FROM (SELECT count(*) AS kernels FROM kernels GROUP BY stack_id) GROUP BY 1",
    )
}

/// Its budget, unlike `off`, does not expire while the agent stands still.
fn traced_job(session: &Session) -> (Running, Agent) {
    let job = session.serve(&[&program("crowds.c"), "serve"]);
    let agent = Agent::of(session, &job, &["--max-overhead", "100%"]);
    agent.wait_for(1, "traced");
    (job, agent)
}

#[test]
fn five_hundred_threads_that_launch_at_once_all_have_their_stacks() {
    let session = Session::new().with_installed_shim();
    let mut job = session.serve(&[&program("crowds.c"), "serve"]);
    let agent = Agent::writing_to(&session, &session.path("store"), &[&job]);
    job.ask("500 100 1");
    assert_eq!(kernels_by_stack(&agent.stop()), ["50000|1"]);
}

#[test]
fn ten_processes_that_meet_a_hundred_stacks_at_once_lose_none() {
    let session = Session::new().with_installed_shim();
    let mut jobs = [(); 10].map(|()| session.serve(&[&program("crowds.c"), "serve"]));
    let agent = Agent::writing_to(&session, &session.path("store"), &jobs.each_ref());
    jobs.iter_mut().for_each(|job| job.send("1 5000 100"));
    jobs.iter_mut().for_each(|job| job.expect("ok"));
    assert_eq!(kernels_by_stack(&agent.stop()), ["500|100"]);
}

#[test]
fn stacks_that_come_while_the_agent_is_stopped_send_only_their_changed_pages() {
    let session = Session::new().with_installed_shim();
    let (mut job, agent) = traced_job(&session);
    // Whole copies would fill the ring.
    agent.frozen(|| job.ask("1 600 100"));
    assert_eq!(kernels_by_stack(&agent.stop()), ["6|100"]);
}

#[test]
fn a_tracker_that_gets_no_core_has_the_priority_of_capture_for_a_while() {
    let session = Session::new().with_installed_shim();
    let (mut job, agent) = traced_job(&session);
    let [capture, tracker] = ["capture", "track"].map(|name| agent.thread(name));
    // SAFETY: it takes no pointers.
    let policy = |it: Pid| unsafe { libc::sched_getscheduler(it.as_raw()) };
    assert_eq!(policy(tracker), libc::SCHED_OTHER);
    // The flag stays after a boost. A host may also refuse real-time priority to both threads.
    let after_boost = policy(capture) & libc::SCHED_RESET_ON_FORK | libc::SCHED_OTHER;
    let mut rounds = 0;
    agent.without_thread(tracker, || {
        wait_until("the tracker has had that priority", || {
            job.ask("1 100 100");
            rounds += 1;
            [policy(capture), after_boost].contains(&policy(tracker))
        });
        wait_until("it is ordinary again", || policy(tracker) == after_boost);
    });
    assert_eq!(kernels_by_stack(&agent.stop()), [format!("{rounds}|100")]);
}

#[test]
fn no_stack_is_lost_while_a_stage_is_held_up() {
    for stage in ["track", "inspect"] {
        let session = Session::new().with_installed_shim();
        let (mut job, agent) = traced_job(&session);
        // As plain copies, they would fill the backlog and the ring.
        agent.without_thread(agent.thread(stage), || {
            (0..200).for_each(|_| job.ask("1 100 100"));
        });
        assert_eq!(kernels_by_stack(&agent.stop()), ["200|100"], "{stage}");
    }
}

#[test]
fn processes_past_the_limit_of_open_files_are_counted_and_none_is_stored_twice() {
    let session = Session::new().with_installed_shim();
    let script = r#"echo ready; read go; exec 3<&0
                    for i in $(seq 300); do "$0" once <&3 & done; wait"#;
    let mut job = session.serve(&["sh", "-c", script, &program("crowds.c")]);
    let (gpufl, store) = (text(gpufl_binary()), session.path("store"));
    let mut command = session.command(&["prlimit", "--nofile=512", &gpufl, "agent"]);
    command.args(["--listen", "0", "--max-overhead", "off", "--store", &store]);
    command.args(["--pid", &job.pid().to_string()]);
    let agent = Agent::adopt(Running::start(&mut command), &store);
    job.send("go");
    (0..300).for_each(|_| job.expect("ready"));
    wait_until("each is traced or not attached", || {
        let page = agent.get("/metrics");
        let count = |state: &str| {
            let (_, rest) = page.split_once(&format!("processes{{state=\"{state}\"}} "))?;
            rest.lines().next()?.parse::<u32>().ok()
        };
        count("traced").unwrap_or(0) + count("not_attached").unwrap_or(0) == 300
    });
    job.finish().succeeded();
    let store = agent.stop();
    // One that had to wait may have been attached to in time, when others had ended.
    let outcomes = store.sql_totals(
        "WITH stored AS (SELECT pid, count(*) AS kernels FROM kernels GROUP BY 1),
             waited AS (SELECT DISTINCT pid FROM losses JOIN coverage USING (pid)
                        WHERE reason = 'process_not_followed' AND state = 'not_attached')
         SELECT CASE WHEN kernels = 10 THEN 'whole'
                     WHEN coalesce(kernels, 0) < 10 AND waited.pid IS NOT NULL THEN 'counted'
                     ELSE 'wrong' END, count(*)
         FROM stored FULL JOIN waited USING (pid) GROUP BY 1",
    );
    let count = |outcome| outcomes.get(outcome).copied().unwrap_or(0);
    assert_eq!(count("whole") + count("counted"), 300, "{outcomes:?}");
    assert!(count("whole") >= 100, "{outcomes:?}");
    assert!(store.losses()["process_not_followed"] > 0);
}
