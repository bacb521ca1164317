//! What becomes of each call and CPU sample.

use std::rc::Rc;
use std::sync::Arc;

use gpufl_abi::api::APIS;
use gpufl_abi::batch::Memory;
use gpufl_abi::call::{Call, Kind, flags};
use gpufl_abi::ring::{Event, Shape, Source};
use gpufl_store::{Allocation, Attribution, Bits, CpuSample, GRAPH_REPLAY, UntimedLaunch, Wait};

use super::Shared;
use super::launches::{Launch, Site};
use super::process::Process;
use super::stacks::Seam;
use crate::clock::SECOND;
use crate::losses;
use crate::step::NativeStack;

/// A launch that a probe on libcuda saw. It is stored only once it is clear that the shim, whose
/// probe fires later in the same call, does not report it too.
pub struct HeldLaunch {
    call: Call,
    site: Site,
    name: Option<Arc<str>>,
}

fn api_name(call: &Call) -> &'static str {
    APIS.get(usize::from(call.api)).map_or("", |api| api.name)
}

/// When the call began, and how long it took.
fn span(event: &Event) -> (u64, u64) {
    let lag = u64::from((event.header.time_ns as u32).wrapping_sub(event.call.ended_ns));
    let ended = event
        .header
        .time_ns
        .saturating_sub(if event.call.ended_ns != 0 && lag < SECOND {
            lag
        } else {
            0
        });
    let duration = event.call.duration_ns.min(ended);
    (ended - duration, duration)
}

impl Process {
    pub(super) fn event(
        &mut self,
        event: &Event,
        native: Option<&NativeStack>,
        kernel_name: Option<Arc<str>>,
        shared: &mut Shared,
    ) {
        let call = &event.call;
        let (start, duration_ns) = span(event);
        if event.source == Source::Sample as u8 {
            return self.sample(event, native, shared);
        }
        let from_shim = event.source == Source::Shim as u8;
        if from_shim {
            self.held.remove(&event.header.tid);
        }
        let Some(kind) = Kind::from_raw(call.kind) else {
            return self.lose(losses::MALFORMED, 1);
        };
        let wanted = shared.window.contains(&start) && call.flags & flags::OUTSIDE_CAPTURE == 0;
        match kind {
            Kind::NodeCreated => {
                let (site, bytes) = self.site(event, native, shared);
                self.graphs
                    .set(call.args[0], event.header.time_ns, Some(site.stack), bytes);
            }
            Kind::NodeCloned => {
                self.graphs
                    .clone_node(call.args[0], call.args[1], event.header.time_ns)
            }
            Kind::NodeDestroyed => self.graphs.destroy(call.args[0], event.header.time_ns),
            Kind::Backward => self.enter_backward(event, native, shared),
            Kind::Launch | Kind::GraphLaunch if !from_shim => {
                let launch = wanted.then(|| HeldLaunch {
                    call: *call,
                    site: self.site(event, native, shared).0,
                    name: kernel_name,
                });
                if let Some(earlier) =
                    launch.and_then(|launch| self.held.insert(event.header.tid, launch))
                {
                    self.release_held(earlier, shared);
                }
            }
            Kind::Launch | Kind::GraphLaunch | Kind::Copy | Kind::Memset => {
                let (site, own_bytes) = wanted.then(|| self.site(event, native, shared)).unzip();
                if let Some(site) = site.as_ref().filter(|_| call.flags & flags::BLOCKING != 0) {
                    self.store_wait(call, site, duration_ns, shared);
                }
                self.launched(
                    call,
                    Launch {
                        kind,
                        api: call.api,
                        site: site.map(Rc::new),
                        own_bytes: own_bytes.unwrap_or(0),
                    },
                    shared,
                );
            }
            Kind::Wait if wanted => {
                self.coverage.used_driver |= !from_shim && !self.coverage.is_traced_at(start);
                let (site, _) = self.site(event, native, shared);
                self.store_wait(call, &site, duration_ns, shared);
            }
            Kind::Alloc | Kind::Free if wanted => {
                let (site, _) = self.site(event, native, shared);
                self.store_allocation(call, &site, duration_ns, shared);
            }
            Kind::Wait | Kind::Alloc | Kind::Free => {}
        }
    }

    /// Also returns the memory of a stack that had to be made for it.
    fn site(
        &mut self,
        event: &Event,
        native: Option<&NativeStack>,
        shared: &mut Shared,
    ) -> (Site, u32) {
        let named = shared.stacks.of_event(self.key, event, native, &self.blobs);
        let tid = event.header.tid;
        self.lose(losses::STACK_LOST, named.lost.into());
        let attribution = if named.found {
            Attribution::Exact
        } else {
            Attribution::None
        };
        let mut site = Site {
            time: span(event).0,
            tid,
            stack: named.stack,
            attribution,
            ranges: self.blobs.ranges(event),
            weight: event.call.weight.max(1),
            window: event.call.args[0] as u32,
        };
        let mut bytes = named.new_bytes;
        if !named.on_autograd_thread {
            if !named.inside_backward && !named.lost && event.source != Source::Sample as u8 {
                self.backward.leave(tid, site.time);
            }
        } else if let Some((caller, has_rival)) = self.backward.caller_at(site.time) {
            (site.stack, bytes) = shared
                .stacks
                .join(&caller.stack, Seam::Backward, &site.stack);
            site.ranges = match (&caller.ranges, site.ranges) {
                (Some(outer), Some(inner)) => {
                    Some(format!("{outer}{}{inner}", gpufl_store::RANGE_SEPARATOR).into())
                }
                (outer, inner) => inner.or_else(|| outer.clone()),
            };
            if has_rival {
                site.attribution = Attribution::Inferred;
            }
        }
        let path_bytes = site.ranges.as_deref().map_or(0, str::len) as u32;
        (site, bytes + path_bytes)
    }

    fn enter_backward(&mut self, event: &Event, native: Option<&NativeStack>, shared: &mut Shared) {
        // A call from an autograd thread, as in checkpointing, is part of the pass that is running.
        if !shared
            .stacks
            .of_event(self.key, event, native, &self.blobs)
            .on_autograd_thread
        {
            let (site, _) = self.site(event, native, shared);
            self.backward.enter(site);
        }
    }

    fn sample(&mut self, event: &Event, native: Option<&NativeStack>, shared: &mut Shared) {
        if shared.window.contains(&event.header.time_ns) {
            let (site, _) = self.site(event, native, shared);
            shared.writer.push(&CpuSample {
                time: shared.epoch.timestamp(site.time),
                period_ns: event.call.args[0],
                tid: site.tid,
                range_path: site.ranges.as_deref(),
                weight: 1.0,
                process: &self.row,
                stack: &site.stack,
            });
        }
    }

    fn launched(&mut self, call: &Call, launch: Launch, shared: &mut Shared) {
        let id = self.launches.widen(call.correlation);
        if let Some(displaced) = self.launches.add(id, launch) {
            self.give_up_on(displaced, false, shared);
        }
        for operation in self.orphans.take(id) {
            self.operation(operation, shared);
        }
    }

    /// Counts a call whose record will never come. A launch still shows under its line.
    pub(super) fn give_up_on(&mut self, launch: Launch, counts_copies: bool, shared: &mut Shared) {
        let Some(site) = launch.site else { return };
        let is_launch = matches!(launch.kind, Kind::Launch | Kind::GraphLaunch);
        self.lose(
            losses::LAUNCH_WITHOUT_RECORD,
            (is_launch || counts_copies).into(),
        );
        if is_launch {
            let call = Call {
                kind: launch.kind as u8,
                api: launch.api,
                ..Call::default()
            };
            self.store_untimed(&call, &site, None, shared);
        }
    }

    fn store_wait(&self, call: &Call, site: &Site, duration_ns: u64, shared: &mut Shared) {
        shared.writer.push(&Wait {
            start: shared.epoch.timestamp(site.time),
            duration_ns,
            api: api_name(call),
            tid: site.tid,
            correlation_id: Some(call.correlation).filter(|&id| id != 0),
            range_path: site.ranges.as_deref(),
            weight: site.weight.into(),
            process: &self.row,
            stack: &site.stack,
        });
    }

    fn store_allocation(
        &mut self,
        call: &Call,
        site: &Site,
        duration_ns: u64,
        shared: &mut Shared,
    ) {
        let ([address, size, memory], freed) = (call.args, call.kind == Kind::Free as u8);
        self.allocations.note_call(site.time, site.weight > 1);
        let bytes = if freed {
            self.allocations.remove(address)
        } else {
            self.allocations.insert(address, size);
            Some(size)
        };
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
            process: &self.row,
            stack: &site.stack,
        });
    }

    /// Stores the held launches that were made before `time`.
    pub(super) fn store_held(&mut self, time: u64, shared: &mut Shared) {
        for (_, launch) in self
            .held
            .extract_if(.., |_, launch| launch.site.time < time)
            .collect::<Vec<_>>()
        {
            self.release_held(launch, shared);
        }
    }

    fn release_held(&mut self, held: HeldLaunch, shared: &mut Shared) {
        if !self.coverage.is_traced_at(held.site.time) {
            self.coverage.used_driver = true;
            self.store_untimed(&held.call, &held.site, held.name, shared);
        }
    }

    fn store_untimed(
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
            process: &self.row,
            stack: &site.stack,
        });
    }
}
