//! Turns what the sweep has summed into the timeline and the `gpu-idle` profile.

use gpufl_store::{ProcessId, ProfileType};

use super::Sweep;
use crate::Error;
use crate::launches::Sequence;
use crate::math::intervals::{Span, Spans};
use crate::timeline::model::Timeline;
use crate::totals::Totals;

impl Sweep<'_> {
    /// Aggregates do not say how processes overlapped, so their busy times in each bucket add up, to at
    /// most the time for which a process on that GPU was traced, or its weights stand for. The rest of a
    /// bucket that lost work, or in which another process was not traced, is unobserved.
    fn estimate_from_aggregates(&mut self) {
        let mut traced = vec![Spans::default(); self.seen.gpus.len()];
        let mut lossy = traced.clone();
        let mut expired = vec![Span::new(i64::MIN, i64::MIN); self.seen.gpus.len()];
        for client in &self.seen.clients {
            let own = Span::new(i64::MIN, client.raw.start).intersect(self.source.time_range);
            expired[client.gpu].end = expired[client.gpu].end.max(own.end);
            let Some(covered) = client.covered else {
                continue;
            };
            let sampled = covered.sampled.inside(own).filter(|_| !covered.is_narrowed);
            sampled.for_each(|span| traced[client.gpu].insert(span));
            for (own_spans, all) in [(&covered.traced, &mut traced), (&covered.lossy, &mut lossy)] {
                own_spans
                    .inside(own)
                    .for_each(|span| all[client.gpu].insert(span));
            }
        }
        for (index, gpu) in self.seen.gpus.iter_mut().enumerate() {
            for (bucket, ns) in gpu.aggregated.iter().enumerate() {
                let whole = self.seen.empty_buckets.span(bucket);
                let span = whole
                    .intersect(expired[index])
                    .intersect(self.source.time_range);
                // Another recording of this GPU may have raw events for the same time.
                let known = gpu.time.busy.ns[bucket] + gpu.time.idle.ns[bucket];
                let room = span.ns().min(whole.ns().saturating_sub(known));
                let busy = room.min(*ns);
                gpu.time.busy.ns[bucket] += busy;
                gpu.time.selected.ns += busy;
                if gpu.blind.aggregates.touches(span) {
                    gpu.time.blind_busy.ns[bucket] += busy;
                    gpu.time.blind_gaps_ns += traced[index].ns_inside(span).saturating_sub(busy);
                } else if !lossy[index].touches(span) {
                    let traced_ns = traced[index].ns_inside(span).min(room);
                    gpu.time.idle.ns[bucket] += traced_ns.saturating_sub(busy);
                }
            }
        }
    }

    /// The launches of each process, if they were logged.
    pub fn sequences(&mut self) -> Result<Vec<(ProcessId, Sequence)>, Error> {
        let logs = self.log.take().zip(self.idle.log.take());
        logs.map_or(Ok(Vec::new()), |(log, gaps)| log.finish(gaps))
    }

    /// Adds the `gpu-idle` profile to `totals`.
    pub fn finish(mut self, totals: &mut Totals) -> Timeline {
        self.estimate_from_aggregates();
        let mut is_selected = vec![false; self.seen.gpus.len()];
        for site in &self.seen.sites {
            self.idle.merge(&site.launcher);
            if let Some(is_selected) = is_selected.get_mut(site.gpu) {
                *is_selected |= site.selected;
            }
        }
        for ((mut origin, cause), tally) in self.idle.charges {
            if tally.value > 0 {
                origin.operation = Some(self.source.names.intern(cause.label()));
                totals.charge(ProfileType::GpuIdle, origin, tally);
            }
        }
        let gpus = self.seen.gpus.into_iter().zip(is_selected);
        let usages = self.seen.clients.into_iter().map(|client| client.usage);
        Timeline {
            devices: gpus
                .filter_map(|(gpu, selected)| selected.then_some(gpu.time))
                .collect(),
            usages: usages.filter(|usage| !usage.span.is_empty()).collect(),
            symptoms: self.idle.symptoms,
            long_gaps: self.idle.long_gaps,
            idle_by_range: self.idle.idle_by_range,
            recorder: self.idle.recorder,
        }
    }
}
