//! Numbers each call site, GPU and process at first sight, so that an event needs no lookup.

use foldhash::HashMap;
use gpufl_store::{ProcessId, transfer_operation};

use super::blind::Blind;
use super::gaps::LaunchSite;
use super::model::{DeviceTime, ProcessUsage};
use crate::coverage::{Coverage, ProcessCoverage};
use crate::key::{Detail, Key};
use crate::launches::Kind;
use crate::math::intervals::{Buckets, Span, UnionLength};
use crate::pytorch::is_communication;
use crate::source::{Name, Origin, Source};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Compute,
    Collective,
    Transfer,
    /// The GPU time of an interval whose raw events have expired.
    Aggregate,
    Wait,
    Sample,
}

pub struct Site {
    pub role: Role,
    /// What the call asked for, if it is one.
    pub call: Option<Kind>,
    pub is_weighted: bool,
    pub selected: bool,
    /// Indices into `gpus` and `clients`, or `usize::MAX` for what runs on no GPU.
    pub gpu: usize,
    pub client: usize,
    pub launcher: LaunchSite,
}

/// A GPU.
pub struct Gpu {
    pub time: DeviceTime,
    pub busy: UnionLength,
    pub sm_count: u32,
    /// The clients whose traced time is not yet all accounted for.
    pub clients: Vec<usize>,
    /// A small kernel that has so far run alone: its site, and the SM time that it left unused.
    pub solo: Option<(usize, u64)>,
    /// Busy time from aggregates, by bucket.
    pub aggregated: Vec<u64>,
    pub blind: Blind,
}

/// A process that uses a GPU.
pub struct Client<'a> {
    pub usage: ProcessUsage,
    pub gpu: usize,
    pub covered: Option<&'a ProcessCoverage>,
    pub has_run: bool,
    /// The site and thread of its latest operation.
    pub last: Option<(usize, u32)>,
    /// A live store's coverage lags. Work after its last row shows that tracing went on since then.
    pub traced_since: i64,
    /// The time for which it has raw events. Before that, aggregates stand in.
    pub raw: Span,
}

impl<'a> Client<'a> {
    /// The parts of `span` for which it has raw events and was traced.
    #[inline]
    pub fn traced_in(&self, span: Span) -> impl Iterator<Item = Span> + Clone + use<'a> {
        let raw = span.intersect(self.raw);
        let traced = (self.covered.into_iter()).flat_map(move |covered| covered.traced.inside(raw));
        let since = Span::new(self.traced_since, i64::MAX).intersect(raw);
        traced.chain((!since.is_empty()).then_some(since))
    }
}

pub struct Registry<'a> {
    pub sites: Vec<Site>,
    pub gpus: Vec<Gpu>,
    pub clients: Vec<Client<'a>>,
    /// The buckets of the timeline, with no time in them.
    pub empty_buckets: Buckets,
    source: &'a Source,
    coverage: &'a Coverage,
    blind: HashMap<Name, Blind>,
    by_range: bool,
    site_index: HashMap<Key, u32>,
    gpu_index: HashMap<Name, usize>,
    client_index: HashMap<(ProcessId, usize), usize>,
}

impl<'a> Registry<'a> {
    pub fn new(
        source: &'a Source,
        coverage: &'a Coverage,
        blind: HashMap<Name, Blind>,
        empty_buckets: Buckets,
        by_range: bool,
    ) -> Self {
        Self {
            sites: Vec::new(),
            gpus: Vec::new(),
            clients: Vec::new(),
            empty_buckets,
            source,
            coverage,
            blind,
            by_range,
            site_index: HashMap::default(),
            gpu_index: HashMap::default(),
            client_index: HashMap::default(),
        }
    }

    /// The index of the site of `key`.
    pub fn site(&mut self, key: &Key) -> u32 {
        let origin = Origin {
            range: key.origin.range.filter(|_| self.by_range),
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
            Detail::Kernel(_) if is_communication(&operation) => Role::Collective,
            Detail::Kernel(_) | Detail::GraphReplay => Role::Compute,
            Detail::Transfer { .. } => Role::Transfer,
            Detail::Aggregate(_) => Role::Aggregate,
            Detail::Wait => Role::Wait,
            _ => Role::Sample,
        };
        let (gpu, client) = origin.device.map_or((usize::MAX, usize::MAX), |device| {
            self.place(origin.process, device)
        });
        if let Some(gpu) = self.gpus.get_mut(gpu) {
            gpu.time.estimated |= key.weighted || role == Role::Aggregate;
        }
        let launcher = LaunchSite {
            origin,
            estimated: key.is_estimated(),
            is_upload: *operation == transfer_operation("host_to_device"),
            before_launch: Default::default(),
            queued: Default::default(),
            short_gaps: Default::default(),
            unused_sms: Default::default(),
        };
        let call = match role {
            Role::Aggregate | Role::Sample => None,
            Role::Wait => Some(Kind::Wait),
            _ if detail == Detail::GraphReplay => Some(Kind::Graph),
            _ if launcher.is_upload || *operation == transfer_operation("device_to_host") => {
                Some(Kind::HostCopy)
            }
            _ => Some(Kind::Kernel),
        };
        self.sites.push(Site {
            role,
            call,
            is_weighted: key.weighted,
            selected: key.selected,
            gpu,
            client,
            launcher,
        });
        *self
            .site_index
            .entry(key)
            .or_insert(self.sites.len() as u32 - 1)
    }

    fn place(&mut self, process: ProcessId, device: Name) -> (usize, usize) {
        let gpu = *self.gpu_index.entry(device).or_insert_with(|| {
            let known = self
                .source
                .catalog
                .devices
                .get(&*self.source.names.text(device));
            self.gpus.push(Gpu {
                time: DeviceTime {
                    uuid: device,
                    busy: self.empty_buckets.clone(),
                    blind_busy: self.empty_buckets.clone(),
                    blind_gaps_ns: 0,
                    idle: self.empty_buckets.clone(),
                    selected: UnionLength::default(),
                    queue_delay: Default::default(),
                    estimated: false,
                },
                busy: UnionLength::default(),
                sm_count: known.and_then(|device| device.sm_count).unwrap_or(0),
                clients: Vec::new(),
                solo: None,
                aggregated: Vec::new(),
                blind: self.blind.remove(&device).unwrap_or_default(),
            });
            self.gpus.len() - 1
        });
        let client = *self.client_index.entry((process, gpu)).or_insert_with(|| {
            let covered = self.coverage.processes.get(&process);
            let usage = ProcessUsage {
                process,
                device,
                span: Span::default(),
                compute: UnionLength::default(),
                collective: UnionLength::default(),
                kernels: UnionLength::default(),
                collectives: 0,
                exposure: Default::default(),
                operations: 0,
                running_ns: 0,
            };
            let lagging = covered.filter(|covered| !covered.is_narrowed);
            let traced_since = lagging.map_or(i64::MAX, |covered| covered.span.end);
            self.clients.push(Client {
                usage,
                gpu,
                covered,
                has_run: false,
                last: None,
                traced_since,
                raw: Span::new(i64::MAX, i64::MAX),
            });
            self.clients.len() - 1
        });
        (gpu, client)
    }
}
