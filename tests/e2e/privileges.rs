//! The least that the agent needs, and what it says where it has less.

use std::os::unix::fs::chown;

use crate::agent::SERVED;
use crate::support::{
    Agent, Running, Session, assert_mentions, gpufl_binary, program, run, text, totals,
};

/// An account that is not root, and not the job's.
const USER: u32 = 65533;

/// What `docs/security.md` says is enough on any kernel.
const BROAD: &[&str] = &["sys_admin", "sys_ptrace", "dac_override"];
const NARROW: &[&str] = &[
    "bpf",
    "perfmon",
    "checkpoint_restore",
    "sys_ptrace",
    "dac_override",
];
pub const PARANOIA: &str = "/proc/sys/kernel/perf_event_paranoid";

fn least_capabilities() -> &'static [&'static str] {
    let numbers = |path| -> Vec<i32> {
        let text = std::fs::read_to_string(path).unwrap();
        text.trim()
            .split('.')
            .map_while(|part| part.parse().ok())
            .collect()
    };
    let has_links = numbers("/proc/sys/kernel/osrelease") >= vec![6, 10];
    if has_links && numbers(PARANOIA)[0] <= 2 {
        NARROW
    } else {
        BROAD
    }
}

fn start_agent(session: &Session, gpufl: &str, job: &Running, capabilities: &[&str]) -> Running {
    let store = session.path("store");
    std::fs::create_dir_all(&store).unwrap();
    chown(&store, Some(USER), Some(USER)).unwrap();
    let granted = format!("-all,+{}", capabilities.join(",+"));
    let mut command = session.command(&["setpriv", "--clear-groups", "--no-new-privs"]);
    command
        .env("GPUFL_MAX_OVERHEAD", "off")
        .args(["--reuid", "--regid"].map(|flag| format!("{flag}={USER}")))
        .args(["--inh-caps", "--ambient-caps"].map(|flag| format!("{flag}={granted}")))
        .args([gpufl, "agent", "--listen", "0", "--store", &store])
        .args(["--pid", &job.pid().to_string()]);
    Running::start(&mut command)
}

/// Traces another user's job, whose program has been deleted.
fn check_enough(session: Session, capabilities: &[&str]) {
    let session = session.with_public_driver().with_installed_shim();
    let mut job = session.serve_as_nobody(&program("launches.c"));
    std::fs::remove_file(session.path("launches")).unwrap();
    let agent = start_agent(&session, &session.public_gpufl(), &job, capabilities);
    let agent = Agent::adopt(agent, &session.path("store"));
    agent.wait_for(1, "traced");
    job.ask("seen 25");
    // It can ask for the last records only if it can write to the job's memory.
    let store = agent.stop();
    let expected = totals([(format!("{SERVED};seen"), 25_000)]);
    assert_eq!(store.profile("gpu-time"), expected);
    store.assert_nothing_lost();
}

pub fn check_the_least(session: Session) {
    check_enough(session, least_capabilities());
}

#[test]
fn the_least_capabilities_for_this_kernel_are_enough() {
    check_the_least(Session::new());
}

#[test]
fn those_of_the_service_are_enough() {
    check_enough(Session::new(), BROAD);
}

#[test]
fn each_missing_capability_is_named() {
    let session = Session::new();
    let gpufl = session.public_gpufl();
    let job = session.serve(&[&program("launches.c"), "serve"]);
    for missing in least_capabilities() {
        let mut others = least_capabilities().to_vec();
        others.retain(|capability| capability != missing);
        let refused = start_agent(&session, &gpufl, &job, &others).wait().failed();
        let name = format!("CAP_{}", missing.to_uppercase());
        assert_mentions(&refused.stderr, &[&name]);
    }
    job.finish().succeeded();
}

#[test]
fn an_old_kernel_is_named_before_a_job_that_needs_ebpf_starts() {
    let session = Session::new();
    let gpufl = text(gpufl_binary());
    let old = [
        "setarch",
        "--uname-2.6",
        &gpufl,
        "record",
        "--memory",
        "--",
        "echo",
    ];
    let refused = run(&mut session.command(&old)).failed();
    assert_mentions(&refused.stderr, &["Linux 2.6 is too old", "6.1"]);
    assert_eq!(refused.stdout, "");
}
