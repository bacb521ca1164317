//! Turns what the sweep has summed into the timeline and the `gpu-idle` profile.

use gpufl_store::ProfileType;

use super::Sweep;
use crate::gather::Totals;
use crate::math::intervals::{Span, Spans};
use crate::source::Origin;
use crate::timeline::Timeline;

impl Sweep<'_> {
    /// Aggregates do not say which operations overlapped, so each step's GPU time counts as busy, up
    /// to the time for which a process on that GPU was traced. The rest of a step that lost work is
    /// unobserved.
    fn estimate_from_aggregates(&mut self) {
        let mut traced = vec![Spans::default(); self.lanes.len()];
        let mut lossy = traced.clone();
        let mut expired = vec![Span::new(i64::MIN, i64::MIN); self.lanes.len()];
        for guest in &self.guests {
            let own = Span::new(i64::MIN, guest.raw.start).within(self.source.window);
            expired[guest.lane].end = expired[guest.lane].end.max(own.end);
            let spans = guest
                .covered
                .into_iter()
                .flat_map(|covered| covered.traced.inside(own));
            spans.for_each(|span| traced[guest.lane].insert(span));
            let spans = guest
                .covered
                .into_iter()
                .flat_map(|covered| covered.lossy.inside(own));
            spans.for_each(|span| lossy[guest.lane].insert(span));
        }
        for (index, lane) in self.lanes.iter_mut().enumerate() {
            for (step, ns) in lane.aggregated.iter().enumerate() {
                let whole = self.no_time.span(step);
                let span = whole.within(expired[index]).within(self.source.window);
                // Another recording of this GPU may have raw events for the same time.
                let known = lane.time.busy.ns[step] + lane.time.idle.ns[step];
                let room = span.ns().min(whole.ns().saturating_sub(known));
                let busy = room.min(*ns);
                lane.time.busy.ns[step] += busy;
                lane.time.selected.ns += busy;
                if !lossy[index].touches(span) {
                    let traced_ns = traced[index].ns_inside(span).min(room);
                    lane.time.idle.ns[step] += traced_ns.saturating_sub(busy);
                }
            }
        }
    }

    /// Adds the `gpu-idle` profile to `totals`.
    pub fn finish(mut self, totals: &mut Totals) -> Timeline {
        self.estimate_from_aggregates();
        self.sites
            .iter()
            .for_each(|site| self.ledger.settle(&site.launcher));
        for ((origin, cause), tally) in self
            .ledger
            .charges
            .into_iter()
            .filter(|(_, tally)| tally.value > 0)
        {
            let operation = Some(self.source.names.intern(cause.label()));
            totals.charge(
                ProfileType::GpuIdle,
                Origin {
                    operation,
                    ..origin
                },
                tally,
            );
        }
        let mut is_selected = vec![false; self.lanes.len()];
        for site in self
            .sites
            .iter()
            .filter(|site| site.selected && site.lane != usize::MAX)
        {
            is_selected[site.lane] = true;
        }
        let lanes = self.lanes.into_iter().zip(is_selected);
        let tenants = self.guests.into_iter().map(|guest| guest.tenant);
        Timeline {
            devices: lanes
                .filter_map(|(lane, selected)| selected.then_some(lane.time))
                .collect(),
            tenants: tenants.filter(|tenant| !tenant.span.is_empty()).collect(),
            symptoms: self.ledger.symptoms,
            long_gaps: self.ledger.long_gaps,
            idle_by_range: self.ledger.idle_by_range,
        }
    }
}
