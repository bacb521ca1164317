//! Shortens a sequence, and keeps the launches that tell where its loops turn.

use super::line::Kind;
use super::model::{Launch, Sequence};
use crate::math::sums::group_by;

/// A site that has run less often may yet turn out to differ from its neighbours.
const MIN_RUNS: usize = 16;
/// A loop with this many turns is taken to be no coarser than the steps.
const MIN_OUTER_RUNS: usize = 100;

/// Thins a resolved sequence, if it can to `target` launches or fewer.
pub fn thin(sequence: &mut Sequence, target: usize) {
    let mut counts = vec![0; sequence.sites.len()];
    let mut order = Vec::new();
    for launch in &sequence.launches {
        let site = launch.site as usize;
        order.extend((counts[site] == 0).then_some(site));
        counts[site] += 1;
    }
    // Sites that run equally often are one stretch of code, and its two ends stand for it.
    let stretches = group_by(order.iter().map(|&site| {
        let line = &sequence.lines[sequence.sites[site].line as usize];
        ((counts[site], line.role, line.kind, line.activity), site)
    }));
    for ((count, ..), sites) in &stretches {
        if let ([_, inner @ .., _], MIN_RUNS..) = (&sites[..], count) {
            mute(sequence, inner);
        }
    }
    drop_muted(sequence);

    // Then inner loops go. Copies, waits and graphs stay, since they may mark the steps.
    let outer = stretches.keys().find(|key| key.0 >= MIN_OUTER_RUNS);
    let outer = outer.map_or(usize::MAX, |key| key.0.saturating_mul(2));
    for ((count, _, kind, _), sites) in stretches.iter().rev() {
        if sequence.launches.len() > target && *count >= outer && *kind == Kind::Kernel {
            mute(sequence, sites);
            drop_muted(sequence);
        }
    }
    for index in 0..sequence.sites.len() {
        let same_as = sequence.sites[index].same_as as usize;
        sequence.sites[index].is_muted = sequence.sites[same_as].is_muted;
    }
}

fn mute(sequence: &mut Sequence, sites: &[usize]) {
    for &site in sites {
        sequence.sites[site].is_muted = true;
    }
}

fn drop_muted(sequence: &mut Sequence) {
    let Sequence {
        launches, sites, ..
    } = sequence;
    let (mut kept, mut last_work) = (0, None::<usize>);
    for index in 0..launches.len() {
        let launch: Launch = launches[index];
        match last_work {
            Some(at) if sites[launch.site as usize].is_muted => launches[at].absorb(&launch),
            _ => {
                last_work = (launch.operations > 0).then_some(kept).or(last_work);
                launches[kept] = launch;
                kept += 1;
            }
        }
    }
    launches.truncate(kept);
}
