//! Writes the rows of one process, and keeps its totals and its counts of losses.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;
use gpufl_abi::api::APIS;
use gpufl_abi::batch::{self, Direction, Governed, Memory, Payload, RangeKind, Resource};
use gpufl_abi::call::{Call, Kind};
use gpufl_abi::ring::Shape;
use gpufl_store::{
    Allocation, Attribution, Bits, CpuSample, GRAPH_REPLAY, Process, Stack, UntimedLaunch, Wait,
};

use super::batch::Batch;
use super::extrapolation::Estimate;
use super::launches::Site;
use super::operation::{Operation, Work};
use super::shared::Shared;
use crate::clock::MILLISECOND;
use crate::losses;
use crate::metrics::ProcessTotals;

/// CUPTI derives a GPU's times from readings of two clocks, so a start can seem this much too early.
const CLOCK_ERROR: u64 = MILLISECOND / 10;

pub struct Rows {
    process: Process,
    /// Each thread's id in our PID namespace, by its id in the process's own.
    outer_threads: HashMap<u32, u32>,
    /// These two leave out the operations of windows.
    gpu_ns: u64,
    launch_count: u64,
    /// The counts that have not been stored yet.
    losses: BTreeMap<&'static str, u64>,
}

fn api_name(call: &Call) -> &'static str {
    APIS.get(usize::from(call.api)).map_or("", |api| api.name)
}

impl Rows {
    pub fn new(process: Process) -> Self {
        Self {
            process,
            outer_threads: HashMap::default(),
            gpu_ns: 0,
            launch_count: 0,
            losses: BTreeMap::new(),
        }
    }

    pub fn process(&self) -> &Process {
        &self.process
    }

    pub fn labels_mut(&mut self) -> &mut gpufl_store::Labels {
        &mut self.process.labels
    }

    pub fn totals(
        &self,
        state: Option<&'static str>,
        governed: Governed,
        estimate: Estimate,
    ) -> ProcessTotals {
        ProcessTotals {
            process: self.process.clone(),
            state,
            gpu_ns: self.gpu_ns.saturating_add(estimate.gpu_ns as u64),
            launches: self.launch_count.saturating_add(estimate.launches as u64),
            estimated_ns: estimate.gpu_ns as u64,
            governed,
            communicators: Vec::new(),
        }
    }

    pub fn add_thread(&mut self, inner: u32, outer: u32) {
        self.outer_threads.insert(inner, outer);
    }

    pub fn outer_thread(&self, inner: u32) -> u32 {
        self.outer_threads.get(&inner).copied().unwrap_or(inner)
    }

    #[inline]
    pub fn lose(&mut self, reason: &'static str, count: u64) {
        if count > 0 {
            let total = self.losses.entry(reason).or_default();
            *total = total.saturating_add(count);
        }
    }

    pub fn store_losses(&mut self, shared: &mut Shared) {
        for (reason, count) in std::mem::take(&mut self.losses) {
            shared.store_loss(Some(&self.process), reason, count);
        }
    }

    /// Writes a row of `kernels` or `transfers`. `span` is its start and duration, if they are valid.
    #[inline]
    pub fn store_operation(
        &mut self,
        operation: &Operation,
        span: Option<(u64, u64)>,
        site: Option<&Site>,
        stack: &Stack,
        shared: &mut Shared,
    ) {
        let execution = operation.execution();
        let launch_time = site.map(|site| site.time);
        let start = span
            .map(|(start, _)| start)
            .or(launch_time)
            .unwrap_or(shared.now);
        let launched = launch_time
            .filter(|&time| time <= start + CLOCK_ERROR)
            .map(|time| shared.epoch.timestamp(time.min(start)));
        let is_early = launch_time.is_some() && launched.is_none();
        self.lose(losses::RECORD_WITHOUT_LAUNCH, site.is_none().into());
        self.lose(losses::INVALID_TIMESTAMP, span.is_none().into());
        self.lose(losses::START_BEFORE_LAUNCH, is_early.into());

        let start = shared.epoch.timestamp(start);
        let duration_ns = span.map(|(_, duration)| duration);
        let weight = site.map_or(1, |site| site.weight);
        if weight == 1 {
            self.gpu_ns = self.gpu_ns.saturating_add(duration_ns.unwrap_or(0));
            self.launch_count += u64::from(operation.is_kernel());
        }
        let graph_id = Some(execution.graph).filter(|&id| id != 0);
        let graph_node_id = Some(execution.graph_node).filter(|&id| id != 0);
        // The columns that the tables share.
        macro_rules! store {
            ($row:ident { $($fields:tt)* }) => {
                shared.writer.push(&gpufl_store::$row {
                    start,
                    duration_ns,
                    stream: execution.stream,
                    attribution: site.map_or(Attribution::None, |site| site.attribution),
                    weight: weight.into(),
                    launched,
                    tid: site.map(|site| site.tid),
                    correlation_id: execution.correlation,
                    range_path: site.and_then(|site| site.ranges.as_deref()),
                    process: &self.process,
                    stack,
                    device: &operation.device,
                    $($fields)*
                })
            };
        }
        match &operation.work {
            Work::Kernel(kernel, name) => {
                store!(Kernel {
                    name: &name.readable,
                    mangled_name: &name.mangled,
                    grid_x: kernel.grid[0],
                    grid_y: kernel.grid[1],
                    grid_z: kernel.grid[2],
                    block_x: kernel.block[0],
                    block_y: kernel.block[1],
                    block_z: kernel.block[2],
                    registers: kernel.registers,
                    static_shared_bytes: kernel.static_shared_bytes,
                    dynamic_shared_bytes: kernel.dynamic_shared_bytes,
                    local_bytes: kernel.local_bytes,
                    shared_config_bytes: kernel.shared_config_bytes,
                    graph_id,
                    graph_node_id,
                });
            }
            Work::Transfer(transfer, peer) => {
                let memory = |raw| Memory::from_raw(raw).unwrap_or(Memory::Unknown).name();
                store!(Transfer {
                    direction: Direction::from_raw(transfer.direction)
                        .unwrap_or(Direction::Unknown)
                        .name(),
                    bytes: transfer.bytes,
                    source: memory(transfer.source),
                    destination: memory(transfer.destination),
                    peer: peer.as_deref(),
                    graph_id,
                    graph_node_id,
                });
            }
        }
    }

    /// Writes a launch that has no record from the GPU.
    pub fn store_untimed(
        &mut self,
        call: &Call,
        site: &Site,
        name: Option<Arc<str>>,
        shared: &mut Shared,
    ) {
        self.launch_count += u64::from(site.weight);
        let name = name.map(|mangled| shared.catalog.kernel_name(mangled.as_bytes()));
        let shape = Shape::unpack([call.args[1], call.args[2]]);
        let known = |size| Some(size).filter(|_| shape.grid != [0; 3]);
        let ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]) =
            (shape.grid.map(known), shape.block.map(known));
        shared.writer.push(&UntimedLaunch {
            start: shared.epoch.timestamp(site.time),
            api: api_name(call),
            name: name
                .as_ref()
                .map(|name| &*name.readable)
                .or((call.kind == Kind::GraphLaunch as u8).then_some(GRAPH_REPLAY)),
            grid_x,
            grid_y,
            grid_z,
            block_x,
            block_y,
            block_z,
            dynamic_shared_bytes: known(shape.shared_bytes),
            tid: site.tid,
            range_path: site.ranges.as_deref(),
            weight: site.weight.into(),
            process: &self.process,
            stack: &site.stack,
        });
    }

    pub fn store_wait(&self, call: &Call, site: &Site, duration_ns: u64, shared: &mut Shared) {
        shared.writer.push(&Wait {
            start: shared.epoch.timestamp(site.time),
            duration_ns,
            api: api_name(call),
            tid: site.tid,
            correlation_id: Some(call.correlation).filter(|&id| id != 0),
            range_path: site.ranges.as_deref(),
            weight: site.weight.into(),
            process: &self.process,
            stack: &site.stack,
        });
    }

    /// `bytes` is the size of what is allocated or freed, if it is known.
    pub fn store_allocation(
        &self,
        call: &Call,
        site: &Site,
        duration_ns: u64,
        bytes: Option<u64>,
        shared: &mut Shared,
    ) {
        let ([address, _, memory], freed) = (call.args, call.kind == Kind::Free as u8);
        shared.writer.push(&Allocation {
            start: shared.epoch.timestamp(site.time),
            duration_ns,
            api: api_name(call),
            freed,
            address: Bits(address),
            bytes,
            memory: Memory::from_raw(memory as u8)
                .unwrap_or(Memory::Unknown)
                .name(),
            tid: site.tid,
            range_path: site.ranges.as_deref(),
            weight: site.weight.into(),
            process: &self.process,
            stack: &site.stack,
        });
    }

    pub fn store_cpu_sample(&self, site: &Site, period_ns: u64, shared: &mut Shared) {
        shared.writer.push(&CpuSample {
            time: shared.epoch.timestamp(site.time),
            period_ns,
            tid: site.tid,
            range_path: site.ranges.as_deref(),
            weight: 1.0,
            process: &self.process,
            stack: &site.stack,
        });
    }

    /// Writes an NVTX range. Returns `None` if it is malformed.
    pub fn store_range(
        &self,
        range: &batch::Range,
        batch: &Batch<'_>,
        shared: &mut Shared,
    ) -> Option<()> {
        let (start, end) = (batch.time(range.start_ns), batch.time(range.end_ns));
        let payload = |kind: Payload| (range.payload_type == kind as u8).then_some(range.payload);
        if start < shared.recorded.end && end >= shared.recorded.start {
            shared.writer.push(&gpufl_store::Range {
                start: shared.epoch.timestamp(start),
                duration_ns: end.checked_sub(start)?,
                name: &batch.text(range.name).unwrap_or_default(),
                domain: batch.text(range.domain).as_deref(),
                kind: RangeKind::from_raw(range.kind)?.name(),
                tid: self.outer_thread(range.start_thread),
                end_tid: self.outer_thread(range.end_thread),
                depth: range.depth,
                category: Some(range.category).filter(|&category| category != 0),
                category_name: batch.text(range.category_name).as_deref(),
                color: (range.has_color != 0).then_some(range.color),
                payload_unsigned: payload(Payload::Unsigned).map(Bits),
                payload_signed: payload(Payload::Signed).map(|bits| bits as i64),
                payload_float: payload(Payload::Float).map(f64::from_bits),
                process: &self.process,
            });
        }
        Some(())
    }

    pub fn store_resource_name(
        &self,
        named: &batch::ResourceName,
        name: &[u8],
        batch: &Batch,
        shared: &mut Shared,
    ) {
        let resource = Resource::from_raw(named.resource).unwrap_or(Resource::Other);
        shared.writer.push(&gpufl_store::ResourceName {
            time: shared.clamped_timestamp(batch.sent),
            resource: resource.name(),
            id: Bits(match resource {
                Resource::Thread => self.outer_thread(named.id as u32).into(),
                _ => named.id,
            }),
            name: &String::from_utf8_lossy(name),
            domain: batch.text(named.domain).as_deref(),
            process: &self.process,
        });
    }
}
