//! With no shim, probes on libcuda give launches and waits, but no GPU durations.

use nix::sys::signal::Signal;

use crate::agent::SERVED;
use crate::launches::step_stacks;
use crate::python::{by_traceback, stored_frames};
use crate::support::{Agent, Running, Session, assert_mentions, program, python, script, totals};

const WITHOUT_SHIM: [&str; 3] = ["env", "-uCUDA_INJECTION64_PATH", "-uLD_PRELOAD"];

#[test]
fn a_running_job_gives_launches_and_waits() {
    let session = Session::new();
    let mut job = session.serve(&[&program("launches.c"), "serve"]);
    let agent = Agent::of(&session, &job, &[]);
    agent.wait_for(1, "no_shim");
    job.ask("untimed 30");
    let store = agent.stop();
    assert_eq!(
        store.profile("launches"),
        totals([(format!("{SERVED};untimed"), 30)])
    );
    assert_eq!(
        Vec::from_iter(store.profile("sync-wait").into_keys()),
        ["main;serve;launch_named;cuCtxSynchronize"]
    );
    assert!(!store.has_table("kernels"));
    assert_mentions(&store.read("report", &[]), &["durations need the shim"]);
    assert_eq!(job.finish().succeeded().stdout, "done\n");
}

#[test]
fn a_running_python_job_has_its_frames() {
    let session = Session::new();
    let mut job = session.serve(&[&python("3.11"), &script("serve.py")]);
    let agent = Agent::of(&session, &job, &[]);
    agent.wait_for(1, "no_shim");
    job.ask("first");
    job.ask("second");
    let store = agent.stop();
    let expected = by_traceback(&job.finish().succeeded().stdout);
    assert_eq!(stored_frames(&store, "untimed_launches"), expected);
}

#[test]
fn record_sees_every_variant_of_a_short_program_from_its_first_launch() {
    let launches = program("launches.c");
    let recording = Session::new().record(&[&WITHOUT_SHIM[..], &[&launches, "variants"]].concat());
    // The program may end before the probes that see its refused launch fail are attached.
    assert_eq!(
        recording.sql(
            "SELECT api, frames[-2].function, count(*), grid_x, grid_y, grid_z, block_x, block_y,
                 block_z, dynamic_shared_bytes
             FROM untimed_launches JOIN stacks USING (stack_id) WHERE grid_x > 0
             GROUP BY ALL ORDER BY 1"
        ),
        [
            "cuLaunchCooperativeKernel|cooperative|2|2|3|4|5|6|7|2048",
            "cuLaunchKernel|plain|3|2|3|4|5|6|7|2048",
            "cuLaunchKernelEx|extended|3|2|3|4|5|6|7|2048",
        ]
    );
    assert_mentions(&recording.run.stderr, &["shim"]);
}

#[test]
fn graph_launches_are_seen() {
    let graphs = program("graphs.c");
    let recording = Session::new().record(&[&WITHOUT_SHIM[..], &[&graphs, "split"]].concat());
    let query = "SELECT count(*) FROM untimed_launches WHERE api = 'cuGraphLaunch'";
    assert_eq!(recording.sql(query), ["25"]);
}

#[test]
fn a_launch_that_fails_or_is_only_captured_does_not_count() {
    let session = Session::new();
    let mut job = session.serve(&[&program("graphs.c"), "in_vain"]);
    let agent = Agent::of(&session, &job, &[]);
    agent.wait_for(1, "no_shim");
    // The second capture is of the thread's default stream.
    job.ask("");
    job.ask("");
    let query = "SELECT name, count(*) FROM untimed_launches GROUP BY 1";
    let ran = [
        ("[graph replay]", 2),
        ("before_joining", 2),
        ("apart", 2),
        ("after", 4),
    ];
    assert_eq!(agent.stop().sql_totals(query), totals(ran));
}

#[test]
fn no_launch_counts_twice_whether_or_not_the_shim_works() {
    let job = r#""$0" simple 10; CUDA_INJECTION64_PATH= "$0" simple 20
                 CUDA_SIM_FAIL=cuptiSubscribe "$0" simple 40"#;
    let recording = Session::new().record(&["sh", "-c", job, &program("launches.c")]);
    let sites = |stacks: std::collections::BTreeMap<String, u64>| {
        let site = |stack: &str| stack.split(";cuLaunchKernel").next().unwrap().to_owned();
        totals(stacks.iter().map(|(stack, &count)| (site(stack), count)))
    };
    assert_eq!(
        sites(recording.profile("launches")),
        sites(step_stacks("main;simple", 70, |_| 1))
    );
    assert_eq!(recording.sql("SELECT count(*) FROM kernels"), ["40"]);
}

#[test]
fn a_libcuda_that_could_not_be_foreseen_is_found_and_the_gap_is_stored() {
    let session = Session::new();
    session.copy_in(session.driver("libcuda.so.1"));
    let elsewhere = format!("LD_LIBRARY_PATH={}", session.path(""));
    let job = [&elsewhere, &program("launches.c"), "ticks", "300"];
    let recording = session.record(&[&WITHOUT_SHIM[..], &job].concat());
    let seen = recording.profile("launches")["main;ticks;cuLaunchKernel;tick"];
    assert!((1..=300).contains(&seen));
    assert_eq!(
        recording.sql("SELECT state FROM coverage GROUP BY 1 ORDER BY min(start)"),
        ["not_attached", "no_shim"]
    );
}

#[test]
fn record_attaches_to_a_live_job_and_leaves_it_running() {
    let session = Session::new();
    let mut job = session.serve(&[&program("launches.c"), "serve"]);
    let words = ["record", "-o", "recording", "--pid", &job.pid().to_string()];
    let mut record = Running::start(&mut session.gpufl(&words));
    record.wait_for_stderr("recording process");
    job.ask("live 15");
    record.signal(Signal::SIGINT);
    let recording = session.recording(record.wait().succeeded());
    assert_eq!(
        recording.profile("launches"),
        totals([(format!("{SERVED};live"), 15)])
    );
    job.ask("later 1");
}
