//! Shortens a sequence, and keeps the launches that tell where its loops turn.

use super::line::Kind;
use super::model::{LONG_NS, Sequence};
use crate::math::sums::group_by;

/// A site that has run less often may yet turn out to differ from its neighbours.
const MIN_RUNS: u64 = 16;
/// A loop with this many turns is taken to be no coarser than the steps.
const MIN_OUTER_RUNS: u64 = 100;

/// Thins a resolved sequence, if it can to half its length or less.
pub fn thin(sequence: &mut Sequence) {
    let target = sequence.launches.len() / 2;
    let mut runs = vec![(0u64, 0u64); sequence.sites.len()];
    let mut order = Vec::new();
    for launch in &sequence.launches {
        let (count, ns) = &mut runs[launch.site as usize];
        order.extend((*count == 0).then_some(launch.site as usize));
        (*count, *ns) = (*count + 1, ns.saturating_add(launch.busy_ns));
    }
    // A launch that takes far longer than its site's mean stays.
    let mute = |sequence: &mut Sequence, sites: &[usize]| {
        for &site in sites {
            let (count, ns) = runs[site];
            let limit = (ns / count).saturating_mul(2).saturating_add(LONG_NS);
            sequence.sites[site].muted_below_ns = limit;
        }
    };
    order.retain(|site| runs[*site].0 >= MIN_RUNS);
    // Where outliers have become common, the limit rises.
    let (muted, order): (Vec<_>, Vec<_>) = order
        .into_iter()
        .partition(|it| sequence.sites[*it].is_muted());
    mute(sequence, &muted);

    // Sites that run equally often are one stretch of code, and its two ends stand for it.
    let stretches = group_by(order.into_iter().map(|site| {
        let line = &sequence.lines[sequence.sites[site].line as usize];
        ((runs[site].0, line.role, line.kind, line.activity), site)
    }));
    for sites in stretches.values() {
        if let [_, inner @ .., _] = &sites[..] {
            mute(sequence, inner);
        }
    }
    drop_muted(sequence);

    // Then inner loops go. Copies, waits and graphs stay, since they may mark the steps.
    let outer = stretches.keys().find(|key| key.0 >= MIN_OUTER_RUNS);
    let outer = outer.map_or(u64::MAX, |key| key.0.saturating_mul(2));
    for ((count, _, kind, _), sites) in stretches.iter().rev() {
        if sequence.launches.len() > target && *count >= outer && *kind == Kind::Kernel {
            mute(sequence, sites);
            drop_muted(sequence);
        }
    }
    for index in 0..sequence.sites.len() {
        let same_as = sequence.sites[index].same_as as usize;
        sequence.sites[index].muted_below_ns = sequence.sites[same_as].muted_below_ns;
    }
}

fn drop_muted(sequence: &mut Sequence) {
    let (mut kept, mut last_work) = (0, None::<usize>);
    for index in 0..sequence.launches.len() {
        let launch = sequence.launches[index];
        let is_dropped = launch.busy_ns < sequence.sites[launch.site as usize].muted_below_ns;
        match last_work {
            Some(at) if is_dropped && !sequence.launches[at].is_long() => {
                sequence.launches[at].absorb(&launch)
            }
            _ => {
                last_work = (launch.operations > 0).then_some(kept).or(last_work);
                sequence.launches[kept] = launch;
                kept += 1;
            }
        }
    }
    sequence.launches.truncate(kept);
}
