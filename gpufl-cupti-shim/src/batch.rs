//! Builds batches that stand alone: each repeats the names and devices that its records use.

use gpufl_abi::batch::{self, Body, Device, Header, MAX_BATCH, Name};

use crate::{Map, clock, new_map, transport};

/// The longest time between two flushes.
pub const FLUSH_NS: u64 = 500 * clock::MILLISECOND;

/// The batch has no room for a record.
#[derive(Debug)]
pub struct Full;

pub struct Batch {
    /// Empty, or room for the header and then records.
    bytes: Vec<u8>,
    events: u32,
    names: Map<u64, u32>,
    devices: Vec<u32>,
}

impl Batch {
    pub const fn new() -> Self {
        Self {
            bytes: Vec::new(),
            events: 0,
            names: new_map(),
            devices: Vec::new(),
        }
    }

    /// Writes an event with all that it refers to, again in a new batch if this one fills up.
    pub fn add(&mut self, write: impl Fn(&mut Self) -> Result<(), Full>) {
        if write(self).is_err() {
            self.send();
            write(self).expect("an empty batch holds any event with three names");
        }
    }

    pub fn event<B: Body>(&mut self, body: &B, text: &[u8]) -> Result<(), Full> {
        self.record(body, text)?;
        // The state is said again at each flush. A count of losses stands for all of them.
        let lost_with_it = match B::TAG {
            batch::Tag::State | batch::Tag::Window => 0,
            batch::Tag::Communicator | batch::Tag::SnapshotPart => 0,
            batch::Tag::Dropped => {
                let dropped: batch::Dropped =
                    bytemuck::pod_read_unaligned(bytemuck::bytes_of(body));
                u32::try_from(dropped.count).unwrap_or(u32::MAX)
            }
            _ => 1,
        };
        self.events = self.events.saturating_add(lost_with_it);
        Ok(())
    }

    /// The index of the name that `key` identifies. `text` is asked for once in a batch.
    pub fn name<'a>(&mut self, key: u64, text: impl FnOnce() -> &'a [u8]) -> Result<u32, Full> {
        if let Some(&index) = self.names.get(&key) {
            return Ok(index);
        }
        let index = self.names.len() as u32 + 1;
        self.record(&Name { index, reserved: 0 }, text())?;
        self.names.insert(key, index);
        Ok(index)
    }

    /// The index of a name, or zero for an empty one.
    pub fn name_of(&mut self, text: &[u8]) -> Result<u32, Full> {
        if text.is_empty() {
            return Ok(0);
        }
        self.name(xxhash_rust::xxh3::xxh3_64(text), || text)
    }

    /// Announces a device, once in a batch.
    pub fn device<'a>(
        &mut self,
        id: u32,
        describe: impl FnOnce() -> (Device, &'a [u8]),
    ) -> Result<(), Full> {
        if !self.devices.contains(&id) {
            let (device, model) = describe();
            self.record(&device, model)?;
            self.devices.push(id);
        }
        Ok(())
    }

    fn record<B: Body>(&mut self, body: &B, text: &[u8]) -> Result<(), Full> {
        if self.bytes.is_empty() {
            self.bytes.resize(size_of::<Header>(), 0);
        }
        if self.bytes.len() + batch::encoded_len::<B>(text.len()) > MAX_BATCH {
            return Err(Full);
        }
        batch::encode(body, text, |piece| self.bytes.extend_from_slice(piece));
        Ok(())
    }

    /// Fires the probe, if there is anything to say, and starts a new batch.
    pub fn send(&mut self) {
        if !self.bytes.is_empty() {
            let monotonic_ns = clock::monotonic();
            let header = Header {
                version: gpufl_abi::VERSION,
                reserved: 0,
                events: self.events,
                clock_ns: clock::from_monotonic(monotonic_ns),
                monotonic_ns,
            };
            self.bytes[..size_of::<Header>()].copy_from_slice(bytemuck::bytes_of(&header));
            transport::send_batch(&self.bytes, self.events);
        }
        self.clear();
    }

    pub fn clear(&mut self) {
        self.bytes.clear();
        self.names.clear();
        self.devices.clear();
        self.events = 0;
    }
}

#[cfg(test)]
mod tests {
    use gpufl_abi::batch::{Kernel, Reader, Tag};

    use super::*;

    #[test]
    fn every_batch_fits_and_stands_alone() {
        let name = |launch: u32| vec![b'a' + (launch % 23) as u8; 1 + (launch as usize % 23) * 900];
        let mut batch = Batch::new();
        for launch in 0..500 {
            batch.add(|batch| {
                batch.device(0, || (Device::default(), b"model"))?;
                let kernel = Kernel {
                    name: batch.name_of(&name(launch))?,
                    registers: launch,
                    ..Kernel::default()
                };
                batch.event(&kernel, b"")
            });
        }
        batch.send();

        let (mut launches, mut declared) = (0, 0);
        for bytes in transport::sent::BATCHES.take() {
            assert!(bytes.len() <= MAX_BATCH);
            let reader = Reader::new(&bytes).unwrap();
            declared += reader.header.events;
            let (mut names, mut devices) = (vec![&[][..]], 0);
            for record in reader.map(Result::unwrap) {
                match record.tag.unwrap() {
                    Tag::Device => devices += 1,
                    Tag::Name => names.push(record.text),
                    _ => {
                        let kernel: Kernel = record.body().unwrap();
                        let mut expected = name(launches);
                        expected.truncate(batch::MAX_TEXT);
                        assert_eq!((kernel.registers, devices), (launches, 1));
                        assert_eq!(names[kernel.name as usize], expected);
                        launches += 1;
                    }
                }
            }
        }
        assert_eq!((launches, declared), (500, 500));
    }
}
