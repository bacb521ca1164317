//! One thing that a GPU ran: finding its launch, and storing both.

use std::rc::Rc;

use gpufl_abi::batch::{self, Direction, Execution, Memory};
use gpufl_store::{Attribution, Device};
use quick_cache::Weighter;
use quick_cache::unsync::Cache;

use super::Shared;
use super::launches::Launch;
use super::process::Process;
use crate::clock::{MILLISECOND, SECOND};
use crate::losses;

/// CUPTI derives a GPU's times from readings of two clocks, so a start can seem this much too early.
const CLOCK_ERROR: u64 = MILLISECOND / 10;
/// A record that ends later than this after we got it has no real time.
const FUTURE: u64 = 60 * SECOND;
const NAME_CACHE_BYTES: u64 = 8 << 20;

pub struct KernelName {
    pub mangled: Box<str>,
    pub readable: Box<str>,
}

#[derive(Clone)]
struct ByLength;

impl Weighter<Vec<u8>, Rc<KernelName>> for ByLength {
    fn weight(&self, key: &Vec<u8>, name: &Rc<KernelName>) -> u64 {
        (128 + key.len() + name.mangled.len() + name.readable.len()) as u64
    }
}

/// Names and devices, which batches repeat.
pub struct Catalog {
    names: Cache<Vec<u8>, Rc<KernelName>, ByLength>,
    devices: Cache<String, Rc<Device>>,
}

impl Catalog {
    pub fn new() -> Self {
        Self {
            names: Cache::with_weighter(4096, NAME_CACHE_BYTES, ByLength),
            devices: Cache::new(256),
        }
    }

    pub fn kernel_name(&mut self, mangled: &[u8]) -> Rc<KernelName> {
        self.names.get(mangled).cloned().unwrap_or_else(|| {
            let text = if mangled.is_empty() {
                "[unnamed kernel]".into()
            } else {
                String::from_utf8_lossy(mangled)
            };
            let name = Rc::new(KernelName {
                readable: gpufl_stacks::demangle(&text).into(),
                mangled: text.into(),
            });
            self.names.insert(mangled.into(), name.clone());
            name
        })
    }

    pub fn device(&mut self, device: &batch::Device, model: &[u8]) -> Rc<Device> {
        let given = |value: u32| Some(value).filter(|&value| value != 0);
        let hex = |bytes: &[u8]| {
            bytes
                .iter()
                .map(|byte| format!("{byte:02x}"))
                .collect::<String>()
        };
        let groups = [0..4, 4..6, 6..8, 8..10, 10..16].map(|group| hex(&device.uuid[group]));
        let device = Rc::new(Device {
            uuid: format!("GPU-{}", groups.join("-")),
            model: String::from_utf8_lossy(&model[..model.len().min(256)]).into(),
            compute_major: given(device.compute_major.into()),
            compute_minor: given(device.compute_major.into()).map(|_| device.compute_minor.into()),
            memory_bytes: Some(device.memory_bytes).filter(|&bytes| bytes != 0),
            sm_count: given(device.sm_count),
            warp_size: given(device.warp_size),
            max_threads_per_sm: given(device.max_threads_per_sm),
            max_blocks_per_sm: given(device.max_blocks_per_sm),
            registers_per_sm: given(device.registers_per_sm),
            shared_bytes_per_sm: given(device.shared_bytes_per_sm),
            reserved_shared_bytes_per_block: given(device.sm_count)
                .map(|_| device.reserved_shared_bytes_per_block),
            driver_version: given(device.driver_version),
        });
        self.devices.insert(device.uuid.clone(), device.clone());
        device
    }

    /// A shim's description of a device that NVML knows less about.
    pub fn complete(&self, device: &Device) -> Option<Rc<Device>> {
        self.devices.get(&device.uuid).cloned()
    }
}

#[derive(Clone)]
pub enum Work {
    Kernel(batch::Kernel, Rc<KernelName>),
    Transfer(batch::Transfer, Option<Rc<Device>>),
}

#[derive(Clone)]
pub struct Operation {
    pub work: Work,
    pub device: Rc<Device>,
    /// What to add to its times to get ours.
    pub clock_offset: i64,
}

impl Operation {
    pub fn execution(&self) -> &Execution {
        match &self.work {
            Work::Kernel(kernel, _) => &kernel.execution,
            Work::Transfer(transfer, _) => &transfer.execution,
        }
    }

    fn is_kernel(&self) -> bool {
        matches!(self.work, Work::Kernel(..))
    }

    fn is_conditional(&self) -> bool {
        self.execution().correlation == 0 && self.execution().graph_node != 0
    }

    /// Its start by our clock and its duration, if its times make sense.
    fn span(&self, now: u64) -> Option<(u64, u64)> {
        let Execution {
            start_ns, end_ns, ..
        } = *self.execution();
        let duration = end_ns.checked_sub(start_ns).filter(|_| start_ns != 0)?;
        let start = start_ns.checked_add_signed(self.clock_offset)?;
        (start.checked_add(duration)? < now + FUTURE).then_some((start, duration))
    }
}

impl Process {
    pub(super) fn operation(&mut self, operation: Operation, shared: &mut Shared) {
        let (execution, id) = (operation.execution(), self.launch_id(&operation));
        let start = operation.span(shared.now).map(|(start, _)| start);
        if let Some(start) = start.filter(|_| execution.graph != 0 && id != 0) {
            self.graphs.note_replay(execution.graph, start, id);
        }
        match self.launches.answer(id, operation.is_kernel()) {
            Some(launch) => self.store_operation(&operation, Some(launch), shared),
            None => self.orphans.add(id, operation, shared.now),
        }
    }

    /// CUPTI gives no id to the body of a conditional node. It waits for the rest of its graph.
    fn launch_id(&mut self, operation: &Operation) -> u64 {
        match operation.is_conditional() {
            true => 0,
            false => self.launches.widen(operation.execution().correlation),
        }
    }

    /// Stores a record that has waited for its launch for long enough.
    pub(super) fn store_orphan(&mut self, operation: &Operation, shared: &mut Shared) {
        let span = operation
            .span(shared.now)
            .filter(|_| operation.is_conditional());
        let launch = span.and_then(|(start, _)| self.replay_at(operation.execution().graph, start));
        self.store_operation(operation, launch, shared);
    }

    /// The launch by which a graph was running at `time`, or else a guess.
    fn replay_at(&mut self, graph: u32, time: u64) -> Option<Launch> {
        let replay = self.graphs.replay_at(graph, time);
        replay
            .and_then(|id| self.launches.answer(id, false))
            .or_else(|| {
                let mut latest =
                    (self.launches).answer(self.launches.last_graph_launch(time)?, false)?;
                Rc::make_mut(latest.site.as_mut()?).attribution = Attribution::Inferred;
                Some(latest)
            })
    }

    fn store_operation(
        &mut self,
        operation: &Operation,
        launch: Option<Launch>,
        shared: &mut Shared,
    ) {
        let span = self.inside.time(operation, operation.span(shared.now));
        let site = match launch {
            Some(Launch { site: None, .. }) => return,
            Some(launch) => launch.site,
            None if shared
                .window
                .contains(&span.map_or(shared.now, |(start, _)| start)) =>
            {
                None
            }
            None => return,
        };
        let site = site.as_deref();
        let weight = site.map_or(1, |site| site.weight);
        let execution = operation.execution();
        let launch_time = site.map(|site| site.time);
        if let Some((site, (start, duration))) = site.zip(span) {
            self.thinned.note(site, start..start + duration, shared.now);
        }
        let start = span
            .map(|(start, _)| start)
            .or(launch_time)
            .unwrap_or(shared.now);
        let launched = launch_time
            .filter(|&time| time <= start + CLOCK_ERROR)
            .map(|time| time.min(start));
        self.lose(losses::RECORD_WITHOUT_LAUNCH, site.is_none().into());
        self.lose(losses::INVALID_TIMESTAMP, span.is_none().into());
        self.lose(
            losses::START_BEFORE_LAUNCH,
            (launch_time.is_some() && launched.is_none()).into(),
        );

        let joined = (execution.graph_node != 0).then(|| {
            let captured = self
                .graphs
                .note_run(execution.graph_node, launch_time.unwrap_or(start));
            shared
                .stacks
                .of_node(site.map(|site| &site.stack), captured)
        });
        let unseen;
        let stack = match joined.as_ref().or(site.map(|site| &site.stack)) {
            Some(stack) => stack,
            None => {
                unseen = shared.stacks.launch_not_seen.clone();
                &unseen
            }
        };
        self.place_inside(operation, span, site, stack, shared);

        let (start, launched) = (
            shared.epoch.timestamp(start),
            launched.map(|time| shared.epoch.timestamp(time)),
        );
        let duration_ns = span.map(|(_, duration)| duration);
        let weighted_ns = duration_ns.unwrap_or(0).saturating_mul(weight.into());
        self.gpu_ns = self.gpu_ns.saturating_add(weighted_ns);
        if weight > 1 {
            self.thinned.estimated_ns = self.thinned.estimated_ns.saturating_add(weighted_ns);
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
                    process: &self.row,
                    stack,
                    device: &operation.device,
                    $($fields)*
                })
            };
        }
        match &operation.work {
            Work::Kernel(kernel, name) => {
                self.launch_count += u64::from(weight);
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
}
