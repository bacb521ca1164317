//! Decodes the records of one batch from the shim, which refer to its names and devices by index.
//!
//! The bytes are untrusted. Each method returns `None` for a malformed record.

use std::borrow::Cow;
use std::rc::Rc;

use gpufl_abi::batch::{self, Direction, Header, Record};
use gpufl_store::Device;

use super::catalog::{Catalog, KernelName};
use super::operation::{Operation, Work};
use crate::clock::{self, MILLISECOND};

/// The noise of reading two clocks. A smaller change is ignored, so that it cannot reorder kernels.
const CLOCK_NOISE: u64 = MILLISECOND / 20;
const MAX_DEVICES: usize = 64;

pub struct Batch<'a> {
    /// Each name, and the kernel's name that was made from it.
    names: Vec<(&'a [u8], Option<Rc<KernelName>>)>,
    devices: Vec<(u32, Rc<Device>)>,
    /// When the batch was sent.
    pub sent: u64,
    /// What to add to a time of the shim's to get the agent's clock.
    pub clock_offset: i64,
}

impl<'a> Batch<'a> {
    /// `last_offset` is the `clock_offset` of the process's previous batch.
    pub fn new(header: &Header, sent: u64, last_offset: Option<i64>) -> Self {
        let offset = clock::batch_time(header, sent).wrapping_sub(header.clock_ns) as i64;
        let unchanged = last_offset.filter(|last| last.abs_diff(offset) < CLOCK_NOISE);
        Self {
            names: Vec::new(),
            devices: Vec::new(),
            sent,
            clock_offset: unchanged.unwrap_or(offset),
        }
    }

    pub fn add_name(&mut self, record: &Record<'a>) -> Option<()> {
        let index = record.body::<batch::Name>().ok()?.index as usize;
        (index == self.names.len() + 1).then(|| self.names.push((record.text, None)))
    }

    /// Returns the device, with its id.
    pub fn add_device(
        &mut self,
        record: &Record,
        catalog: &mut Catalog,
    ) -> Option<(u32, Rc<Device>)> {
        let device: batch::Device = record.body().ok()?;
        (self.devices.len() < MAX_DEVICES).then_some(())?;
        self.devices
            .push((device.id, catalog.device(&device, record.text)));
        self.devices.last().cloned()
    }

    #[inline]
    pub fn kernel(&mut self, record: &Record, catalog: &mut Catalog) -> Option<Operation> {
        let kernel: batch::Kernel = record.body().ok()?;
        Some(Operation {
            work: Work::Kernel(kernel, self.kernel_name(kernel.name, catalog)?),
            device: self.device(kernel.execution.device)?,
            clock_offset: self.clock_offset,
        })
    }

    pub fn transfer(&self, record: &Record) -> Option<Operation> {
        let transfer: batch::Transfer = record.body().ok()?;
        let is_peer = transfer.direction == Direction::Peer as u8;
        let peer = self.device(transfer.peer_device).filter(|_| is_peer);
        Some(Operation {
            work: Work::Transfer(transfer, peer),
            device: self.device(transfer.execution.device)?,
            clock_offset: self.clock_offset,
        })
    }

    pub fn text(&self, index: u32) -> Option<Cow<'a, str>> {
        Some(String::from_utf8_lossy(
            self.names.get((index as usize).checked_sub(1)?)?.0,
        ))
    }

    pub fn kernel_name(&mut self, index: u32, catalog: &mut Catalog) -> Option<Rc<KernelName>> {
        let Some(index) = (index as usize).checked_sub(1) else {
            return Some(catalog.kernel_name(b""));
        };
        let (text, name) = self.names.get_mut(index)?;
        let name = name.get_or_insert_with(|| catalog.kernel_name(text));
        Some(name.clone())
    }

    pub fn device(&self, id: u32) -> Option<Rc<Device>> {
        self.devices
            .iter()
            .find(|(known, _)| *known == id)
            .map(|(_, device)| device.clone())
    }

    /// Converts a time of the shim's to the agent's clock. It cannot be later than the batch.
    pub fn time(&self, time: u64) -> u64 {
        time.saturating_add_signed(self.clock_offset).min(self.sent)
    }
}
