//! Reads a batch from the shim. Its bytes are untrusted.

use std::borrow::Cow;
use std::rc::Rc;

use gpufl_abi::batch::{
    self, Direction, DropReason, Header, Payload, RangeKind, Reader, Record, Resource, Tag,
};
use gpufl_abi::control::Tracing;
use gpufl_store::{Bits, Device};

use super::Shared;
use super::operation::{KernelName, Operation, Work};
use super::process::Process;
use super::thinning::state_name;
use crate::clock::{self, MILLISECOND};
use crate::losses;

/// The noise of reading two clocks. A smaller change is ignored, so that it cannot reorder kernels.
const CLOCK_NOISE: u64 = MILLISECOND / 20;
const MAX_DEVICES: usize = 64;
const MAX_DETAIL_BYTES: usize = 1024;

/// What a batch has defined so far.
#[derive(Default)]
pub struct Context<'a> {
    /// Each name, and the kernel's name that was made from it.
    names: Vec<(&'a [u8], Option<Rc<KernelName>>)>,
    devices: Vec<(u32, Rc<Device>)>,
    /// When the batch was sent.
    pub sent: u64,
    clock_offset: i64,
}

impl<'a> Context<'a> {
    pub fn text(&self, index: u32) -> Option<Cow<'a, str>> {
        Some(String::from_utf8_lossy(
            self.names.get((index as usize).checked_sub(1)?)?.0,
        ))
    }

    pub fn kernel_name(&mut self, index: u32, shared: &mut Shared) -> Option<Rc<KernelName>> {
        let Some(index) = (index as usize).checked_sub(1) else {
            return Some(shared.catalog.kernel_name(b""));
        };
        let (text, name) = self.names.get_mut(index)?;
        let name = name.get_or_insert_with(|| shared.catalog.kernel_name(text));
        Some(name.clone())
    }

    pub fn device(&self, id: u32) -> Option<Rc<Device>> {
        self.devices
            .iter()
            .find(|(known, _)| *known == id)
            .map(|(_, device)| device.clone())
    }

    /// A time of the shim's by our clock. It cannot be later than the batch.
    pub fn time(&self, time: u64) -> u64 {
        time.saturating_add_signed(self.clock_offset).min(self.sent)
    }
}

impl Process {
    pub(super) fn batch(&mut self, sent: u64, bytes: &[u8], shared: &mut Shared) {
        let Ok(reader) = Reader::new(bytes) else {
            return self.lose(losses::MALFORMED, 1);
        };
        let mut context = Context {
            sent,
            clock_offset: self.clock_offset(&reader.header, sent),
            ..Context::default()
        };
        for record in reader {
            if record
                .ok()
                .and_then(|record| self.record(record, &mut context, shared))
                .is_none()
            {
                self.lose(losses::MALFORMED, 1);
            }
        }
    }

    fn clock_offset(&mut self, header: &Header, sent: u64) -> i64 {
        let offset = clock::batch_time(header, sent).wrapping_sub(header.clock_ns) as i64;
        *self.clock_offset.insert(
            self.clock_offset
                .filter(|known| known.abs_diff(offset) < CLOCK_NOISE)
                .unwrap_or(offset),
        )
    }

    /// Returns `None` for a record that makes no sense.
    fn record<'a>(
        &mut self,
        record: Record<'a>,
        context: &mut Context<'a>,
        shared: &mut Shared,
    ) -> Option<()> {
        let clock_offset = context.clock_offset;
        match record.tag {
            Some(Tag::Name) => {
                (record.body::<batch::Name>().ok()?.index as usize == context.names.len() + 1)
                    .then_some(())?;
                context.names.push((record.text, None));
            }
            Some(Tag::Device) => {
                let device: batch::Device = record
                    .body()
                    .ok()
                    .filter(|_| context.devices.len() < MAX_DEVICES)?;
                context
                    .devices
                    .push((device.id, shared.catalog.device(&device, record.text)));
            }
            Some(Tag::Kernel) => {
                let kernel: batch::Kernel = record.body().ok()?;
                let name = context.kernel_name(kernel.name, shared)?;
                let device = context.device(kernel.execution.device)?;
                let operation = Operation {
                    work: Work::Kernel(kernel, name),
                    device,
                    clock_offset,
                };
                self.operation(operation, shared);
            }
            Some(Tag::Transfer) => {
                let transfer: batch::Transfer = record.body().ok()?;
                let peer = context
                    .device(transfer.peer_device)
                    .filter(|_| transfer.direction == Direction::Peer as u8);
                let device = context.device(transfer.execution.device)?;
                self.operation(
                    Operation {
                        work: Work::Transfer(transfer, peer),
                        device,
                        clock_offset,
                    },
                    shared,
                );
            }
            // Tracking has made events of these.
            Some(Tag::KnownCall) => {}
            Some(Tag::Range) => self.range(&record.body().ok()?, context, shared)?,
            Some(Tag::ResourceName) => {
                let named: batch::ResourceName = record.body().ok()?;
                let resource = Resource::from_raw(named.resource).unwrap_or(Resource::Other);
                shared.writer.push(&gpufl_store::ResourceName {
                    time: shared.epoch.timestamp(context.sent.clamp(
                        shared.window.start.min(shared.window.end),
                        shared.window.end,
                    )),
                    resource: resource.name(),
                    id: Bits(if resource == Resource::Thread {
                        self.outer_thread(named.id as u32).into()
                    } else {
                        named.id
                    }),
                    name: &String::from_utf8_lossy(record.text),
                    domain: context.text(named.domain).as_deref(),
                    process: &self.row,
                });
            }
            Some(Tag::Dropped) => {
                let dropped: batch::Dropped = record.body().ok()?;
                // A forged count must not overflow the sums over all processes.
                self.lose(
                    DropReason::from_raw(dropped.reason)
                        .map_or(losses::SHIM_DROPPED, DropReason::name),
                    dropped.count.min(u32::MAX.into()),
                );
            }
            Some(Tag::State) => {
                let state: batch::State = record.body().ok()?;
                let detail = String::from_utf8_lossy(
                    &record.text[..record.text.len().min(MAX_DETAIL_BYTES)],
                );
                let name = state_name(Tracing::from_raw(state.tracing)?, state.governed);
                self.governed(state.governed);
                self.note_state(name);
                self.coverage.shim_says(
                    context.time(state.since_ns),
                    name,
                    &detail,
                    &self.row,
                    shared,
                );
            }
            Some(
                Tag::EngineState | Tag::CubinPart | Tag::PcSample | Tag::SassCounts | Tag::Counter,
            ) => self.engine_record(&record, context, shared)?,
            // From a later shim.
            None => {}
        }
        Some(())
    }

    /// In any state but these, the shim has ended its session of CUPTI or is about to.
    fn note_state(&mut self, state: &str) {
        let unbroken = [Tracing::Traced, Tracing::OutsideCapture, Tracing::Exited];
        if !unbroken.map(Tracing::name).contains(&state) {
            self.allocations.note_break();
        }
    }

    fn outer_thread(&self, inner: u32) -> u32 {
        self.outer_threads.get(&inner).copied().unwrap_or(inner)
    }

    fn range(
        &self,
        range: &batch::Range,
        context: &Context<'_>,
        shared: &mut Shared,
    ) -> Option<()> {
        let (start, end) = (context.time(range.start_ns), context.time(range.end_ns));
        let payload = |kind: Payload| (range.payload_type == kind as u8).then_some(range.payload);
        if start < shared.window.end && end >= shared.window.start {
            shared.writer.push(&gpufl_store::Range {
                start: shared.epoch.timestamp(start),
                duration_ns: end.checked_sub(start)?,
                name: &context.text(range.name).unwrap_or_default(),
                domain: context.text(range.domain).as_deref(),
                kind: RangeKind::from_raw(range.kind)?.name(),
                tid: self.outer_thread(range.start_thread),
                end_tid: self.outer_thread(range.end_thread),
                depth: range.depth,
                category: Some(range.category).filter(|&category| category != 0),
                category_name: context.text(range.category_name).as_deref(),
                color: (range.has_color != 0).then_some(range.color),
                payload_unsigned: payload(Payload::Unsigned).map(Bits),
                payload_signed: payload(Payload::Signed).map(|bits| bits as i64),
                payload_float: payload(Payload::Float).map(f64::from_bits),
                process: &self.row,
            });
        }
        Some(())
    }
}
