//! Walks the events of one host after another, in order of start.

use foldhash::HashMap;
use gpufl_store::{ProcessId, ProfileType, Table, transfer_operation};

use super::gaps::{LONG_GAP_NS, Launcher, Ledger};
use super::threads::Doing;
use super::{DeviceTime, Event, STEPS, Tenant, Timeline};
use crate::gather::coverage::{Coverage, Covered};
use crate::gather::{Detail, Key, Totals};
use crate::math::intervals::{Cover, Span, Spans, Steps};
use crate::source::{Name, Origin, Source};
use crate::words::kernel_name::is_collective;

/// A shorter kernel is bound by its launch, whatever its grid.
const LEAST_SOLO_NS: u64 = 20_000;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Compute,
    Collective,
    Transfer,
    /// The GPU time of an interval whose raw events have expired.
    Aggregate,
    Wait,
    Sample,
}

struct Site {
    role: Role,
    selected: bool,
    /// Indices into `lanes` and `guests`, for work on a GPU.
    lane: usize,
    guest: usize,
    launcher: Launcher,
}

/// A GPU.
struct Lane {
    time: DeviceTime,
    busy: Cover,
    sm_count: u32,
    /// The guests whose traced time is not yet all accounted for.
    guests: Vec<usize>,
    /// A small kernel that has so far run alone: its site, and the SM time that it left unused.
    solo: Option<(usize, u64)>,
    /// GPU time from aggregates, by step.
    aggregated: Vec<u64>,
}

/// A process on a GPU.
struct Guest<'a> {
    tenant: Tenant,
    lane: usize,
    covered: Option<&'a Covered>,
    /// The site and thread of its latest operation.
    last: Option<(usize, u32)>,
    /// A live store's coverage lags. Work after its last row shows that tracing went on since then.
    traced_since: i64,
}

pub struct Sweep<'a> {
    source: &'a Source,
    coverage: &'a Coverage,
    /// The time that raw events answer for.
    window: Span,
    no_time: Steps,
    pending: Vec<Event>,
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
    pub fn new(source: &'a Source, coverage: &'a Coverage, span: Span, by_range: bool) -> Self {
        let has_aggregates = !source.window_of(Table::Aggregates).within(span).is_empty();
        let least_ns = if has_aggregates {
            gpufl_store::AGGREGATE_INTERVAL.as_nanos() as u64
        } else {
            1
        };
        Self {
            source,
            coverage,
            window: source.window_of(Table::Kernels).within(span),
            no_time: Steps::new(span, STEPS, least_ns),
            pending: Vec::new(),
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

    /// Takes a file's events, whose sites are indices into `keys`.
    pub fn feed<'k>(&mut self, keys: impl Iterator<Item = &'k Key>, events: Vec<Event>) {
        if events.is_empty() {
            return;
        }
        let sites: Vec<u32> = keys.map(|key| self.site(key)).collect();
        let own = |event: Event| Event {
            site: sites[event.site as usize],
            ..event
        };
        self.pending.extend(events.into_iter().map(own));
        // This merges two sorted runs.
        self.pending.sort_by_key(|event| event.span.start);
    }

    /// Sweeps up to `time`, before which no more events will come, or to the end of the host.
    pub fn advance(&mut self, time: Option<i64>) {
        let mut pending = std::mem::take(&mut self.pending);
        let ready = time.map_or(pending.len(), |time| {
            pending.partition_point(|event| event.span.start < time)
        });
        pending.drain(..ready).for_each(|event| self.take(&event));
        self.pending = pending;
        if time.is_none() {
            for lane in std::mem::take(&mut self.host_lanes) {
                self.end_solo(lane, i64::MAX);
                let Lane { busy, .. } = &mut self.lanes[lane];
                let tail = Span::new(busy.reach, i64::MAX).within(self.window);
                self.charge_tails(lane, vec![tail]);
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

    fn site(&mut self, key: &Key) -> u32 {
        let origin = Origin {
            range: key.origin.range.filter(|_| self.ledger.by_range),
            ..key.origin
        };
        let detail = if matches!(key.detail, Detail::Kernel(_)) {
            Detail::Kernel(None)
        } else {
            key.detail
        };
        let key = Key {
            origin,
            detail,
            ..*key
        };
        if let Some(site) = self.site_index.get(&key) {
            return *site;
        }
        let operation = origin
            .operation
            .map(|name| self.source.names.text(name))
            .unwrap_or_default();
        let role = match detail {
            Detail::Kernel(_) if is_collective(&operation) => Role::Collective,
            Detail::Kernel(_) | Detail::GraphReplay => Role::Compute,
            Detail::Transfer { .. } => Role::Transfer,
            Detail::Aggregate(_) => Role::Aggregate,
            Detail::Wait => Role::Wait,
            _ => Role::Sample,
        };
        let (lane, guest) = origin.device.map_or((usize::MAX, usize::MAX), |device| {
            self.place(origin.process, device)
        });
        if let Some(lane) = self.lanes.get_mut(lane) {
            lane.time.estimated |= key.thinned || role == Role::Aggregate;
        }
        let launcher = Launcher {
            origin,
            estimated: key.is_estimated(),
            is_upload: *operation == transfer_operation("host_to_device"),
            before_launch: Default::default(),
            queued: Default::default(),
            short_gaps: Default::default(),
            unused_sms: Default::default(),
        };
        self.sites.push(Site {
            role,
            selected: key.selected,
            lane,
            guest,
            launcher,
        });
        *self
            .site_index
            .entry(key)
            .or_insert(self.sites.len() as u32 - 1)
    }

    fn place(&mut self, process: ProcessId, device: Name) -> (usize, usize) {
        let lane = *self.lane_index.entry(device).or_insert_with(|| {
            let known = self
                .source
                .catalog
                .devices
                .get(&*self.source.names.text(device));
            self.lanes.push(Lane {
                time: DeviceTime {
                    uuid: device,
                    busy: self.no_time.clone(),
                    idle: self.no_time.clone(),
                    selected: Cover::default(),
                    queue_delay: Default::default(),
                    estimated: false,
                },
                busy: Cover::default(),
                sm_count: known.and_then(|device| device.sm_count).unwrap_or(0),
                guests: Vec::new(),
                solo: None,
                aggregated: Vec::new(),
            });
            self.lanes.len() - 1
        });
        let guest = *self.guest_index.entry((process, lane)).or_insert_with(|| {
            let covered = self.coverage.processes.get(&process);
            let tenant = Tenant {
                process,
                device,
                span: Span::default(),
                compute: Cover::default(),
                collective: Cover::default(),
                kernels: Cover::default(),
                collectives: 0,
                running_ns: 0,
            };
            let traced_since = covered.map_or(i64::MAX, |covered| covered.span.end);
            self.guests.push(Guest {
                tenant,
                lane,
                covered,
                last: None,
                traced_since,
            });
            self.guests.len() - 1
        });
        (lane, guest)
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
        let gap = Span::new(self.lanes[lane].busy.reach, event.span.start).within(self.window);
        if !gap.is_empty() {
            self.close_gap(gap, event);
        }

        let span = event.span.within(self.window);
        let (lane, guest) = (&mut self.lanes[lane], &mut self.guests[guest]);
        let new = lane.busy.add(event.span).within(self.window);
        lane.time.busy.add(new);
        guest.last = Some((index, event.tid));
        if !selected || !self.window.contains(event.span.start) && span.is_empty() {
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

    /// The part of `gap` in which the process of `event` was traced is charged to it.
    #[inline]
    fn close_gap(&mut self, gap: Span, event: &Event) {
        let site = &mut self.sites[event.site as usize];
        let (lane, guest) = (&mut self.lanes[site.lane], &mut self.guests[site.guest]);
        let traced = guest
            .covered
            .into_iter()
            .flat_map(|covered| covered.traced.inside(gap));
        let since = Span::new(guest.traced_since, i64::MAX).within(gap);
        let parts = traced.chain((!since.is_empty()).then_some(since));
        let mut own_ns = 0;
        for part in parts.clone() {
            own_ns += part.ns();
            lane.time.idle.add(part);
            if site.selected {
                self.ledger
                    .before(part, event, &mut site.launcher, guest.last.is_none());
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
            for part in gaps.iter().flat_map(|gap| covered.traced.inside(*gap)) {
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

    /// Aggregates do not say which operations overlapped, so each step's GPU time counts as busy, up
    /// to the time for which a process on that GPU was traced.
    fn estimate_from_aggregates(&mut self) {
        let expired = self.source.window_of(Table::Aggregates);
        let mut traced = vec![Spans::default(); self.lanes.len()];
        for guest in &self.guests {
            let spans = guest
                .covered
                .into_iter()
                .flat_map(|covered| covered.traced.inside(expired));
            spans.for_each(|span| traced[guest.lane].insert(span));
        }
        for (lane, traced) in self.lanes.iter_mut().zip(traced) {
            for (step, ns) in lane.aggregated.iter().enumerate() {
                let span = self.no_time.span(step).within(expired);
                let busy = span.ns().min(*ns);
                lane.time.busy.ns[step] += busy;
                lane.time.selected.ns += busy;
                lane.time.idle.ns[step] += traced.ns_inside(span).saturating_sub(busy);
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
            idle_by_range: self.ledger.idle_by_range,
        }
    }
}
