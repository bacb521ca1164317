//! `agent --max-overhead`: what is thinned, and that the estimates are right.
//!
//! The governor draws at random, so each bound is several standard deviations wide.

use std::collections::BTreeMap;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::faults::count_calls;
use crate::support::{
    Agent, Recording, Running, Session, assert_mentions, program, run, session, wait_until,
};

/// Each site of `periodic.c`, and its GPU nanoseconds in a step.
const STEP: [(&str, u64); 5] = [
    ("often;cuLaunchKernel;shared", 9000),
    ("seldom;cuLaunchKernel;shared", 3000),
    ("slow;cuLaunchKernel;shared", 8000),
    ("apart;cuLaunchKernel;other", 3000),
    (
        "replay;cuGraphLaunch;[graph];main;serve;capture;captured;cuLaunchKernel;other",
        2000,
    ),
];
const OLD_CUPTI: &str = "130000";

struct Periodic {
    job: Running,
    steps: u64,
    rounds: u64,
}

impl Periodic {
    fn start(session: &Session) -> Self {
        Self {
            job: session.serve(&[&program("periodic.c"), "serve"]),
            steps: 0,
            rounds: 0,
        }
    }

    fn take(&mut self, steps: u64) {
        self.job.ask(&format!("{steps} 10000"));
        self.steps += steps;
        self.rounds += 1;
    }

    fn take_until(&mut self, what: &str, holds: impl Fn() -> bool) {
        wait_until(what, || {
            self.take(1000);
            holds()
        });
    }

    /// Each site's GPU time in the store, over what it really was.
    fn ratios(&self, store: &Recording) -> BTreeMap<&'static str, f64> {
        let profile = store.profile("gpu-time");
        let stored = |site| {
            let stack = format!("main;serve;{site}");
            let is_site = |line: &String| line.replace(";[estimated]", "") == stack;
            let lines = profile.iter().filter(|(line, _)| is_site(line));
            lines.map(|(_, ns)| ns).sum::<u64>()
        };
        STEP.map(|(site, ns)| (site, stored(site) as f64 / (ns * self.steps) as f64))
            .into()
    }
}

#[track_caller]
fn assert_near_one(ratios: &BTreeMap<&str, f64>, tolerance: f64) {
    let is_near = |ratio: &f64| (ratio - 1.0).abs() <= tolerance;
    assert!(ratios.values().all(is_near), "{ratios:#?}");
}

#[test]
fn windows_give_each_site_of_a_periodic_job_its_time() {
    let session = (session!().with_installed_shim()).with("GPUFL_SHIM_DEBUG", "1");
    let mut job = Periodic::start(&session);
    let agent = Agent::of(&session, &job.job, &["--max-overhead", "5%"]);
    agent.wait_for(1, "traced");
    job.take_until("it is sampled", || {
        agent.metric("processes{state=\"sampled\"}") == 1.0
    });
    for _ in 0..10 {
        job.take(4000);
    }
    assert!(agent.metric("gpu_time_estimated_seconds_total") > 0.0);
    let store = agent.stop();

    assert_near_one(&job.ratios(&store), 0.15);
    store.assert_nothing_lost();
    let thinned = store.sql("SELECT sum(weight) > 1.5 * count(*) FROM kernels");
    assert_eq!(thinned, ["true"]);
    let states = store.sql_totals("SELECT state, sum(duration_ns) FROM coverage GROUP BY 1");
    let report = store.report();
    let device = |figure: &str| report["devices"][0][figure].as_u64().unwrap();
    // What lies between windows is unobserved, and not idle.
    assert!(device("idle_ns") <= states["traced"] + states["window"]);
    assert!(device("unobserved_ns") > 0 && states["window"] < states["sampled"]);
    assert_eq!(report["devices"][0]["estimated"], true);
    let words = ["estimates", "only windows", "also while it is off"];
    assert_mentions(&store.read("report", &[]), &words);
    assert_mentions(&store.run.stderr, &["--max-overhead cannot be held"]);
    assert_mentions(&job.job.finish().stderr, &["period: Some(16)"]);
}

#[test]
fn windows_lose_no_kernel_to_the_pc_sampler() {
    let session = session!().with_installed_shim();
    let log = session.path("calls");
    let session = session.with("CUDA_SIM_LOG", &log);
    let count = |name| count_calls(&log, name);
    let mut job = Periodic::start(&session);
    let flags = "--max-overhead 5% --pc-sampling --pc-sampling-interval 500ms";
    let agent = Agent::of(&session, &job.job, &Vec::from_iter(flags.split(' ')));
    agent.wait_for(1, "traced");
    job.take_until("records go off", || count("cuptiActivityDisable") > 0);
    let before = count("cuptiPCSamplingDisable");
    job.take_until("four samplers have been and gone", || {
        count("cuptiPCSamplingDisable") > before + 3
    });
    let before = count("cuptiActivityDisable");
    job.take_until("records go off again", || {
        count("cuptiActivityDisable") > before
    });
    let store = agent.stop();

    store.assert_nothing_lost();
    let refusals = store.sql("SELECT count(*) FROM coverage WHERE detail LIKE '% gave %'");
    assert_eq!(refusals, ["0"]);
    assert!(!store.profile("stalls").is_empty());
    job.job.finish().succeeded();
}

#[test]
fn an_old_cupti_stays_on_while_stacks_are_thinned_and_the_excess_is_told() {
    let session = session!()
        .with_installed_shim()
        .with("CUDA_SIM_CUPTI_VERSION", OLD_CUPTI);
    let log = session.path("calls");
    let session = session.with("CUDA_SIM_LOG", &log);
    let mut job = Periodic::start(&session);
    let agent = Agent::of(&session, &job.job, &["--max-overhead", "0.5%"]);
    agent.wait_for(1, "traced");
    job.take_until("the budget fails", || agent.metric("over_budget") == 1.0);
    for _ in 0..5 {
        job.take(6000);
    }
    assert_eq!(count_calls(&log, "cuptiActivityDisable"), 0);
    let store = agent.stop();

    let ratios = job.ratios(&store);
    assert_near_one(&ratios, 0.15);
    // Its duration tells this caller from the others, and a replay is never thinned.
    assert_near_one(&[(STEP[2].0, ratios[STEP[2].0])].into(), 0.02);
    assert_eq!(ratios[STEP[4].0], 1.0);
    assert_eq!(store.kernel_counts()["shared"], 13 * job.steps);
    store.assert_nothing_lost();
    let by = |name| {
        store.sql_totals(&format!(
            "SELECT attribution, count(*) FROM kernels WHERE name = '{name}' GROUP BY 1"
        ))
    };
    assert!(by("shared")["inferred"] > by("shared")["exact"]);
    assert_eq!(by("rare"), [("exact".into(), job.rounds)].into());
    let borrowed =
        "SELECT count(launched) + count(tid) FROM kernels WHERE attribution = 'inferred'";
    assert_eq!(store.sql(borrowed), ["0"]);
    assert_mentions(&store.run.stderr, &["--max-overhead cannot be held"]);
    assert_mentions(&store.read("report", &[]), &["CUDA 13.0 update 1"]);
}

#[test]
fn a_job_whose_queue_is_deep_stays_exact() {
    let session = session!().with_installed_shim();
    let mut job = session.serve(&[&program("periodic.c"), "queued"]);
    let agent = Agent::of(&session, &job, &["--max-overhead", "2%"]);
    agent.wait_for(1, "traced");
    job.ask("30");
    assert!(agent.metric("overhead_ratio") > 0.0);
    let rows = "SELECT attribution, weight, count(*) FROM kernels GROUP BY ALL";
    assert_eq!(agent.stop().sql(rows), ["exact|1.0|30000"]);
}

#[test]
fn no_switch_lets_a_later_replay_stretch_a_kernel() {
    let session = session!().with_installed_shim();
    let mut job = session.serve(&[&program("periodic.c"), "replays"]);
    let agent = Agent::of(&session, &job, &["--max-overhead", "2.5%"]);
    wait_until("it is sampled", || {
        job.ask("10");
        agent.metric("processes{state=\"sampled\"}") == 1.0
    });
    job.ask("100");
    let stretched = "SELECT count(*) FROM kernels WHERE duration_ns != 8000";
    let store = agent.stop();
    assert_eq!(store.sql(stretched), ["0"]);
    store.assert_nothing_lost();

    // A pause cannot wait, so it gives up the times that were overwritten.
    let agent = Agent::of(&session, &job, &[]);
    agent.wait_for(1, "traced");
    job.send("100");
    wait_until("replays are under way", || {
        agent.metric("launches_total") > 0.0
    });
    crate::handover::tell(&session, &["pause"], &job);
    job.expect("ok");
    assert_eq!(agent.stop().sql(stretched), ["0"]);
}

#[test]
fn record_is_exact_beside_an_agent_that_thins() {
    let session = session!().with_installed_shim();
    let mut job = Periodic::start(&session);
    let agent = Agent::of(&session, &job.job, &["--max-overhead", "1%"]);
    let is = |state: &str| agent.metric(&format!("processes{{state=\"{state}\"}}")) == 1.0;
    job.take_until("it is sampled", || is("sampled"));

    let (pid, path) = (job.job.pid().to_string(), session.path("exact"));
    let mut record = Running::start(&mut session.gpufl(&["record", "-o", &path, "--pid", &pid]));
    record.wait_for_stderr("recording process");
    // The job goes on, since an idle one would be exact anyway.
    job.take_until("it is exact", || is("traced"));
    job.take(10_000);
    kill(Pid::from_raw(record.pid() as i32), Signal::SIGINT).unwrap();
    let recording = Recording::take(&path, record.wait().succeeded());
    let last = "SELECT attribution, weight, count(*) FROM \
                (FROM kernels ORDER BY start DESC LIMIT 190001) GROUP BY ALL";
    assert_eq!(recording.sql(last), ["exact|1.0|190001"]);
    job.take_until("it is sampled again", || is("sampled"));
}

#[test]
fn probes_on_libcuda_are_thinned_too() {
    let session = session!();
    let mut job = Periodic::start(&session);
    let agent = Agent::of(&session, &job.job, &["--max-overhead", "0.5%"]);
    wait_until("its launches are seen", || {
        job.take(1);
        agent.metric("launches_total") > 0.0
    });
    job.take(20_000);
    let sums = agent.stop().sql_totals(
        "SELECT name, sum(weight)::BIGINT FROM untimed_launches GROUP BY 1 \
         UNION ALL SELECT 'rows', count(*) FROM untimed_launches",
    );
    let ratio = sums["shared"] as f64 / (13 * job.steps) as f64;
    assert_near_one(&[("shared", ratio)].into(), 0.15);
    assert!(sums["rows"] < 15 * job.steps, "{sums:?}");
}

#[test]
fn a_bad_budget_is_refused() {
    let session = Session::new();
    let check = ["agent", "--store", "unused", "--check", "--max-overhead"];
    let refused = run(&mut session.gpufl(&[&check[..], &["0.02"]].concat()));
    assert_mentions(&refused.stderr, &["0.01% to 100%, or off"]);
    run(&mut session.gpufl(&[&check[..], &["off"]].concat())).succeeded();
}
