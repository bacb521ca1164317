//! Walks the events of one host after another, in order of start.

mod finish;
mod sites;

use std::rc::Rc;

use foldhash::HashMap;
use gpufl_store::ProcessId;

use self::sites::{Guest, Lane, Role, Site};
use super::gaps::{LONG_GAP_NS, Ledger};
use super::queue::Queue;
use super::threads::Doing;
use super::{Event, STEPS};
use crate::gather::Key;
use crate::gather::coverage::Coverage;
use crate::math::intervals::{Span, Spans, Steps};
use crate::source::{Name, Origin, Source};

/// A shorter kernel is bound by its launch, whatever its grid.
const LEAST_SOLO_NS: u64 = 20_000;

pub struct Sweep<'a> {
    source: &'a Source,
    coverage: &'a Coverage,
    /// The selected time that has events.
    window: Span,
    /// Whether any process lost GPU work.
    has_losses: bool,
    no_time: Steps,
    pending: Queue,
    sites: Vec<Site>,
    lanes: Vec<Lane>,
    guests: Vec<Guest<'a>>,
    site_index: HashMap<Key, u32>,
    lane_index: HashMap<Name, usize>,
    guest_index: HashMap<(ProcessId, usize), usize>,
    /// The lanes of the current host.
    host_lanes: Vec<usize>,
    ledger: Ledger,
}

impl<'a> Sweep<'a> {
    /// `span` holds all the events.
    pub fn new(
        source: &'a Source,
        coverage: &'a Coverage,
        span: Span,
        has_aggregates: bool,
        by_range: bool,
    ) -> Self {
        let least_ns = if has_aggregates {
            gpufl_store::AGGREGATE_INTERVAL.as_nanos() as u64
        } else {
            1
        };
        Self {
            source,
            coverage,
            window: source.window.within(span),
            has_losses: (coverage.processes.values())
                .any(|covered| covered.lossy.touches(Span::ALL)),
            no_time: Steps::new(span, STEPS, least_ns),
            pending: Queue::default(),
            sites: Vec::new(),
            lanes: Vec::new(),
            guests: Vec::new(),
            site_index: HashMap::default(),
            lane_index: HashMap::default(),
            guest_index: HashMap::default(),
            host_lanes: Vec::new(),
            ledger: Ledger {
                by_range,
                ..Ledger::default()
            },
        }
    }

    /// Takes a file's sorted runs of events, whose sites are indices into `keys`. Its recording has
    /// raw events from `raw_since` on.
    pub fn feed<'k>(
        &mut self,
        keys: impl Iterator<Item = &'k Key>,
        runs: Vec<Vec<Event>>,
        raw_since: i64,
    ) {
        if !runs.is_empty() {
            let sites: Rc<[u32]> = keys.map(|key| self.site(key)).collect();
            for &site in sites.iter() {
                if let Some(guest) = self.guests.get_mut(self.sites[site as usize].guest) {
                    guest.raw.start = guest.raw.start.min(raw_since);
                }
            }
            for run in runs {
                self.pending.add(run, sites.clone());
            }
        }
    }

    /// Sweeps up to `time`, before which no more events will come, or to the end of the host.
    pub fn advance(&mut self, time: Option<i64>) {
        while let Some(event) = self.pending.pop(time) {
            self.take(&event);
        }
        if time.is_none() {
            for lane in std::mem::take(&mut self.host_lanes) {
                self.end_solo(lane, i64::MAX);
                let Lane { busy, .. } = &mut self.lanes[lane];
                let tail = Span::new(busy.reach, i64::MAX).within(self.window);
                self.charge_tails(lane, self.observed_parts(lane, tail));
            }
        }
        let open = self
            .host_lanes
            .iter()
            .map(|lane| self.lanes[*lane].busy.reach)
            .min();
        let horizon = if time.is_some() {
            open.unwrap_or(i64::MIN)
        } else {
            i64::MAX
        };
        self.ledger
            .threads
            .retain(|_, thread| thread.forget_before(horizon));
    }

    #[inline]
    fn take(&mut self, event: &Event) {
        let site = &self.sites[event.site as usize];
        match site.role {
            Role::Wait | Role::Sample => {
                let origin = Origin {
                    range: event.range,
                    ..site.launcher.origin
                };
                let doing = Doing {
                    span: event.span,
                    origin,
                    estimated: site.launcher.estimated,
                };
                let thread = self
                    .ledger
                    .threads
                    .entry((origin.process, event.tid))
                    .or_default();
                if site.role == Role::Wait {
                    thread.waited(doing)
                } else {
                    thread.was_sampled(doing)
                }
            }
            Role::Aggregate => {
                if let Some((lane, step)) = self
                    .lanes
                    .get_mut(site.lane)
                    .zip(self.no_time.index(event.span.start))
                {
                    lane.aggregated.resize(self.no_time.ns.len(), 0);
                    lane.aggregated[step] = lane.aggregated[step].saturating_add(event.span.ns());
                }
            }
            _ => self.run(event),
        }
    }

    /// Takes an operation on a GPU.
    #[inline]
    fn run(&mut self, event: &Event) {
        let index = event.site as usize;
        let Site {
            role,
            selected,
            lane,
            guest,
            ..
        } = self.sites[index];
        if self.guests[guest].last.is_none() {
            self.arrive(guest, event.span.start);
        }
        self.end_solo(lane, event.span.start);
        let was_idle = self.lanes[lane].busy.reach <= event.span.start;
        let whole_gap = Span::new(self.lanes[lane].busy.reach, event.span.start);
        let gap = whole_gap.within(self.window);
        if !gap.is_empty() {
            if self.has_losses {
                for part in self.observed_parts(lane, whole_gap) {
                    self.close_gap(part, event);
                }
            } else {
                self.close_gap(gap, event);
            }
        }

        let (lane, guest) = (&mut self.lanes[lane], &mut self.guests[guest]);
        let window = self.window.within(guest.raw);
        let span = event.span.within(window);
        let new = lane.busy.add(event.span).within(window);
        lane.time.busy.add(new);
        guest.last = Some((index, event.tid));
        if !selected || !window.contains(event.span.start) && span.is_empty() {
            return;
        }
        lane.time.selected.add(span);
        if event.launched != Event::UNKNOWN && event.launched <= event.span.start {
            lane.time
                .queue_delay
                .add(event.span.start.abs_diff(event.launched), 1.0);
        }
        let tenant = &mut guest.tenant;
        tenant.span = tenant.span.hull(span);
        tenant.running_ns += new.ns();
        tenant.operations += 1;
        if role == Role::Collective {
            tenant.collective.add(span);
            tenant.kernels.add(span);
            tenant.collectives += 1;
        } else if role == Role::Compute {
            tenant.compute.add(span);
            tenant.kernels.add(span);
            if was_idle
                && (1..=lane.sm_count / 2).contains(&event.blocks)
                && span.ns() >= LEAST_SOLO_NS
            {
                let unused =
                    span.ns() / u64::from(lane.sm_count) * u64::from(lane.sm_count - event.blocks);
                lane.solo = Some((index, unused));
            }
        }
    }

    #[cold]
    fn arrive(&mut self, index: usize, time: i64) {
        let guest = &mut self.guests[index];
        if guest.covered.is_none() {
            guest.traced_since = time;
        }
        self.lanes[guest.lane].guests.push(index);
        if !self.host_lanes.contains(&guest.lane) {
            self.host_lanes.push(guest.lane);
        }
    }

    /// The next operation starts at `time`, which shows whether a small kernel ran alone.
    #[inline]
    fn end_solo(&mut self, lane: usize, time: i64) {
        let lane = &mut self.lanes[lane];
        if let Some((site, unused_ns)) = lane.solo.take().filter(|_| lane.busy.reach <= time) {
            self.sites[site].launcher.unused_sms.add(unused_ns);
        }
    }

    /// The selected parts of `gap` that no lost work can have filled. A stopped agent counts its losses
    /// only when it runs again, so a loss puts the whole of a gap in doubt, for as long as its process
    /// lived.
    fn observed_parts(&self, lane: usize, gap: Span) -> Vec<Span> {
        let mut in_doubt = Spans::default();
        let guests = self.lanes[lane].guests.iter();
        for covered in guests.filter_map(|guest| self.guests[*guest].covered) {
            if covered.lossy.touches(gap) {
                let end = covered.span.end.max(covered.lossy.end());
                in_doubt.insert(Span::new(covered.span.start, end));
            }
        }
        in_doubt.outside(gap.within(self.window))
    }

    /// The part of `gap` in which the process of `event` was traced is charged to it.
    #[inline]
    fn close_gap(&mut self, gap: Span, event: &Event) {
        let site = &mut self.sites[event.site as usize];
        let (lane, guest) = (&mut self.lanes[site.lane], &mut self.guests[site.guest]);
        let raw = gap.within(guest.raw);
        let traced = guest
            .covered
            .into_iter()
            .flat_map(|covered| covered.traced.inside(raw));
        let since = Span::new(guest.traced_since, i64::MAX).within(raw);
        let parts = traced.chain((!since.is_empty()).then_some(since));
        let mut own_ns = 0;
        for part in parts.clone() {
            own_ns += part.ns();
            lane.time.idle.add(part);
            if site.selected {
                self.ledger
                    .before(part, event, &mut site.launcher, guest.tenant.operations);
                guest.tenant.running_ns += if part.ns() < LONG_GAP_NS {
                    part.ns()
                } else {
                    0
                };
            }
        }
        if own_ns < gap.ns() {
            let mut own = Spans::default();
            parts.for_each(|part| own.insert(part));
            let lane = site.lane;
            self.charge_tails(lane, own.outside(gap));
        }
    }

    /// Charges `gaps` to the processes that used the GPU before and were still traced. What is left
    /// was not observed.
    #[cold]
    fn charge_tails(&mut self, lane: usize, mut gaps: Vec<Span>) {
        let lane = &mut self.lanes[lane];
        let since = lane.busy.reach;
        lane.guests.retain(|guest| {
            self.guests[*guest]
                .covered
                .is_some_and(|covered| covered.traced.end() > since)
        });
        for guest in lane.guests.iter().rev().map(|guest| &self.guests[*guest]) {
            let Some((covered, (site, tid))) = guest.covered.zip(guest.last) else {
                continue;
            };
            let raw = gaps.iter().map(|gap| gap.within(guest.raw));
            for part in raw.flat_map(|gap| covered.traced.inside(gap)) {
                lane.time.idle.add(part);
                if self.sites[site].selected {
                    self.ledger
                        .after(part, self.sites[site].launcher.origin, tid);
                }
            }
            gaps = gaps
                .iter()
                .flat_map(|gap| covered.traced.outside(*gap))
                .collect();
        }
    }
}
