//! `gpufl agent`: finding jobs wherever they run, and coming and going under them.

use std::collections::BTreeSet;

use crate::faults::cupti_calls;
use crate::launches::step_stacks;
use crate::nvtx::annotated;
use crate::support::{Agent, Cgroup, Running, Session, program, run, totals, wait_until};

pub const SERVED: &str = "main;serve;launch_named;cuLaunchKernel";

#[test]
fn it_traces_a_running_job_while_it_runs_and_leaves_the_neighbour_alone() {
    let session = Session::new().with_installed_shim();
    let (log, neighbours_log) = (session.path("calls"), session.path("neighbour"));
    let serve = [&program("launches.c"), "serve"];
    let session = session.with("CUDA_SIM_LOG", &neighbours_log);
    let mut neighbour = session.serve(&serve);
    let session = session.with("CUDA_SIM_LOG", &log);
    let mut job = session.serve(&serve);
    job.ask("before 10");

    let agent = Agent::of(&session, &job, &[]);
    agent.wait_for(1, "traced");
    neighbour.ask("other 10");
    job.ask("during 25");
    // It is stopped at once, with the records still in CUPTI's buffers.
    let store = agent.stop();
    assert_eq!(
        store.profile("gpu-time"),
        totals([(format!("{SERVED};during"), 25_000)])
    );
    store.assert_nothing_lost();

    wait_until("the shim lets go of CUPTI", || {
        cupti_calls(&log).contains(&"cuptiFinalize".into())
    });
    job.ask("after 10");
    assert_eq!(job.finish().succeeded().stderr, "");
    assert_eq!(cupti_calls(&neighbours_log), [""; 0]);
}

#[test]
fn a_descendant_is_followed_after_its_parent_has_exited() {
    let session = Session::new().with_installed_shim();
    // The subshell is gone before the job starts, and the outer shell never uses the GPU.
    let script =
        r#"exec 3<&0; echo ready; read go; (sleep 0.2 && exec "$0" serve <&3 &); sleep 600"#;
    let mut job = session.serve(&["sh", "-c", script, &program("launches.c")]);
    let agent = Agent::of(&session, &job, &[]);
    job.send("go");
    job.expect("ready");
    agent.wait_for(1, "traced");
    job.ask("orphaned 7");
    let expected = totals([(format!("{SERVED};orphaned"), 7)]);
    assert_eq!(agent.stop().profile("launches"), expected);
}

#[test]
fn names_that_were_registered_before_it_came_are_known() {
    let session = Session::new().with_installed_shim();
    let mut job = session.serve(&[&annotated(), "serve"]);
    let agent = Agent::of(&session, &job, &[]);
    agent.wait_for(1, "traced");
    job.ask("");
    let paths = agent.stop().sql("SELECT range_path FROM kernels");
    assert_eq!(paths, ["ncclAllReduce@NCCL"]);
}

#[test]
fn a_cgroup_selects_old_and_new_jobs_and_labels_them() {
    let container = "0123456789abcdef".repeat(4);
    let session = Session::new().with_installed_shim();
    let cgroup = Cgroup::new(&format!("-docker-{container}.scope"))
        .expect("it needs version 2 of control groups, writable");
    let serve = [&program("launches.c"), "serve"];
    let mut outside = session.serve(&serve);
    let session = session
        .with("SLURM_JOB_ID", 77)
        .with("RANK", 0)
        .with("RUN", "a");
    let mut old = cgroup.serve(&session, &serve);
    let labels = ["--label", "team=vision", "--label-from-env", "run=RUN"];
    let agent = Agent::of_cgroup(&session, &cgroup, &labels);
    let session = session
        .with("RANK", 1)
        .with("KUBERNETES_SERVICE_HOST", "unused")
        .with("HOSTNAME", "trainer-1")
        .with("POD_NAMESPACE", "research");
    let mut new = cgroup.serve(&session, &serve);
    agent.wait_for(2, "traced");
    outside.ask("outside 1");
    old.ask("old 2");
    new.ask("new 3");
    assert_eq!(
        agent.stop().sql(
            "SELECT k.name, count(*), service_name, pod, namespace, job_id, rank, labels['team'],
                 labels['run'], container_id
             FROM kernels k JOIN processes USING (process_id) GROUP BY ALL ORDER BY 2"
        ),
        [
            format!("old|2|launches|null|null|77|0|vision|a|{container}"),
            format!("new|3|trainer|trainer-1|research|77|1|vision|a|{container}"),
        ]
    );
}

#[test]
fn twenty_restarts_under_graph_replay_are_exact_and_harmless() {
    let session = Session::new().with_installed_shim();
    let mut job = session.serve(&[&program("graphs.c"), "serve"]);
    for cycle in 1..=20 {
        let agent = Agent::of(&session, &job, &[]);
        agent.wait_for(1, "traced");
        if cycle % 2 == 1 {
            agent.crash();
            continue;
        }
        job.ask(&cycle.to_string());
        let store = agent.stop();
        let stack = "main;serve;replay;cuGraphLaunch;[graph];[capture not seen];gemm";
        let mut profile = store.profile("gpu-time");
        profile.retain(|stack, _| !stack.ends_with(";noise"));
        assert_eq!(profile, totals([(stack, cycle * 4000)]));
        // A clock that had shifted would show as one of these.
        let losses = store.losses();
        assert!(!losses.contains_key("start_before_launch"), "{losses:?}");
        assert!(!losses.contains_key("invalid_timestamp"), "{losses:?}");
    }
    job.ask("5");
    let job = job.finish().succeeded();
    assert_eq!((&*job.stdout, &*job.stderr), ("done\n", ""));
}

#[test]
fn two_agents_each_see_everything_and_one_may_leave() {
    let session = Session::new().with_installed_shim();
    let mut job = session.serve(&[&program("launches.c"), "serve"]);
    let [first, second] = [(); 2].map(|()| Agent::of(&session, &job, &[]));
    first.wait_for(1, "traced");
    second.wait_for(1, "traced");
    job.ask("both 10");
    assert_eq!(first.stop().kernel_counts(), totals([("both", 10)]));
    job.ask("one 20");
    assert_eq!(
        second.stop().profile("launches"),
        totals([
            (format!("{SERVED};both"), 10),
            (format!("{SERVED};one"), 20)
        ])
    );
}

#[test]
fn many_processes_come_and_go_with_exact_counts_and_leave_nothing_behind() {
    let session = Session::new().with_installed_shim();
    let agent = Agent::of_new_host(&session, &[]);
    let launches = program("launches.c");
    let shell = |script| run(&mut agent.on_host(&session, &["sh", "-ec", script, &launches]));
    let entries = || agent.metric("agent_map_entries");
    let memory = || agent.metric("agent_resident_memory_bytes");
    let (entries_at_start, files_at_start) = (entries(), agent.open_files());

    let start = |_| Running::start(&mut agent.on_host(&session, &[&launches, "serve"]));
    let mut jobs = Vec::from_iter((0..50).map(start));
    jobs.iter_mut().for_each(|job| job.expect("ready"));
    jobs.iter_mut().for_each(|job| job.send("together 40"));
    agent.wait_for(50, "traced");
    wait_until("its maps are in use", || entries() > entries_at_start);
    jobs.into_iter()
        .for_each(|job| drop(job.finish().succeeded()));

    let short_lived = r#"for i in $(seq 500); do "$0" simple 2; done"#;
    let after_a_round = || {
        shell(short_lived).succeeded();
        agent.wait_for(0, "traced");
        wait_until("its maps are emptied", || entries() <= entries_at_start);
        wait_until("the jobs' files are closed", || {
            let files = agent.open_files();
            // A cache of debug files may stay, if it holds each once.
            let cached = BTreeSet::from_iter(files.iter().filter(|file| file.ends_with(".debug")));
            files.len() <= files_at_start.len() + cached.len()
        });
        memory()
    };
    // The first round also fills buffers that are kept. 500 processes may not add 40 KB each.
    let (first, second) = (after_a_round(), after_a_round());
    assert!(second < first + 20e6, "{first} bytes, then {second}");

    let store = agent.stop();
    let mut expected = step_stacks("main;simple", 1000 * 2, |_| 1);
    expected.insert(format!("{SERVED};together"), 50 * 40);
    assert_eq!(store.profile("launches"), expected);
    let processes = store.sql("SELECT count(DISTINCT process_id) FROM kernels");
    assert_eq!(processes, ["1050"]);
    store.assert_nothing_lost();
}

/// Runs a copy of a program, the driver and the shim from an overlay that only the job can see, in
/// a PID namespace of its own. Outside, the same path holds another program.
const CONTAINER: &str = r#"
    cd "$1"; mkdir -p lower layers root
    cp "$2" lower/job; cp "$3" root/job; cp "$LD_LIBRARY_PATH"/lib* "$CUDA_INJECTION64_PATH" lower
    export LD_LIBRARY_PATH=$PWD/root GPUFL_CUPTI_PATH=$PWD/root
    export CUDA_INJECTION64_PATH=$PWD/root/${CUDA_INJECTION64_PATH##*/}
    unset LD_PRELOAD NVTX_INJECTION64_PATH
    exec unshare --pid --kill-child --mount-proc sh -ec '
        mount -t tmpfs tmpfs layers; mkdir layers/upper layers/work
        mount -t overlay overlay -o lowerdir=lower,upperdir=layers/upper,workdir=layers/work root
        exec root/job serve'"#;

#[test]
fn a_job_in_a_container_has_the_right_process_and_symbols() {
    for nested in [false, true] {
        let session = Session::new().with_installed_shim();
        let (here, job, other) = (session.path(""), program("launches.c"), program("memory.c"));
        let container = ["sh", "-ec", CONTAINER, "sh", &here, &job, &other];
        let (agent, mut job) = if nested {
            let agent = Agent::of_new_host(&session, &[]);
            let mut job = Running::start(&mut agent.on_host(&session, &container));
            job.expect("ready");
            (agent, job)
        } else {
            let job = session.serve(&container);
            (Agent::of(&session, &job, &[]), job)
        };
        agent.wait_for(1, "traced");
        job.ask("contained 12");
        let store = agent.stop();
        let expected = totals([(format!("{SERVED};contained"), 12)]);
        assert_eq!(store.profile("launches"), expected);
        // The job calls itself 1. The store has the pid that the agent sees.
        let query = "SELECT DISTINCT p.name, k.pid > 1, k.tid = k.pid
                     FROM kernels k JOIN processes p USING (process_id)";
        assert_eq!(store.sql(query), ["job|true|true"]);
    }
}

#[test]
fn files_that_were_replaced_before_it_came_still_give_symbols() {
    let session = Session::new().with_installed_shim();
    let copy = session.copy_in(program("launches.c"));
    let mut job = session.serve(&[&copy, "serve"]);
    std::fs::rename(session.copy_in(program("memory.c")), copy).unwrap();
    std::fs::remove_file(session.variable("CUDA_INJECTION64_PATH")).unwrap();
    let session = session.without("LD_PRELOAD");
    let agent = Agent::of(&session, &job, &[]);
    agent.wait_for(1, "traced");
    job.ask("survivor 3");
    let expected = totals([(format!("{SERVED};survivor"), 3)]);
    assert_eq!(agent.stop().profile("launches"), expected);
}

#[test]
fn a_name_selects_processes() {
    let session = Session::new().with_installed_shim();
    let agent = Agent::of_new_host(&session, &["--name", "^launch"]);
    let start = |source| Running::start(&mut agent.on_host(&session, &[&program(source), "serve"]));
    let (mut other, mut chosen) = (start("graphs.c"), start("launches.c"));
    other.expect("ready");
    chosen.expect("ready");
    agent.wait_for(1, "traced");
    other.ask("4");
    chosen.ask("chosen 4");
    assert_eq!(agent.stop().kernel_counts(), totals([("chosen", 4)]));
}

#[test]
fn cpu_time_is_sampled_in_gpu_processes_and_on_request_in_all() {
    let session = Session::new();
    let job = r#""$0" loads; awk 'BEGIN { for (i = 0; i < 1e7; i++) n += i }'"#;
    let job = ["sh", "-c", job, &program("launches.c")];
    for (flags, others) in [(&[][..], false), (&["--all-processes"], true)] {
        let recording = session.record_with(flags, &job);
        let profile = recording.profile("cpu-time");
        let busiest = profile
            .iter()
            .filter(|(stack, _)| stack.starts_with("main;loads"));
        let (stack, _) = busiest.max_by_key(|&(_, ns)| ns).unwrap();
        assert_eq!(stack, "main;loads;decode");
        let folded = recording.folded(&["--type", "cpu-time"]);
        let has_awk = folded.keys().any(|stack| stack.starts_with("awk"));
        assert_eq!(has_awk, others);
    }
}
