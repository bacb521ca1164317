//! Tests that take over the machine. They refuse to run outside a guest of `cargo xtask kernels`.

use gpufl_tests::workload::Workload;
use nix::sys::time::TimeSpec;
use nix::time::ClockId;
use serde_json::Value;

use crate::agent::SERVED;
use crate::launches::step_stacks;
use crate::privileges::{PARANOIA, check_the_least};
use crate::support::{Agent, Session, built, program, run, totals};

#[track_caller]
pub fn assert_in_guest() {
    let booted_with = std::fs::read_to_string("/proc/cmdline").unwrap();
    assert!(
        booted_with.contains("gpufl_test_guest=1"),
        "this test takes over the machine: run it by `cargo xtask kernels`"
    );
}

#[test]
#[ignore = "it needs a guest: run `cargo xtask kernels`"]
fn an_agent_finds_old_new_and_short_jobs_of_any_user() {
    let session = Session::new().with_public_driver().with_installed_shim();
    let launches = program("launches.c");
    let mut old = session.serve_as_nobody(&launches);
    let agent = Agent::of_whole_guest(&session);
    let mut new = session.serve(&[&launches, "serve"]);
    agent.wait_for(2, "traced");
    old.ask("old 20");
    new.ask("new 30");
    for _ in 0..10 {
        run(&mut session.command(&[&launches, "simple", "5"])).succeeded();
    }
    let mut expected = step_stacks("main;simple", 50, |_| 1);
    expected.extend([(format!("{SERVED};old"), 20), (format!("{SERVED};new"), 30)]);
    let store = agent.stop();
    assert_eq!(store.profile("launches"), expected);
    store.assert_nothing_lost();
}

fn step_the_clock(hours: i64) {
    let clock = ClockId::CLOCK_REALTIME;
    let stepped = clock.now().unwrap() + TimeSpec::new(hours * 3600, 0);
    clock.set_time(stepped).unwrap();
}

#[test]
#[ignore = "it needs a guest: run `cargo xtask kernels`"]
fn a_clock_step_moves_later_times_and_changes_no_duration() {
    let session = Session::new().with_installed_shim();
    let agent = Agent::of_whole_guest(&session);
    let steady = built(Workload::library("steady_clock.c", "libsteady.so"));
    let session = session.with("LD_PRELOAD", steady);
    let mut job = session.serve(&[&program("launches.c"), "serve"]);
    agent.wait_for(1, "traced");
    job.ask("before 100");
    agent.wait_for_launches(100);
    step_the_clock(-5);
    job.ask("behind 100");
    agent.wait_for_launches(200);
    step_the_clock(30);
    job.ask("ahead 100");
    agent.wait_for_launches(300);
    // These are launched on one side of a step, and reported on the other.
    job.ask("across 100");
    step_the_clock(-25);

    let store = agent.stop();
    let each = ["before", "behind", "ahead", "across"];
    let expected = totals(each.map(|name| (format!("{SERVED};{name}"), 100_000)));
    assert_eq!(store.profile("gpu-time"), expected);
    store.assert_nothing_lost();
    let rows = store.read("export", &["--format", "ndjson"]);
    let start = |name: &str| {
        let mut rows = rows.lines().map(|row| row.parse::<Value>().unwrap());
        let row = rows.find(|row| row["table"] == "kernels" && row["name"] == name);
        let mut date = session.command(&["date", "+%s", "--date"]);
        let seconds = run(date.arg(row.unwrap()["start"].as_str().unwrap())).succeeded();
        seconds.stdout.trim().parse::<f64>().unwrap()
    };
    let hours_later = |name| ((start(name) - start("before")) / 3600.0).round();
    assert_eq!(["behind", "ahead"].map(hours_later), [-5.0, 25.0]);
}

#[test]
#[ignore = "it needs a guest: run `cargo xtask kernels`"]
fn the_least_capabilities_are_enough_where_perf_events_are_not_restricted() {
    assert_in_guest();
    std::fs::write(PARANOIA, "2").unwrap();
    check_the_least(Session::new());
}
