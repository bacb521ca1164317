//! Finds the time in which a process ran several operations on a GPU at once.

use std::time::Duration;

use foldhash::HashMap;

use crate::write::measure::Common;
use crate::{ProcessId, Timestamp};

/// Operations come by stream and table, so busy time is kept for those that are still on their way.
const LINGER: Duration = Duration::from_secs(10);
/// 1 MiB for each process and GPU. Beyond it, the oldest are forgotten.
const MAX_SPANS: usize = 1 << 16;

/// A start and an end.
type Span = (i64, i64);

#[derive(Default)]
pub struct Overlaps {
    /// By process and GPU, sorted and disjoint.
    busy: HashMap<(ProcessId, String), Vec<Span>>,
}

impl Overlaps {
    /// For each row of a batch, the part of its `duration` that adds nothing to its process's busy time.
    pub fn add(&mut self, c: &Common, rows: usize, duration: impl Fn(usize) -> u64) -> Vec<u64> {
        let Some((devices, ..)) = c.gpu else {
            return Vec::new();
        };
        let mut groups = HashMap::<_, (usize, Vec<_>)>::default();
        for row in 0..rows {
            let group = groups.entry((c.process_id.get(row), devices.key(row)));
            let start = c.time.get(row).0;
            let span = (start, start.saturating_add_unsigned(duration(row)));
            group.or_insert((row, Vec::new())).1.push((span, row));
        }
        let mut overlaps = vec![0; rows];
        for ((process, _), (row, spans)) in groups {
            let busy = self.busy.entry((process, devices.get(row).into()));
            unite(busy.or_default(), spans, &mut overlaps);
        }
        overlaps
    }

    pub fn forget_old(&mut self, now: Timestamp) {
        self.busy.retain(|_, busy| {
            busy.drain(..busy.partition_point(|&(_, end)| end < now.before(LINGER).0));
            !busy.is_empty()
        });
    }
}

/// Adds the spans of some rows to `busy`.
fn unite(busy: &mut Vec<Span>, mut spans: Vec<(Span, usize)>, overlaps: &mut [u64]) {
    spans.sort_by_key(|((start, _), _)| *start);
    let first = spans.first().map(|((start, _), _)| *start);
    let mut recent = busy.split_off(busy.partition_point(|&(_, end)| Some(end) < first));
    let (mut known, mut reach) = (&recent[..], i64::MIN);
    for &((start, end), row) in &spans {
        // Earlier rows cover it up to here.
        let own = reach.clamp(start, end);
        reach = reach.max(end);
        known = &known[known.iter().take_while(|it| it.1 <= own).count()..];
        let inside = known.iter().take_while(|it| it.0 < end);
        let known_ns: u64 = inside.map(|it| it.1.min(end).abs_diff(it.0.max(own))).sum();
        overlaps[row] = own.abs_diff(start) + known_ns;
    }
    recent.extend(spans.iter().map(|(span, _)| *span));
    recent.sort_by_key(|(start, _)| *start);
    for (start, end) in recent {
        match busy.last_mut() {
            Some((_, until)) if start <= *until => *until = end.max(*until),
            _ => busy.push((start, end)),
        }
    }
    busy.drain(..busy.len().saturating_sub(MAX_SPANS));
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::tests::properties::seeded(200))]

        #[test]
        fn durations_less_overlaps_are_the_busy_time(batches in vec(vec((0..200i64, 0..40i64), 1..9), 1..6)) {
            let (mut busy, mut instants, mut sum) = (Vec::new(), BTreeSet::new(), 0);
            for batch in batches {
                let spans = batch.iter().map(|&(start, ns)| (start, start + ns));
                let mut overlaps = vec![0; batch.len()];
                unite(&mut busy, spans.clone().zip(0..).collect(), &mut overlaps);
                prop_assert!(batch.iter().zip(&overlaps).all(|(it, ns)| *ns as i64 <= it.1));
                instants.extend(spans.flat_map(|(start, end)| start..end));
                sum += batch.iter().map(|it| it.1).sum::<i64>() - overlaps.iter().sum::<u64>() as i64;
                prop_assert_eq!(sum, instants.len() as i64);
            }
        }
    }
}
