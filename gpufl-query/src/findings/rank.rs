//! Picks the candidates that matter, and puts them in order.

use std::cmp::Reverse;

use super::context::Context;
use super::finding::{Candidate, Finding, FindingKind};
use crate::math::sums::total;
use crate::units::share;

const MAX_RECURRING: usize = 6;
const MAX_ONE_OFF: usize = 3;
/// Larger fixes are taken to make a step at most this many times faster.
const MAX_SPEED_UP: u64 = 3;

/// A profile is usually much shorter than the job that it stands for, so what each step pays comes
/// before what is paid once.
pub fn rank(context: &Context, mut candidates: Vec<Candidate>) -> Vec<Finding> {
    candidates.sort_by_key(|candidate| Reverse(candidate.at_stake_ns));
    let (mut one_off, recurring): (Vec<_>, Vec<_>) =
        candidates.into_iter().partition(|it| it.one_off);
    let mut kept = Vec::<Candidate>::new();
    for candidate in recurring {
        // A small cost matters once the larger ones are gone, so it is weighed against what they leave.
        let larger = kept
            .iter()
            .filter(|it| !it.processes.is_disjoint(&candidate.processes));
        let saved_ns = total(larger.map(|it| (share_of(it) * candidate.whole_ns as f64) as u64));
        let left_ns = candidate.whole_ns.saturating_sub(saved_ns);
        let whole_ns = match candidate.kind {
            // Tracing slows launches, so every short step would look bound by them.
            FindingKind::LaunchBound => candidate.whole_ns,
            _ => left_ns.max(candidate.whole_ns / MAX_SPEED_UP),
        };
        if candidate.is_significant_in(whole_ns) {
            kept.push(candidate);
        }
    }
    kept.truncate(MAX_RECURRING);
    one_off.retain(|candidate| candidate.is_significant_in(candidate.whole_ns));
    kept.extend(one_off.into_iter().take(MAX_ONE_OFF));
    kept.into_iter().map(|it| finding(context, it)).collect()
}

fn share_of(candidate: &Candidate) -> f64 {
    share(candidate.at_stake_ns, candidate.whole_ns).min(1.0)
}

fn finding(context: &Context, candidate: Candidate) -> Finding {
    let share = share_of(&candidate);
    let step_ns = context
        .mean_step_ns(&candidate.processes)
        .filter(|_| !candidate.one_off);
    Finding {
        kind: candidate.kind,
        title: candidate.title,
        at_stake_ns: candidate.at_stake_ns,
        share,
        per_step_ns: step_ns.map(|ns| (ns as f64 * share).round() as u64),
        one_off: candidate.one_off,
        steps: candidate.steps,
        source: candidate.source,
        evidence: candidate.evidence,
        advice: candidate.advice,
    }
}
