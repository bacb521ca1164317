//! Joins the calls and the GPU's records of one process.
//!
//! A call arrives in [`Process::event`] and a record in [`Process::record`], in either order. The
//! first to come waits in `launches` or `orphans`, and they meet in [`Process::store_operation`].

mod eviction;
mod nccl;
mod unmatched;

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use gpufl_abi::batch::{self, DropReason, Reader, Record, Tag, TracingMode};
use gpufl_abi::call::{Call, Kind, flags};
use gpufl_abi::control::Tracing;
use gpufl_abi::ring::{Event, Loss, Source};

use super::allocations::Allocations;
use super::batch::Batch;
use super::collectives::Collectives;
use super::communicators::Communicators;
use super::coverage::Coverage;
use super::engines::Engines;
use super::extrapolation::Extrapolator;
use super::graphs::Graphs;
use super::launches::{Launch, Launches, Site};
use super::memory::Memory;
use super::operation::Operation;
use super::orphans::Orphans;
use super::ranks::Rank;
use super::rows::Rows;
use super::shapes::Shapes;
use super::shared::Shared;
use super::sites::{self, Sites};
use super::windows::Windows;
use crate::clock::{Epoch, SECOND};
use crate::metrics::ProcessTotals;
use crate::step::{Identity, Item, NativeStack, ProcessKey};
use crate::{losses, states};

/// How long a record waits for its launch, whose thread may have been preempted before the probe.
const ORPHAN_TIMEOUT: u64 = 3 * SECOND;
const MAX_DETAIL_BYTES: usize = 1024;

/// A launch that a probe on libcuda saw. It is stored only once it is clear that the shim, whose
/// probe fires later in the same call, does not report it too, and that it has not failed.
struct HeldLaunch {
    call: Call,
    site: Site,
    /// It counts only if the launch is stored, since the shim may bring its stack.
    is_stack_lost: bool,
    name: Option<Arc<str>>,
}

pub struct Process {
    rows: Rows,
    sites: Sites,
    launches: Launches,
    orphans: Orphans,
    graphs: Graphs,
    coverage: Coverage,
    windows: Windows,
    extrapolator: Extrapolator,
    engines: Engines,
    allocations: Allocations,
    memory: Memory,
    shapes: Shapes,
    collectives: Collectives,
    communicators: Communicators,
    rank: Rank,
    /// By thread.
    held: BTreeMap<u32, HeldLaunch>,
    /// That of the last batch.
    clock_offset: Option<i64>,
}

impl Process {
    pub fn new(key: ProcessKey, identity: Identity, epoch: Epoch) -> Self {
        Self {
            rank: Rank::new(&identity.labels),
            rows: Rows::new(gpufl_store::Process {
                id: identity.id,
                pid: identity.pid,
                name: identity.name,
                start: epoch.timestamp(identity.start),
                labels: identity.labels,
            }),
            sites: Sites::new(key),
            launches: Launches::default(),
            orphans: Orphans::default(),
            graphs: Graphs::default(),
            coverage: Coverage::default(),
            windows: Windows::default(),
            extrapolator: Extrapolator::default(),
            engines: Engines::default(),
            allocations: Allocations::default(),
            memory: Memory::default(),
            shapes: Shapes::default(),
            collectives: Collectives::default(),
            communicators: Communicators::default(),
            held: BTreeMap::new(),
            clock_offset: None,
        }
    }

    pub fn row(&self) -> &gpufl_store::Process {
        self.rows.process()
    }

    pub fn totals(&self) -> ProcessTotals {
        let (state, governed) = (self.coverage.state(), self.windows.governed());
        ProcessTotals {
            communicators: self.communicators.totals(),
            ..self.rows.totals(state, governed, self.extrapolator.total())
        }
    }

    pub fn handle(&mut self, item: Item, shared: &mut Shared) {
        match item {
            Item::Event {
                event,
                native,
                kernel_name,
            } => self.event(&event, native.as_deref(), kernel_name, shared),
            Item::Snapshot { event, native } => self.snapshot(&event, native.as_deref(), shared),
            Item::Operands {
                tid,
                time,
                operands,
            } => self.shapes.enter(tid, time, &operands),
            Item::Batch { time, bytes } => self.batch(time, &bytes, shared),
            Item::Blob(blob, bytes) => self.sites.add_blob(&blob, bytes),
            Item::Python(interpreter) => self.sites.set_interpreter(interpreter),
            Item::Thread { inner, outer } => self.rows.add_thread(inner, outer),
            Item::Unattached { since, until } => self.coverage.set_gap(since..until),
            Item::Untraced {
                since,
                state,
                detail,
            } => self.coverage.presume(since, state, detail),
            Item::Lost { reason, count } => {
                self.shapes.has_losses |= reason == Loss::CallRingFull.name();
                if reason == Loss::ActivityRingFull.name() {
                    shared.ring_full_at = shared.now;
                }
                self.rows.lose(reason, count);
            }
            Item::GraphsWatched => self.graphs.updates.watch(shared.now),
            Item::Started(_) | Item::Ended { .. } => {}
        }
    }

    /// Handles a call or a CPU sample.
    fn event(
        &mut self,
        event: &Event,
        native: Option<&NativeStack>,
        kernel_name: Option<Arc<str>>,
        shared: &mut Shared,
    ) {
        let (call, time, tid) = (&event.call, event.header.time_ns, event.header.tid);
        let (start, duration_ns) = sites::span(event);
        let is_wanted =
            shared.recorded.contains(&start) && call.flags & flags::OUTSIDE_CAPTURE == 0;
        let mut resolve = || {
            self.sites
                .resolve(event, native, &mut self.rows, &mut shared.stacks)
        };
        if event.source == Source::Sample as u8 {
            if shared.recorded.contains(&time) {
                let (site, _) = resolve();
                self.rows.store_cpu_sample(&site, call.args[0], shared);
                self.communicators.add_sample(&site);
            }
            return;
        }
        let from_shim = event.source == Source::Shim as u8;
        if from_shim {
            self.held.remove(&tid);
        }
        let Some(kind) = Kind::from_raw(call.kind) else {
            return self.rows.lose(losses::MALFORMED, 1);
        };
        match kind {
            Kind::NodeCreated => {
                let (site, bytes) = resolve();
                self.memory.blocks.note_launch(&site);
                let linked = self.sites.under_forward(&site, &mut shared.stacks);
                let site = linked.unwrap_or(site);
                let (node, operator) = (call.args[0], self.shapes.capture(call.args[0], &site));
                self.collectives.capture(node, &site);
                (self.graphs).set(node, time, Some(site.stack), operator, bytes);
            }
            Kind::NodeCloned => {
                let [node, original, exec] = call.args;
                self.collectives.clone_node(node, original);
                self.graphs.clone_node(node, original, exec, time)
            }
            Kind::GraphUpdate => match from_shim {
                true => (self.graphs.updates).end(call.args[0], time, call.args[1] != 0),
                false => self.graphs.updates.begin(call.args[0], time),
            },
            Kind::NodeDestroyed => self.graphs.destroy(call.args[0], time),
            Kind::Backward => {
                self.sites
                    .enter_backward(event, native, &mut self.rows, &mut shared.stacks)
            }
            Kind::LaunchFailed => {
                (self.held).retain(|thread, held| (*thread, held.site.time) != (tid, call.args[0]))
            }
            Kind::Launch | Kind::GraphLaunch if !from_shim => {
                let launch = is_wanted.then(|| {
                    let (site, _, is_stack_lost) =
                        self.sites.find(event, native, &mut shared.stacks);
                    HeldLaunch {
                        call: *call,
                        site,
                        is_stack_lost,
                        name: kernel_name,
                    }
                });
                if let Some(earlier) = launch.and_then(|launch| self.held.insert(tid, launch)) {
                    self.store_held(earlier, shared);
                }
            }
            Kind::Launch | Kind::GraphLaunch | Kind::Copy | Kind::Memset => {
                let (site, own_bytes) = is_wanted.then(resolve).unzip();
                if let Some(site) = site.as_ref().filter(|_| call.flags & flags::BLOCKING != 0) {
                    self.rows.store_wait(call, site, duration_ns, shared);
                }
                site.iter()
                    .for_each(|site| self.memory.blocks.note_launch(site));
                let launch = Launch {
                    kind,
                    api: call.api,
                    site: site.map(Rc::new),
                    own_bytes: own_bytes.unwrap_or(0),
                };
                self.launch(call.correlation, launch, shared);
            }
            Kind::Wait if is_wanted => {
                let (site, _) = resolve();
                if !from_shim {
                    self.coverage.note_driver_call(start);
                }
                self.rows.store_wait(call, &site, duration_ns, shared);
            }
            Kind::Alloc | Kind::Free if is_wanted => {
                let (site, _) = resolve();
                let bytes = self.allocations.apply(call, &site);
                self.rows
                    .store_allocation(call, &site, duration_ns, bytes, shared);
            }
            Kind::Wait | Kind::Alloc | Kind::Free => {}
            Kind::Block | Kind::OutOfMemory => {
                let added = self.memory.blocks.add(event, |plain| {
                    (self.sites).resolve(plain, native, &mut self.rows, &mut shared.stacks)
                });
                self.rows.lose(losses::MALFORMED, added.is_none().into());
            }
        }
    }

    /// Keeps a launch for its records, and joins it to those that came first.
    fn launch(&mut self, correlation: u32, launch: Launch, shared: &mut Shared) {
        let id = self.launches.widen(correlation);
        if let Some(displaced) = self.launches.add(id, launch) {
            self.store_unmatched(displaced, false, shared);
        }
        for operation in self.orphans.take(id) {
            self.operation(operation, shared);
        }
    }

    fn batch(&mut self, sent: u64, bytes: &[u8], shared: &mut Shared) {
        let Ok(reader) = Reader::new(bytes) else {
            return self.rows.lose(losses::MALFORMED, 1);
        };
        let mut batch = Batch::new(&reader.header, sent, self.clock_offset);
        self.clock_offset = Some(batch.clock_offset);
        for record in reader {
            let handled = record
                .ok()
                .and_then(|it| self.record(&it, &mut batch, shared));
            self.rows.lose(losses::MALFORMED, handled.is_none().into());
        }
    }

    /// Returns `None` for a malformed record.
    fn record<'a>(
        &mut self,
        record: &Record<'a>,
        batch: &mut Batch<'a>,
        shared: &mut Shared,
    ) -> Option<()> {
        // A later version of the shim may send tags that this agent does not know.
        let Some(tag) = record.tag else {
            return Some(());
        };
        // The shim sends the calls that it holds ahead of all but NVTX's records.
        let is_of_nccl = (Tag::Collective..=Tag::Snapshot).contains(&tag);
        if !matches!(tag, Tag::Name | Tag::Range | Tag::ResourceName) && !is_of_nccl {
            self.coverage.heard_until = batch.sent;
        }
        match tag {
            Tag::Name => batch.add_name(record)?,
            Tag::Device => {
                let (ordinal, device) = batch.add_device(record, &mut shared.catalog)?;
                self.memory.add_device(ordinal, device);
            }
            Tag::Kernel => self.operation(batch.kernel(record, &mut shared.catalog)?, shared),
            Tag::Transfer => self.operation(batch.transfer(record)?, shared),
            // Tracking has turned these into events.
            Tag::KnownCall | Tag::SnapshotPart | Tag::Snapshot => {}
            Tag::Collective => self.collective(record, batch)?,
            Tag::Communicator => (self.communicators).add(
                record.body().ok()?,
                batch.sent,
                self.rows.process(),
                shared,
            )?,
            Tag::Range => self.rows.store_range(&record.body().ok()?, batch, shared)?,
            Tag::ResourceName => {
                self.rows
                    .store_resource_name(&record.body().ok()?, record.text, batch, shared)
            }
            Tag::Dropped => {
                let dropped: batch::Dropped = record.body().ok()?;
                let reason = DropReason::from_raw(dropped.reason)
                    .map_or(losses::SHIM_DROPPED, DropReason::name);
                // A forged count must not overflow the sums over all processes.
                self.rows.lose(reason, dropped.count.min(u32::MAX.into()));
            }
            Tag::State => self.shim_state(record, batch, shared)?,
            Tag::Window => (self.extrapolator).add_window(
                &record.body().ok()?,
                batch,
                self.rows.process(),
                shared,
            )?,
            Tag::EngineState | Tag::CubinPart | Tag::PcSample | Tag::SassCounts | Tag::Counter => {
                self.engines
                    .add_record(record, batch, self.rows.process(), shared)?
            }
        }
        Some(())
    }

    fn shim_state(&mut self, record: &Record, batch: &Batch, shared: &mut Shared) -> Option<()> {
        let state: batch::State = record.body().ok()?;
        let name = match Tracing::from_raw(state.tracing)? {
            Tracing::Traced if state.governed.mode == TracingMode::Windows as u8 => states::SAMPLED,
            other => other.name(),
        };
        let detail =
            String::from_utf8_lossy(&record.text[..record.text.len().min(MAX_DETAIL_BYTES)]);
        let (since, process) = (batch.time(state.since_ns), self.rows.process());
        self.windows.set_governed(state.governed, process.pid);
        match name {
            states::SAMPLED => self.extrapolator.hear(batch.sent, process, shared),
            _ => self.extrapolator.end(since, process, shared),
        }
        let is_in_session = [Tracing::Traced, Tracing::OutsideCapture, Tracing::Exited]
            .map(Tracing::name)
            .contains(&name);
        // Outside the capture range, the state does not say whether there are windows.
        let has_windows = state.governed.mode == TracingMode::Windows as u8;
        (self.graphs.updates).note_gap(!is_in_session || has_windows, batch.sent);
        self.allocations.note_state(name);
        self.shapes.note_state(name, since);
        self.coverage
            .set_from_shim(since, name, &detail, process, shared);
        Some(())
    }

    /// Stores an operation with its launch, or keeps it until the launch comes.
    fn operation(&mut self, operation: Operation, shared: &mut Shared) {
        let execution = operation.execution();
        // No launch has id 0. The operation times out, and by then the rest of its graph has come.
        let id = match operation.is_conditional() {
            true => 0,
            false => self.launches.widen(execution.correlation),
        };
        if execution.graph != 0
            && id != 0
            && let Some((start, _)) = operation.span(shared.now)
        {
            self.graphs.note_replay(execution.graph, start, id);
        }
        match self.launches.find(id, operation.is_kernel()) {
            Some(launch) => self.store_operation(&operation, Some(launch), shared),
            None => self.orphans.add(id, operation, shared.now),
        }
    }

    fn store_operation(
        &mut self,
        operation: &Operation,
        launch: Option<Launch>,
        shared: &mut Shared,
    ) {
        let span = self
            .engines
            .add_execution(operation, operation.span(shared.now));
        let start = span.map_or(shared.now, |(start, _)| start);
        let site = match &launch {
            Some(Launch {
                site: Some(site), ..
            }) => Some(&**site),
            None if shared.recorded.contains(&start) => None,
            _ => return,
        };
        let linked = site.and_then(|site| self.sites.under_forward(site, &mut shared.stacks));
        let site = linked.as_ref().or(site);
        if let Some(site) = site.filter(|site| site.weight > 1) {
            let duration = span.map_or(0, |(_, duration)| duration);
            (self.extrapolator).count(site, duration, operation.is_kernel());
            if span.is_some() {
                (self.windows).extend(site.window, start..start + duration, shared.now);
            }
        }
        let mut is_captured = false;
        let owned;
        let stack = match (operation.execution().graph_node, site) {
            (0, Some(site)) => &site.stack,
            (0, None) => {
                owned = shared.stacks.launch_not_seen.clone();
                &owned
            }
            (node, _) => {
                let captured = self.graphs.note_run(node, site.map_or(start, |it| it.time));
                is_captured = captured.is_some();
                owned = shared.stacks.of_node(site.map(|it| &it.stack), captured);
                &owned
            }
        };
        self.engines
            .add_stack(operation, span, site, stack, self.rows.process(), shared);
        if let Some((site, span)) = site.zip(span).filter(|_| self.shapes.is_in_use()) {
            let captured = (self.graphs).operator(operation.execution().graph_node, site.time);
            self.shapes.add(operation, span, site, stack, captured);
        }
        if let Some((site, span)) = site.zip(span)
            && (self.collectives).add(operation, span, (site, stack), is_captured, shared.now)
        {
            self.communicators.in_graphs |= operation.execution().graph_node != 0;
        }
        self.rows
            .store_operation(operation, span, site, stack, shared);
    }

    /// Stores everything that has timed out by `now`.
    fn expire(&mut self, now: u64, shared: &mut Shared) {
        self.flush_orphans(now.saturating_sub(ORPHAN_TIMEOUT), 0, shared);
        let is_old = |_: &u32, held: &mut HeldLaunch| held.site.time < now.saturating_sub(SECOND);
        for (_, held) in Vec::from_iter(self.held.extract_if(.., is_old)) {
            self.store_held(held, shared);
        }
        self.windows.flush(now, self.rows.process(), shared);
        self.engines.flush(now, self.rows.process(), shared);
        self.shapes.flush(now, self.rows.process(), shared);
        self.collectives.flush(now, self.rows.process(), shared);
        (self.memory).flush(now, &self.sites, self.rows.process(), shared);
    }

    /// No event from before `watermark` can follow.
    pub fn flush(&mut self, watermark: u64, shared: &mut Shared) {
        self.expire(watermark, shared);
        (self.extrapolator).flush(watermark, self.rows.process(), shared);
        (self.communicators).flush(watermark, self.rows.process(), shared);
        self.graphs.forget_destroyed(watermark);
        self.coverage.flush(watermark, self.rows.process(), shared);
        self.rows.store_losses(shared);
    }

    /// The process has exited at `time`, or else the recording is over.
    pub fn finish(mut self, time: Option<u64>, shared: &mut Shared) {
        self.expire(u64::MAX, shared);
        (self.communicators).finish(time, self.rows.process(), shared);
        // A copy of zero bytes has no record. If the shim sent everything at its exit, that is the
        // reason for a copy without one, and it is no loss.
        let flushed = self.coverage.state() == Some(Tracing::Exited.name());
        for launch in std::mem::take(&mut self.launches).into_pending() {
            self.store_unmatched(launch, !flushed, shared);
        }
        let heard_until = time.map_or(shared.now, |_| self.coverage.heard_until);
        (self.extrapolator).flush(shared.now, self.rows.process(), shared);
        (self.extrapolator).end(heard_until, self.rows.process(), shared);
        if time.is_some() {
            self.coverage.note_end(self.rows.process(), shared);
        }
        let end = time.unwrap_or(shared.now);
        self.coverage.store_until(end, self.rows.process(), shared);
        self.rows.store_losses(shared);
    }
}
