//! Numbers each call site, GPU and process at first sight, so that an event needs no lookup.

use gpufl_store::{ProcessId, transfer_operation};

use super::Sweep;
use crate::gather::coverage::Covered;
use crate::gather::{Detail, Key};
use crate::math::intervals::{Cover, Span};
use crate::source::{Name, Origin};
use crate::timeline::gaps::Launcher;
use crate::timeline::{DeviceTime, Tenant};
use crate::words::kernel_name::is_collective;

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
    pub selected: bool,
    /// Indices into `lanes` and `guests`, for work on a GPU.
    pub lane: usize,
    pub guest: usize,
    pub launcher: Launcher,
}

/// A GPU.
pub struct Lane {
    pub time: DeviceTime,
    pub busy: Cover,
    pub sm_count: u32,
    /// The guests whose traced time is not yet all accounted for.
    pub guests: Vec<usize>,
    /// A small kernel that has so far run alone: its site, and the SM time that it left unused.
    pub solo: Option<(usize, u64)>,
    /// GPU time from aggregates, by step.
    pub aggregated: Vec<u64>,
}

/// A process on a GPU.
pub struct Guest<'a> {
    pub tenant: Tenant,
    pub lane: usize,
    pub covered: Option<&'a Covered>,
    /// The site and thread of its latest operation.
    pub last: Option<(usize, u32)>,
    /// A live store's coverage lags. Work after its last row shows that tracing went on since then.
    pub traced_since: i64,
    /// The time for which it has raw events. Before that, aggregates stand in.
    pub raw: Span,
}

impl Sweep<'_> {
    pub(super) fn site(&mut self, key: &Key) -> u32 {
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
                operations: 0,
                running_ns: 0,
            };
            let traced_since = covered.map_or(i64::MAX, |covered| covered.span.end);
            self.guests.push(Guest {
                tenant,
                lane,
                covered,
                last: None,
                traced_since,
                raw: Span::new(i64::MAX, i64::MAX),
            });
            self.guests.len() - 1
        });
        (lane, guest)
    }
}
