//! Chooses the least thinning that holds a budget.

use gpufl_abi::batch::Thinning;

use super::schedule::{LEAD, Windows};

/// An estimate this much over the budget is not worth an alarm.
pub const TOLERANCE: f64 = 1.1;
/// Thinning is eased only with this much of the budget, so that a job on the edge does not flap.
const EASING: f64 = 0.7;
const LEAST_STACK_SHARE: f64 = 1.0 / 64.0;
/// Where what no thinning saves leaves less of the budget than this, it is not held.
const LEAST_ROOM: f64 = 0.25;
/// Windows then take this much of it on top.
const WINDOW_SHARE_OVER_BUDGET: f64 = 0.5;
/// A graph that was once traced by node keeps this much of that cost, even with CUPTI off.
const NODE_RESIDUE: f64 = 0.2;
pub const MAX_WEIGHT: u8 = 250;
const SHORT_WINDOW_SECONDS: f64 = 0.02;
/// A total can be off by one cycle's calls, so windows get shorter still before cycles get longer.
const LONG_CYCLE_SECONDS: f64 = 1.0;
const LONGEST_WINDOW_SECONDS: f64 = 0.25;
const LEAST_WINDOW_CALLS: f64 = 16.0;

/// What exact tracing adds to a job's run time, in parts of it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cost {
    /// For being called back, and for CUPTI's having been started. Both go on between windows.
    pub presence: f64,
    /// For the windows of PC sampling.
    pub sampling: f64,
    /// For CUPTI's records, on the host and on the GPU.
    pub records: f64,
    /// For timing each node of the graphs that are replayed.
    pub nodes: f64,
    pub stacks: f64,
    pub calls_per_second: f64,
    /// For switching CUPTI on and off once, during which launches may have to wait.
    pub switch_seconds: f64,
    /// After how many calls the job repeats itself.
    pub period: Option<u64>,
}

impl Cost {
    /// What no thinning saves.
    fn fixed(&self) -> f64 {
        self.presence + self.sampling + self.nodes * NODE_RESIDUE
    }

    fn by_node(&self) -> f64 {
        self.nodes * (1.0 - NODE_RESIDUE)
    }

    fn in_window(&self, calls: u64) -> f64 {
        let switching = self.switch_seconds * self.calls_per_second / calls as f64;
        (self.records + self.by_node()) * (1.0 + LEAD) + self.stacks + switching
    }
}

/// The ways of thinning that this process's CUPTI allows.
#[derive(Clone, Copy, Debug)]
pub struct Means {
    pub windows: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Plan {
    #[default]
    Exact,
    /// Every record, and a stack for this share of the launches of frequent kernels.
    Stacks(f64),
    Windows(Windows),
}

impl Plan {
    pub fn choose(cost: &Cost, budget: f64, means: Means, before: Self) -> Self {
        let holds = |plan: Self| {
            let is_easier = plan.thinning() < before.thinning();
            plan.overhead(cost) <= budget * if is_easier { EASING } else { 1.0 }
        };
        let with_most_stacks = |plan: fn(f64) -> Self| {
            let share = (budget - plan(0.0).overhead(cost)) / cost.stacks;
            plan(if share > LEAST_STACK_SHARE {
                share.min(1.0)
            } else {
                LEAST_STACK_SHARE
            })
        };
        let stacks = Self::Stacks(LEAST_STACK_SHARE);
        if holds(Self::Exact) {
            Self::Exact
        } else if holds(stacks) {
            with_most_stacks(Self::Stacks)
        } else if means.windows {
            Self::Windows(windows(cost, budget, before))
        } else {
            with_most_stacks(Self::Stacks)
        }
    }

    pub fn overhead(self, cost: &Cost) -> f64 {
        cost.fixed()
            + match self {
                Self::Exact => cost.records + cost.by_node() + cost.stacks,
                Self::Stacks(share) => cost.records + cost.by_node() + cost.stacks * share,
                Self::Windows(windows) => {
                    cost.in_window(windows.calls()) / f64::from(windows.weight)
                }
            }
    }

    pub fn thinning(self) -> Thinning {
        match self {
            Self::Exact => Thinning::None,
            Self::Stacks(_) => Thinning::Stacks,
            Self::Windows(_) => Thinning::Windows,
        }
    }
}

/// Many short windows estimate better than a few long ones, until switching takes as much as half
/// of what the tracing does.
fn windows(cost: &Cost, budget: f64, before: Plan) -> Windows {
    let room = match budget - cost.fixed() {
        room if room >= budget * LEAST_ROOM => room,
        _ => budget * WINDOW_SHARE_OVER_BUDGET,
    };
    let tracing = cost.records + cost.nodes + cost.stacks;
    let least_weight = (cost.in_window(u64::MAX) / room).min(MAX_WEIGHT.into());
    let shortest = SHORT_WINDOW_SECONDS.min(LONG_CYCLE_SECONDS / least_weight);
    let seconds = (2.0 * cost.switch_seconds / tracing).clamp(shortest, LONGEST_WINDOW_SECONDS);
    let calls = (seconds * cost.calls_per_second).max(LEAST_WINDOW_CALLS) as u64;
    let weight = ((cost.in_window(calls) / room).ceil() as u8).clamp(2, MAX_WEIGHT);
    let unaligned = Windows {
        step: calls,
        parts: 1,
        weight,
    };
    let longest = (LONGEST_WINDOW_SECONDS * cost.calls_per_second) as u64;
    cost.period
        .map(|period| align(unaligned, period, before))
        .filter(|aligned| aligned.calls() <= longest.max(2 * calls))
        .unwrap_or(unaligned)
}

/// Makes windows whole steps of the job, or equal parts of one.
fn align(windows: Windows, period: u64, before: Plan) -> Windows {
    let in_parts = |parts: u8| Windows {
        step: period,
        parts,
        weight: parts * windows.weight.div_ceil(parts).min(MAX_WEIGHT / parts),
    };
    let parts = (period / windows.step).min(windows.weight.into()) as u8;
    // A change of the parts begins their turns anew, so it is put off while it would gain little.
    let is_near = |kept: &Windows| {
        kept.parts <= parts.saturating_add(1)
            && parts / 2 <= kept.parts
            && kept.weight - windows.weight.min(kept.weight) <= windows.weight / 2
    };
    match before {
        _ if parts == 0 => Windows {
            step: windows.step.next_multiple_of(period),
            ..windows
        },
        Plan::Windows(last) if last.step == period && is_near(&in_parts(last.parts)) => {
            in_parts(last.parts)
        }
        _ => in_parts(parts),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BUDGET: f64 = 0.02;
    const ALL: Means = Means { windows: true };
    const OLD: Means = Means { windows: false };

    fn cost(calls_per_second: f64) -> Cost {
        Cost {
            presence: calls_per_second * 0.2e-6,
            records: calls_per_second * 3e-6,
            stacks: calls_per_second * 4e-6,
            calls_per_second,
            switch_seconds: 0.001,
            ..Cost::default()
        }
    }

    fn choose(calls_per_second: f64, means: Means, before: Plan) -> Plan {
        Plan::choose(&cost(calls_per_second), BUDGET, means, before)
    }

    #[test]
    fn thinning_grows_with_the_rate_and_holds_the_budget() {
        let mut seen = vec![];
        for rate in (0..700).map(|step| f64::from(step) * 100.0) {
            let plan = choose(rate, ALL, Plan::Exact);
            assert!(plan.overhead(&cost(rate)) <= BUDGET * 1.001, "{plan:?}");
            seen.push(plan.thinning());
        }
        seen.dedup();
        assert_eq!(seen, [Thinning::None, Thinning::Stacks, Thinning::Windows]);
    }

    #[test]
    fn sampling_is_paid_for_out_of_the_same_budget() {
        let sampled = Cost {
            sampling: 0.01,
            ..cost(2500.0)
        };
        let plan = Plan::choose(&sampled, BUDGET, ALL, Plan::Exact);
        assert!(plan.overhead(&cost(2500.0)) <= 0.01001, "{plan:?}");
    }

    #[test]
    fn windows_fit_the_period_and_keep_their_parts() {
        let fitted = |rate, period, before| {
            let cost = Cost {
                period: Some(period),
                ..cost(rate)
            };
            let plan = Plan::choose(&cost, BUDGET, ALL, before);
            assert!(plan.overhead(&cost) <= BUDGET * TOLERANCE, "{plan:?}");
            let Plan::Windows(windows) = plan else {
                panic!("{plan:?}")
            };
            assert_eq!(windows.weight % windows.parts, 0);
            windows
        };
        for period in 1..16_384 {
            assert_eq!(fitted(3e4, period, Plan::Exact).step % period, 0);
        }
        let first = fitted(3e4, 1810, Plan::Exact);
        assert_eq!((first.step, first.parts), (1810, 3));
        assert_eq!(fitted(3.1e4, 1810, Plan::Exact).parts, 2);
        assert_eq!(fitted(3.1e4, 1810, Plan::Windows(first)).parts, 3);
        assert_eq!(fitted(3e4, 1 << 20, Plan::Exact).step, 600);
    }

    #[test]
    fn a_flood_has_short_windows_and_not_long_cycles() {
        for rate in [1e5, 2e5, 1e6] {
            let Plan::Windows(windows) = choose(rate, ALL, Plan::Exact) else {
                panic!("{rate} calls a second fit the budget")
            };
            let cycle_seconds = (windows.calls() * u64::from(windows.weight)) as f64 / rate;
            assert!(cycle_seconds < 1.5, "{rate}: {windows:?}");
        }
    }

    #[test]
    fn a_job_on_the_edge_stays_where_it_is() {
        assert_eq!(choose(2500.0, ALL, Plan::Exact), Plan::Exact);
        assert_ne!(choose(2500.0, ALL, Plan::Stacks(0.5)), Plan::Exact);
        assert_eq!(choose(0.0, ALL, Plan::Stacks(0.5)), Plan::Exact);
    }

    #[test]
    fn a_budget_that_cannot_be_held_still_gives_a_profile() {
        let without = choose(5e4, OLD, Plan::Exact);
        assert_eq!(without, Plan::Stacks(LEAST_STACK_SHARE));
        assert!(without.overhead(&cost(5e4)) > BUDGET * TOLERANCE);
        let flood = choose(1e6, ALL, Plan::Exact);
        assert!(matches!(flood, Plan::Windows(windows) if windows.weight == MAX_WEIGHT));
    }
}
