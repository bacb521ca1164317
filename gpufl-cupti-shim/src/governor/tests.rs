//! The governor against made-up jobs, whose true cost and true calls are known.

use gpufl_abi::mix;

use super::pace::Pace;
use super::*;
use crate::new_map;

const BUDGET: f64 = 0.01;
const START_NS: u64 = 1_798_000_000 * SECOND;
const STALL_NS: u64 = 15 * MILLISECOND;
const MARGIN_NS: u64 = 20 * MILLISECOND;

/// One kind of thread in a job.
#[derive(Clone, Copy)]
struct Worker {
    calls_a_second: f64,
    /// Its untraced pace over its traced one.
    slowdown: f64,
    /// Whether each window meets a new thread.
    is_short_lived: bool,
}

const BUSY: Worker = Worker {
    calls_a_second: 20_000.0,
    slowdown: 1.25,
    is_short_lived: false,
};

struct Outcome {
    /// Each worker's weighted calls over its true ones.
    estimates: Vec<f64>,
    overhead: f64,
    plans: Vec<WindowPlan>,
}

fn stands_for_ns(plan: &WindowPlan) -> u64 {
    plan.stands_for.end - plan.stands_for.start
}

/// Runs windows for some minutes, with up to 5% of noise in each count.
fn run(workers: &[Worker], minutes: u64, budget: f64, start_ns: u64) -> Outcome {
    let mut governor = Governor {
        bound: 0.4,
        ..Governor::new(1)
    };
    governor.start_windows(start_ns);
    let (mut now_ns, mut cost_ns, mut draws) = (start_ns, 0.0, start_ns);
    let (mut weighted, mut plans) = (vec![0.0; workers.len()], Vec::<WindowPlan>::new());
    while now_ns < start_ns + minutes * 60 * SECOND {
        let plan = governor.next_window(now_ns, budget);
        governor.ration.count_window();
        let thread = |index: usize| {
            index as u64 + u64::from(workers[index].is_short_lived) * 100 * u64::from(plan.number)
        };
        let mut measure = || {
            let mut pace = |period_ns: f64| {
                draws = mix(draws, 1);
                let tapered = (0.95 + (draws % 1001) as f64 / 1e4) / period_ns;
                Pace {
                    tapered,
                    plain: tapered,
                }
            };
            let mut calls = new_map();
            for (index, worker) in workers.iter().enumerate() {
                let period_ns = 1e9 / worker.calls_a_second;
                let loss = COUNTING_SHARE * (1.0 - 1.0 / worker.slowdown);
                let counted = pace(period_ns / (1.0 - loss));
                let traced = pace(period_ns * worker.slowdown);
                let its = Calls {
                    counted,
                    traced,
                    in_driver: 1.0,
                };
                calls.insert(thread(index), its);
            }
            calls
        };
        let factors = (plan.factors.clone()).unwrap_or_else(|| Factors::from_calls(&measure()));
        let calls = measure();
        for (index, sum) in weighted.iter_mut().enumerate() {
            let thread = thread(index);
            *sum +=
                calls[&thread].traced.tapered * factors.of(thread) * stands_for_ns(&plan) as f64;
        }
        let usage = Usage {
            elapsed_ns: plan.length_ns,
            call_ns: plan.length_ns / 3,
            records: 0,
        };
        let window = Measurement {
            usage,
            calls,
            stall_ns: STALL_NS,
            margin_ns: MARGIN_NS,
        };
        governor.learn(&window, budget);
        let loss = 1.0 - 1.0 / workers[0].slowdown;
        cost_ns += STALL_NS as f64 + (plan.count_ns / 3 + plan.length_ns + MARGIN_NS) as f64 * loss;
        now_ns = plan.at_ns + plan.count_ns + plan.length_ns + MARGIN_NS;
        plans.push(plan);
    }
    let covered_ns = plans.iter().map(stands_for_ns).sum::<u64>();
    assert_eq!(governor.planned_until_ns, Some(start_ns + covered_ns));
    let truth = |worker: &Worker| worker.calls_a_second * covered_ns as f64 / 1e9;
    Outcome {
        estimates: (weighted
            .iter()
            .zip(workers)
            .map(|(sum, it)| sum / truth(it)))
        .collect(),
        overhead: cost_ns / covered_ns as f64,
        plans,
    }
}

#[test]
fn windows_and_their_counts_leave_a_quarter_of_the_budget() {
    for budget in [0.001, BUDGET, 0.05] {
        for slowdown in [1.1, 1.25, 2.0, 4.0] {
            let overhead = run(&[Worker { slowdown, ..BUSY }], 30, budget, START_NS).overhead;
            let is_right = (0.25 * budget..0.75 * budget).contains(&overhead);
            assert!(is_right, "{overhead} for {budget} and {slowdown}");
        }
    }
}

#[test]
fn busy_paced_and_short_lived_threads_each_get_their_own_calls() {
    let paced = Worker {
        calls_a_second: 2_000.0,
        slowdown: 1.0,
        is_short_lived: false,
    };
    for slowdown in [1.0, 1.5] {
        let brief = Worker {
            slowdown,
            is_short_lived: true,
            ..paced
        };
        let estimates = run(&[BUSY, paced, brief], 5, BUDGET, START_NS).estimates;
        let is_near = |estimate: &f64| (0.97..1.03).contains(estimate);
        assert!(estimates.iter().all(is_near), "{estimates:?}");
    }
}

#[test]
fn ranks_that_started_apart_have_their_windows_together() {
    let times = |start_ns| {
        let plans = run(&[BUSY], 4, BUDGET, start_ns).plans;
        Vec::from_iter(plans.iter().map(|plan| plan.at_ns))
    };
    let (early, late) = (times(START_NS), times(START_NS + 3 * SECOND));
    let shared = late.iter().filter(|at| early.contains(at)).count();
    assert!(shared * 10 >= late.len() * 8, "{early:?} {late:?}");
}

#[test]
fn windows_thin_out_as_a_job_ages_and_still_stand_for_all_its_time() {
    const HOUR_NS: u64 = 3600 * SECOND;
    for budget in [BUDGET, 0.05] {
        let year = run(&[BUSY], 365 * 24 * 60, budget, START_NS);
        let by_hour =
            |hour| (year.plans).partition_point(|it| it.at_ns < START_NS + hour * HOUR_NS);
        for (hour, most) in [(1, 85), (24, 215), (30 * 24, 370), (365 * 24, 780)] {
            assert!((most * 9 / 10..=most).contains(&by_hour(hour)), "{hour}");
        }
        assert!((year.estimates[0] - 1.0).abs() < 0.02);
        let has_engine = |hour| year.plans[by_hour(hour)].may_last(250 * MILLISECOND);
        assert_eq!([24, 48].map(has_engine), [true, false]);
        for plan in &year.plans {
            assert!(plan.at_ns - plan.stands_for.start < HOUR_NS / 4, "{plan:?}");
            assert!(plan.stands_for.end - plan.at_ns < 20 * HOUR_NS, "{plan:?}");
            assert!(stands_for_ns(plan) / plan.length_ns < 6000, "{plan:?}");
        }
    }
}

#[test]
fn an_agent_that_restarts_all_month_gets_few_sessions_and_a_prompt_window_after_each_exact_one() {
    let (mut governor, mut sessions) = (Governor::new(1), 0);
    for now_ns in (START_NS..)
        .step_by(20 * SECOND as usize)
        .take(30 * 24 * 180)
    {
        governor.restart(1);
        if governor.ration.wait_ns(now_ns) > 0 {
            continue;
        }
        governor.stop_windows();
        governor.ration.count_exact(now_ns);
        governor.start_windows(now_ns);
        assert!(governor.next_window(now_ns, BUDGET).at_ns < now_ns + 20 * SECOND);
        governor.ration.count_window();
        sessions += 2;
    }
    assert!((370..700).contains(&sessions), "{sessions}");
}

#[test]
fn a_window_does_not_stand_for_the_time_that_its_process_was_stopped() {
    let mut governor = Governor::new(1);
    governor.start_windows(START_NS);
    let plan = governor.next_window(START_NS + 3600 * SECOND, BUDGET);
    assert!(stands_for_ns(&plan) < 20 * SECOND, "{plan:?}");
}

fn usage(bound: f64) -> Usage {
    Usage {
        elapsed_ns: 50 * MILLISECOND,
        call_ns: (bound * 50e6) as u64,
        records: 0,
    }
}

#[test]
fn a_cheap_job_stays_exact_and_a_costly_one_only_for_a_burst() {
    let polls = |bound| {
        let mut governor = Governor::new(1);
        let stays = |_: &u32| governor.may_stay_exact(usage(bound), BUDGET);
        (0..100_000).take_while(stays).count()
    };
    assert_eq!([0.009, 0.11, 3.0].map(polls), [100_000, 19, 0]);
}

#[test]
fn a_job_that_has_become_cheap_is_exact_from_where_its_windows_end() {
    let mut governor = Governor::new(1);
    governor.start_windows(START_NS);
    let mut until_ns = START_NS;
    for bound in [0.001, 0.001, 0.2, 0.001, 0.001, 0.001] {
        assert_eq!(governor.exact_from(), None);
        until_ns = governor.next_window(until_ns, BUDGET).stands_for.end;
        let window = Measurement {
            usage: usage(bound),
            ..Measurement::default()
        };
        governor.learn(&window, BUDGET);
    }
    assert_eq!(governor.exact_from(), Some(until_ns));
}
