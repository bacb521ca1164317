//! Walks the events of one host after another, in order of start.

mod finish;

use std::rc::Rc;

use foldhash::HashMap;

use super::blind::Blind;
use super::gaps::{IdleAccount, LONG_GAP_NS};
use super::model::Event;
use super::queue::Queue;
use super::recorder::Recorder;
use super::registry::{Gpu, Registry, Role, Site};
use super::threads::Activity;
use crate::coverage::{Coverage, ProcessCoverage};
use crate::key::Key;
use crate::launches::{GapLog, Log};
use crate::math::intervals::{Buckets, Span, Spans};
use crate::source::{Name, Origin, Source};

/// A shorter kernel is limited by launch latency, so a larger grid would not help it.
const MIN_SOLO_NS: u64 = 20_000;

pub struct Sweep<'a> {
    source: &'a Source,
    /// The selected time that has events.
    time_range: Span,
    /// Whether any process lost GPU work.
    has_losses: bool,
    pending: Queue,
    seen: Registry<'a>,
    /// The GPUs of the current host.
    host_gpus: Vec<usize>,
    idle: IdleAccount,
    log: Option<Log<'a>>,
}

impl<'a> Sweep<'a> {
    /// `span` holds all the events.
    pub fn new(
        source: &'a Source,
        coverage: &'a Coverage,
        blind: HashMap<Name, Blind>,
        span: Span,
        has_aggregates: bool,
        by_range: bool,
    ) -> Self {
        let min_ns = if has_aggregates {
            gpufl_store::AGGREGATE_INTERVAL.as_nanos() as u64
        } else {
            1
        };
        Self {
            source,
            time_range: source.time_range.intersect(span),
            has_losses: (coverage.processes.values())
                .any(|covered| covered.lossy.touches(Span::ALL)),
            pending: Queue::default(),
            seen: Registry::new(
                source,
                coverage,
                blind,
                Buckets::new(span, min_ns),
                by_range,
            ),
            host_gpus: Vec::new(),
            idle: IdleAccount {
                by_range,
                ..IdleAccount::default()
            },
            log: None,
        }
    }

    /// Makes it keep the launches and long gaps that steps are found from.
    pub fn log_launches(&mut self) {
        self.log = Some(Log::new(self.source));
        self.idle.log = Some(GapLog::default());
    }

    /// Makes it tell `recorder` of each gap and each collective.
    pub fn record(&mut self, recorder: Option<Recorder>) {
        self.idle.recorder = recorder;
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
            let sites: Rc<[u32]> = keys.map(|key| self.seen.site(key)).collect();
            for &site in sites.iter() {
                let client = self.seen.sites[site as usize].client;
                if let Some(client) = self.seen.clients.get_mut(client) {
                    client.raw.start = client.raw.start.min(raw_since);
                }
            }
            if let Some(log) = &mut self.log {
                for site in &self.seen.sites[log.sites()..] {
                    log.add_site(site.launcher.origin, site.call, site.is_weighted);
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
            self.add_event(&event);
        }
        if time.is_none() {
            for gpu in std::mem::take(&mut self.host_gpus) {
                self.end_solo(gpu, i64::MAX);
                let Gpu { busy, .. } = &mut self.seen.gpus[gpu];
                let tail = Span::new(busy.end, i64::MAX).intersect(self.time_range);
                let parts = self.observed_parts(gpu, tail).into_iter();
                let parts = parts.flat_map(|part| self.seen.gpus[gpu].blind.events.outside(part));
                self.charge_tails(gpu, parts.collect());
            }
        }
        // No later gap can begin before the earliest time at which a GPU fell idle.
        let ends = self.host_gpus.iter().map(|&at| self.seen.gpus[at].busy.end);
        let horizon = time.map_or(i64::MAX, |_| ends.min().unwrap_or(i64::MIN));
        let threads = &mut self.idle.threads;
        threads.retain(|_, thread| thread.forget_before(horizon));
    }

    #[inline]
    fn add_event(&mut self, event: &Event) {
        if let Some(log) = &mut self.log {
            let is_known = event.launched != Event::UNKNOWN;
            let launched = if is_known {
                event.launched
            } else {
                event.span.start
            };
            log.add(event.site, event.tid, launched, event.span);
        }
        let site = &self.seen.sites[event.site as usize];
        match site.role {
            Role::Wait | Role::Sample => {
                let origin = Origin {
                    range: event.range,
                    ..site.launcher.origin
                };
                let activity = Activity {
                    span: event.span,
                    origin,
                    estimated: site.launcher.estimated,
                };
                let key = (origin.process, event.tid);
                let thread = self.idle.threads.entry(key).or_default();
                if site.role == Role::Wait {
                    thread.add_wait(activity)
                } else {
                    thread.add_sample(activity)
                }
            }
            Role::Aggregate => {
                let bucket = self.seen.empty_buckets.index(event.span.start);
                if let Some((gpu, bucket)) = self.seen.gpus.get_mut(site.gpu).zip(bucket) {
                    gpu.aggregated.resize(self.seen.empty_buckets.ns.len(), 0);
                    gpu.aggregated[bucket] = gpu.aggregated[bucket].saturating_add(event.span.ns());
                }
            }
            _ => self.add_operation(event),
        }
    }

    #[inline]
    fn add_operation(&mut self, event: &Event) {
        let index = event.site as usize;
        let Site {
            role,
            selected,
            gpu,
            client,
            ..
        } = self.seen.sites[index];
        if !self.seen.clients[client].has_run {
            self.add_client(client, event.span.start);
        }
        self.end_solo(gpu, event.span.start);
        let was_idle = self.seen.gpus[gpu].busy.end <= event.span.start;
        let whole_gap = Span::new(self.seen.gpus[gpu].busy.end, event.span.start);
        let gap = whole_gap.intersect(self.time_range);
        if !gap.is_empty() {
            if self.has_losses || self.seen.gpus[gpu].blind.events.touches(gap) {
                for part in self.observed_parts(gpu, whole_gap) {
                    self.close_blind_parts(part, event);
                    for part in self.seen.gpus[gpu].blind.events.outside(part) {
                        self.close_gap(part, event);
                    }
                }
            } else {
                self.close_gap(gap, event);
            }
        }

        let (gpu, client) = (&mut self.seen.gpus[gpu], &mut self.seen.clients[client]);
        let time_range = self.time_range.intersect(client.raw);
        let span = event.span.intersect(time_range);
        let new = gpu.busy.add(event.span).intersect(time_range);
        let is_left_out = |covered: &ProcessCoverage| {
            covered.is_narrowed && !covered.traced.touches(Span::lasting(event.span.start, 1))
        };
        if !selected && client.covered.is_some_and(is_left_out) {
            return;
        }
        gpu.time.busy.add(new);
        let mut is_alone = was_idle;
        for part in gpu.blind.events.inside(new) {
            gpu.time.blind_busy.add(part);
            is_alone = false;
        }
        client.last = Some((index, event.tid));
        if !selected || !time_range.contains(event.span.start) && span.is_empty() {
            return;
        }
        gpu.time.selected.add(span);
        if event.launched != Event::UNKNOWN && event.launched <= event.span.start {
            gpu.time
                .queue_delay
                .add(event.span.start.abs_diff(event.launched), 1.0);
        }
        let usage = &mut client.usage;
        usage.span = usage.span.hull(span);
        usage.running_ns += new.ns();
        usage.operations += 1;
        if role == Role::Collective {
            let new = usage.collective.add(span);
            if let Some(recorder) = &mut self.idle.recorder {
                recorder.add_collective(usage.process, new);
            }
            let origin = self.seen.sites[index].launcher.origin;
            (usage.exposure).add_collective(origin, span.start, new, usage.compute.end);
            usage.kernels.add(span);
            usage.collectives += 1;
        } else if role == Role::Compute {
            usage.exposure.add_compute(usage.compute.add(span));
            usage.kernels.add(span);
            if is_alone
                && (1..=gpu.sm_count / 2).contains(&event.blocks)
                && span.ns() >= MIN_SOLO_NS
            {
                let unused =
                    span.ns() / u64::from(gpu.sm_count) * u64::from(gpu.sm_count - event.blocks);
                gpu.solo = Some((index, unused));
            }
        }
    }

    /// Notes the first operation of a process on a GPU.
    #[cold]
    fn add_client(&mut self, index: usize, time: i64) {
        let client = &mut self.seen.clients[index];
        client.has_run = true;
        if client.covered.is_none() {
            client.traced_since = time;
        }
        self.seen.gpus[client.gpu].clients.push(index);
        if !self.host_gpus.contains(&client.gpu) {
            self.host_gpus.push(client.gpu);
        }
    }

    /// Counts the SM time that a small kernel left unused, if it ended before `time`, when the next
    /// operation starts.
    #[inline]
    fn end_solo(&mut self, gpu: usize, time: i64) {
        let gpu = &mut self.seen.gpus[gpu];
        if let Some((site, unused_ns)) = gpu.solo.take().filter(|_| gpu.busy.end <= time) {
            self.seen.sites[site].launcher.unused_sms.add(unused_ns);
        }
    }

    /// The selected parts of `gap` that lost work cannot have filled. A stopped agent counts its
    /// losses only when it resumes, so the lost work may lie anywhere in a gap that a loss touches.
    /// All of that gap is then unobserved, for as long as the process lived.
    fn observed_parts(&self, gpu: usize, gap: Span) -> Vec<Span> {
        let mut in_doubt = Spans::default();
        let clients = self.seen.gpus[gpu].clients.iter();
        for covered in clients.filter_map(|client| self.seen.clients[*client].covered) {
            if covered.lossy.touches(gap) {
                let end = covered.span.end.max(covered.lossy.end());
                in_doubt.insert(Span::new(covered.span.start, end));
            }
        }
        in_doubt.outside(gap.intersect(self.time_range))
    }

    /// While another process was not traced, the GPU is not known to be idle. The gap still explains a slow step.
    #[cold]
    fn close_blind_parts(&mut self, gap: Span, event: &Event) {
        let site = &self.seen.sites[event.site as usize];
        let (gpu, client) = (
            &mut self.seen.gpus[site.gpu],
            &mut self.seen.clients[site.client],
        );
        for part in client
            .traced_in(gap)
            .flat_map(|own| gpu.blind.events.inside(own))
        {
            gpu.time.blind_gaps_ns += part.ns();
            if site.selected && part.ns() < LONG_GAP_NS {
                client.usage.running_ns += part.ns();
            } else if site.selected {
                self.idle.log_before(part, event, site.launcher.origin);
            }
        }
    }

    /// The part of `gap` in which the process of `event` was traced is charged to it.
    #[inline]
    fn close_gap(&mut self, gap: Span, event: &Event) {
        let site = &mut self.seen.sites[event.site as usize];
        let gpu = &mut self.seen.gpus[site.gpu];
        let client = &mut self.seen.clients[site.client];
        let parts = client.traced_in(gap);
        let mut own_ns = 0;
        for part in parts.clone() {
            own_ns += part.ns();
            gpu.time.idle.add(part);
            if site.selected {
                self.idle
                    .charge_before(part, event, &mut site.launcher, client.usage.operations);
                if part.ns() < LONG_GAP_NS {
                    client.usage.running_ns += part.ns();
                }
            }
        }
        if own_ns < gap.ns() {
            let mut own = Spans::default();
            parts.for_each(|part| own.insert(part));
            let gpu = site.gpu;
            self.charge_tails(gpu, own.outside(gap));
        }
    }

    /// Charges `gaps` to the processes that used the GPU before and were still traced. What is left
    /// was not observed.
    #[cold]
    fn charge_tails(&mut self, gpu: usize, mut gaps: Vec<Span>) {
        let gpu = &mut self.seen.gpus[gpu];
        let since = gpu.busy.end;
        gpu.clients.retain(|client| {
            self.seen.clients[*client]
                .covered
                .is_some_and(|covered| covered.traced.end() > since)
        });
        for &client in gpu.clients.iter().rev() {
            let client = &self.seen.clients[client];
            let Some((covered, (site, tid))) = client.covered.zip(client.last) else {
                continue;
            };
            let raw = gaps.iter().map(|gap| gap.intersect(client.raw));
            for part in raw.flat_map(|gap| covered.traced.inside(gap)) {
                gpu.time.idle.add(part);
                if self.seen.sites[site].selected {
                    self.idle
                        .charge_after(part, self.seen.sites[site].launcher.origin, tid);
                }
            }
            gaps = gaps
                .iter()
                .flat_map(|gap| covered.traced.outside(*gap))
                .collect();
        }
    }
}
