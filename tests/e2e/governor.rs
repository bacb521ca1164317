//! `agent --max-overhead`: when a job is traced in windows, and that the estimates are right.
//!
//! A window is a sample of a job on a busy machine, so each bound is wide.

use std::collections::BTreeMap;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::faults::count_calls;
use crate::handover::tell;
use crate::sessions::{
    CUPTI_12_0, CUPTI_12_8, CUPTI_13, debugged, is_tracing, sessions_ended, wait_for_sessions,
};
use crate::support::{
    Agent, Recording, Running, Session, assert_mentions, program, run, totals, wait_until,
};

/// Each site of `periodic.c`, and its GPU nanoseconds in a step.
const STEP: [(&str, u64); 5] = [
    ("often;cuLaunchKernel;shared", 9000),
    ("seldom;cuLaunchKernel;shared", 3000),
    ("slow;cuLaunchKernel;shared", 8000),
    ("apart;cuLaunchKernel;other", 3000),
    ("replay;cuGraphLaunch", 2000),
];
/// What the shim says when it stops tracing exactly.
pub const WINDOWS: &str = "only windows of calls are traced, and weighted";

struct Periodic {
    job: Running,
    steps: u64,
}

impl Periodic {
    fn start(session: &Session) -> Self {
        Self {
            job: session.serve(&[&program("periodic.c"), "serve", "sleep"]),
            steps: 0,
        }
    }

    fn take(&mut self, steps: u64) {
        self.job.ask(&format!("{steps} 50000"));
        self.steps += steps;
    }

    fn take_until(&mut self, what: &str, holds: impl Fn(&Running) -> bool) {
        wait_until(what, || {
            self.take(200);
            holds(&self.job)
        });
    }

    /// Each site's GPU time in the store, over what it really was.
    fn ratios(&self, store: &Recording) -> BTreeMap<&'static str, f64> {
        let profile = store.profile("gpu-time");
        let stored = |site| {
            let stack = format!("main;serve;{site}");
            let is_site = |line: &String| line.replace(";[estimated]", "").starts_with(&stack);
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

fn is_in(agent: &Agent, state: &str) -> bool {
    agent.metric(&format!("processes{{state=\"{state}\"}}")) == 1.0
}

/// A session in which each launch that is traced takes this much longer.
fn with_slow_tracing(session: Session, nanoseconds: u64) -> Session {
    debugged(session).with("CUDA_SIM_TRACING_NS", nanoseconds)
}

#[test]
fn windows_give_each_site_of_a_periodic_job_its_time() {
    let session = with_slow_tracing(Session::new(), 20_000);
    let mut job = Periodic::start(&session);
    let agent = Agent::of(&session, &job.job, &["--max-overhead", "10%"]);
    agent.wait_for(1, "traced");
    job.take_until("it is sampled", |_| is_in(&agent, "sampled"));
    for window in 1..=16 {
        job.take_until("a window ends", |job| sessions_ended(job) > window);
    }
    assert!(agent.metric("gpu_time_estimated_seconds_total") > 0.0);
    assert!(agent.metric("overhead_ratio") > 0.0);
    let counted_ns = agent.metric("gpu_time_seconds_total") * 1e9;
    let store = agent.stop();

    let mut ratios = job.ratios(&store);
    let true_ns = STEP.iter().map(|(_, ns)| ns * job.steps).sum::<u64>();
    ratios.insert("/metrics", counted_ns / true_ns as f64);
    assert_near_one(&ratios, 0.35);
    ratios.remove("/metrics");
    // The machine's load moves all sites alike, so their shares are much closer.
    let mean = ratios.values().sum::<f64>() / ratios.len() as f64;
    let shares = ratios.iter().map(|(&site, ratio)| (site, ratio / mean));
    assert_near_one(&shares.collect(), 0.1);
    store.assert_nothing_lost();
    let weighted = store.sql("SELECT sum(weight) > 1.5 * count(*) FROM kernels");
    assert_eq!(weighted, ["true"]);
    let states = store.sql_totals("SELECT state, sum(duration_ns) FROM coverage GROUP BY 1");
    let report = store.report();
    let device = |figure: &str| report["devices"][0][figure].as_u64().unwrap();
    // What lies between windows is unobserved, and not idle.
    assert!(device("idle_ns") <= states["traced"] + states["window"]);
    assert!(device("unobserved_ns") > 0 && states["window"] < states["sampled"]);
    assert_eq!(report["devices"][0]["estimated"], true);
    assert_mentions(&store.read("report", &[]), &["estimates", "only windows"]);
    assert_mentions(&job.job.finish().succeeded().stderr, &[WINDOWS]);
}

#[test]
fn a_thread_that_tracing_slows_is_corrected_and_those_that_keep_their_pace_are_not() {
    // This halves the eager thread's launches. One factor for all would be off by a third or more.
    let session = with_slow_tracing(Session::new(), 60_000);
    let mut job = session.serve(&[&program("periodic.c"), "paces"]);
    let agent = Agent::of(&session, &job, &["--max-overhead", "16%"]);
    agent.wait_for(1, "traced");
    job.send("");
    wait_for_sessions(&mut job, 21, |_| ());
    let counts = job.finish().succeeded().stdout;
    let store = agent.stop();

    // The launches of the exact start are left out on both sides.
    let sum = |rows| {
        store.sql_totals(&format!(
            "SELECT name, sum(weight)::BIGINT FROM kernels WHERE {rows} GROUP BY 1"
        ))
    };
    let (exact, estimated) = (sum("weight = 1"), sum("weight > 1"));
    let launched = ["eager", "steady", "brief"].into_iter();
    let ratios = launched
        .zip(counts.split_whitespace())
        .map(|(name, count)| {
            let rest = count.parse::<u64>().unwrap() - exact[name];
            (name, estimated[name] as f64 / rest as f64)
        });
    assert_near_one(&ratios.collect(), 0.25);
}

#[test]
fn a_job_that_ends_just_after_a_window_is_not_counted_past_its_end() {
    let session = with_slow_tracing(Session::new(), 20_000);
    let mut job = session.serve(&[&program("periodic.c"), "paces"]);
    let agent = Agent::of(&session, &job, &["--max-overhead", "2%"]);
    agent.wait_for(1, "traced");
    job.send("");
    wait_for_sessions(&mut job, 2, |_| ());
    let said = job.finish().succeeded().stderr;
    let store = agent.stop();

    // One window's count depends on the machine's load. The time that it stands for does not.
    let (_, span) = said.split_once("the window stands for ").unwrap();
    let (from, until) = span.lines().next().unwrap().split_once(" to ").unwrap();
    let [from, until] = [from, until].map(|ns| ns.parse::<u64>().unwrap());
    // The trial before the window counts as it is, for the start of that time.
    let first = "SELECT 'start', epoch_ns(min(start)) FROM extrapolations WHERE duration_ns > 0";
    let trial = store.sql_totals(first)["start"] - from;
    let lasted = store.sql_totals("SELECT state, sum(duration_ns) FROM coverage GROUP BY 1");
    let share = (lasted["sampled"] - trial) as f64 / (until - from - trial) as f64;
    assert!(share < 0.95, "it did not end early: {share}");
    let stored = store.sql_totals(
        "SELECT launched >= (SELECT min(window_start) FROM extrapolations), sum(weight)::BIGINT
         FROM kernels GROUP BY 1",
    );
    let expected = stored["false"] as f64 + share * stored["true"] as f64;
    let reported = || store.profile("launches").values().sum::<u64>() as f64 / expected;
    let from_events = reported();
    std::fs::remove_dir_all(format!("{}/kernels", store.path)).unwrap();
    // Back ends get the aggregates as they are.
    let sent = "SELECT 'all', sum(value)::BIGINT FROM aggregates WHERE profile_type = 'launches'";
    let sent = store.sql_totals(sent)["all"] as f64 / expected;
    let ratios = [
        ("events", from_events),
        ("aggregates", reported()),
        ("sent", sent),
    ];
    assert_near_one(&ratios.into(), 0.02);
}

#[test]
fn a_jobs_first_window_is_corrected_too() {
    // This leaves the eager thread a tenth of its launches. The steady one falls behind too, and
    // catches up in bursts. Only the brief ones keep their pace.
    let session = with_slow_tracing(Session::new(), 1_000_000);
    let mut job = session.serve(&[&program("periodic.c"), "paces"]);
    let agent = Agent::of(&session, &job, &["--max-overhead", "4%"]);
    agent.wait_for(1, "traced");
    job.send("");
    wait_for_sessions(&mut job, 2, |_| ());
    job.finish().succeeded();
    let store = agent.stop();

    let mean = "SELECT name, avg(weight)::BIGINT FROM kernels WHERE weight > 2 GROUP BY 1";
    let weights = store.sql_totals(mean);
    assert!(weights["eager"] > 2 * weights["brief"], "{weights:?}");
}

#[test]
fn every_cupti_has_windows_in_which_graphs_keep_their_times_and_capture_lines() {
    for version in [CUPTI_13, CUPTI_12_8, CUPTI_12_0] {
        let session = debugged(Session::new()).with_cupti(version);
        let log = session.path("calls");
        let session = session.with("CUDA_SIM_LOG", &log);
        let mut job = session.serve(&[&program("periodic.c"), "replays"]);
        let agent = Agent::of(&session, &job, &["--max-overhead", "5%"]);
        agent.wait_for(1, "traced");
        wait_for_sessions(&mut job, 4, |job| job.ask("3"));
        let store = agent.stop();
        assert_mentions(&job.finish().succeeded().stderr, &[WINDOWS]);

        // An old CUPTI would break the graph as it left.
        let has_left = count_calls(&log, "cuptiFinalize") > 0;
        assert_eq!(has_left, version != CUPTI_12_0, "{version}");
        store.assert_nothing_lost();
        let rows = "SELECT DISTINCT duration_ns, weight > 1 FROM kernels ORDER BY 2";
        assert_eq!(store.sql(rows), ["8000|false", "8000|true"], "{version}");
        let launches = store.profile("launches").into_iter();
        let launches = totals(launches.map(|(stack, n)| (stack.replace(";[estimated]", ""), n)));
        let site = |name| {
            let graph = "main;replays;replay;cuGraphLaunch;[graph];main;replays;capture";
            format!("{graph};{name};cuLaunchKernel;shared")
        };
        let sites = [site("narrow"), site("wide")];
        assert!(launches.keys().eq(&sites), "{version}: {launches:?}");
        // The last windows' weights are corrected by a fraction, so each sum is rounded.
        let error = launches[&sites[1]].abs_diff(3 * launches[&sites[0]]);
        assert!(error <= 4, "{version}: {launches:?}");
        assert_eq!(store.sql("SELECT count(*) % 40 FROM kernels"), ["0"]);
    }
}

#[test]
fn windows_lose_no_kernel_to_the_pc_sampler() {
    let session = with_slow_tracing(Session::new(), 20_000);
    let log = session.path("calls");
    let session = session.with("CUDA_SIM_LOG", &log);
    let samplers = || count_calls(&log, "cuptiPCSamplingDisable");
    let mut job = Periodic::start(&session);
    let flags = "--max-overhead 10% --pc-sampling --pc-sampling-interval 500ms";
    let agent = Agent::of(&session, &job.job, &Vec::from_iter(flags.split(' ')));
    agent.wait_for(1, "traced");
    job.take_until("it is sampled", |job| sessions_ended(job) > 0);
    let before = samplers();
    job.take_until("four samplers have been and gone", |_| {
        samplers() > before + 3
    });
    let before = sessions_ended(&job.job);
    job.take_until("another window ends", |job| sessions_ended(job) > before);
    let store = agent.stop();

    store.assert_nothing_lost();
    let refusals = store.sql("SELECT count(*) FROM coverage WHERE detail LIKE '% gave %'");
    assert_eq!(refusals, ["0"]);
    assert!(!store.profile("stalls").is_empty());
    job.job.finish().succeeded();
}

#[test]
fn by_default_a_quiet_job_is_exact_and_a_busy_one_has_windows() {
    let session = debugged(Session::new());
    let log = session.path("calls");
    let session = session.with("CUDA_SIM_LOG", &log);
    let mut job = session.serve(&[&program("launches.c"), "serve"]);
    let agent = Agent::with_default_budget(&session, &job);
    agent.wait_for(1, "traced");
    for _ in 0..4 {
        job.ask("quiet 5");
        let before = count_calls(&log, "cuptiActivityFlushAll");
        wait_until("the shim flushes", || {
            count_calls(&log, "cuptiActivityFlushAll") > before
        });
    }
    assert_eq!(sessions_ended(&job), 0);
    wait_until("it is sampled", || {
        job.ask("busy 5000");
        is_in(&agent, "sampled")
    });
    let quiet =
        "SELECT attribution, weight, count(*) FROM kernels WHERE name = 'quiet' GROUP BY ALL";
    assert_eq!(agent.stop().sql(quiet), ["exact|1.0|20"]);
}

#[test]
fn a_job_that_calms_down_is_exact_again() {
    let session = with_slow_tracing(Session::new(), 20_000);
    let mut job = session.serve(&[&program("launches.c"), "serve"]);
    let agent = Agent::of(&session, &job, &["--max-overhead", "10%"]);
    wait_until("it is sampled", || {
        job.ask("busy 2000");
        is_in(&agent, "sampled")
    });
    agent.wait_for(1, "traced");
    job.ask("calm 7");
    let calm = "SELECT attribution, weight, count(*) FROM kernels WHERE name = 'calm' GROUP BY ALL";
    assert_eq!(agent.stop().sql(calm), ["exact|1.0|7"]);
}

#[test]
fn a_job_that_has_had_many_sessions_gets_no_more_at_once_unless_it_is_recorded() {
    let session = debugged(Session::new());
    let mut job = session.serve(&[&program("launches.c"), "serve"]);
    let agent = Agent::with_default_budget(&session, &job);
    for number in 1..=40 {
        wait_until("it traces", || is_tracing(&job, number));
        job.ask("early 1");
        tell(&session, &["pause"], &job);
        tell(&session, &["resume"], &job);
    }
    job.wait_for_stderr("tracing has started too often");
    agent.wait_for(1, "idle");
    job.ask("unseen 1");
    assert_eq!(job.stderr().matches("session opened").count(), 40);

    let exact = Agent::of(&session, &job, &["--max-overhead", "off"]);
    exact.wait_for(1, "traced");
    job.ask("late 1");
    drop(exact);
    let kernels = agent
        .stop()
        .sql_totals("SELECT name, count(*) FROM kernels GROUP BY 1");
    assert_eq!(kernels, totals([("early", 40), ("late", 1)]));
}

#[test]
fn a_second_agent_does_not_wait_for_a_window_that_is_far_off() {
    let session = with_slow_tracing(Session::new(), 20_000);
    let mut job = Periodic::start(&session);
    let rare = ["--max-overhead", "0.01%"];
    let first = Agent::of(&session, &job.job, &rare);
    job.take_until("it is sampled", |_| is_in(&first, "sampled"));
    let ended = sessions_ended(&job.job);
    let second = Agent::of(&session, &job.job, &rare);
    job.take_until("it starts again", |job| sessions_ended(job) > ended);
    assert_eq!(
        second.stop().sql("SELECT count(*) > 0 FROM kernels"),
        ["true"]
    );
}

#[test]
fn the_last_window_does_not_stand_for_a_time_in_which_the_next_cannot_begin() {
    let session = with_slow_tracing(Session::new(), 20_000);
    let mut job = session.serve(&[&program("sessions.c"), "steps"]);
    let agent = Agent::of(&session, &job, &["--max-overhead", "2%"]);
    wait_for_sessions(&mut job, 2, |job| job.ask("short 200"));
    job.ask("begin 1");
    let export = [
        "export",
        agent.store(),
        "--format=ndjson",
        "--table=extrapolations",
    ];
    wait_until("the window stands for no more", || {
        job.ask("add 1");
        run(&mut session.gpufl(&export))
            .stdout
            .contains(r#""is_last":true"#)
    });
}

#[test]
fn record_is_exact_beside_an_agent_that_uses_windows() {
    let session = with_slow_tracing(Session::new(), 20_000);
    let mut job = Periodic::start(&session);
    let agent = Agent::of(&session, &job.job, &["--max-overhead", "1%"]);
    job.take_until("it is sampled", |_| is_in(&agent, "sampled"));

    let (pid, path) = (job.job.pid().to_string(), session.path("exact"));
    let mut record = Running::start(&mut session.gpufl(&["record", "-o", &path, "--pid", &pid]));
    record.wait_for_stderr("recording process");
    // The job goes on, since an idle one would be exact anyway.
    job.take_until("it is exact", |_| is_in(&agent, "traced"));
    job.take(2000);
    kill(Pid::from_raw(record.pid() as i32), Signal::SIGINT).unwrap();
    let recording = Recording::take(&path, record.wait().succeeded());
    let last = "SELECT attribution, weight, count(*) FROM \
                (FROM kernels ORDER BY start DESC LIMIT 38001) GROUP BY ALL";
    assert_eq!(recording.sql(last), ["exact|1.0|38001"]);
    job.take_until("it is sampled again", |_| is_in(&agent, "sampled"));
}

#[test]
fn probes_on_libcuda_are_weighted_too() {
    let session = Session::new();
    let mut job = session.serve(&[&program("periodic.c"), "serve"]);
    let agent = Agent::of(&session, &job, &["--max-overhead", "0.5%"]);
    let mut steps = 20_000;
    wait_until("its launches are seen", || {
        job.ask("1 10000");
        steps += 1;
        agent.metric("launches_total") > 0.0
    });
    job.ask("20000 10000");
    let sums = agent.stop().sql_totals(
        "SELECT name, sum(weight)::BIGINT FROM untimed_launches GROUP BY 1 \
         UNION ALL SELECT 'rows', count(*) FROM untimed_launches",
    );
    let ratio = sums["shared"] as f64 / (13 * steps) as f64;
    assert_near_one(&[("shared", ratio)].into(), 0.15);
    assert!(sums["rows"] < 15 * steps, "{sums:?}");
}

#[test]
fn a_bad_budget_is_refused() {
    let session = Session::new();
    let check = ["agent", "--store", "unused", "--check", "--max-overhead"];
    let refused = run(&mut session.gpufl(&[&check[..], &["0.02"]].concat()));
    assert_mentions(&refused.stderr, &["0.01% to 100%, or off"]);
    run(&mut session.gpufl(&[&check[..], &["off"]].concat())).succeeded();
}
