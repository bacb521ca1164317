//! What one round of capture holds.

use gpufl_abi::ring::{Blob, Content, Event, Header, Loss};

use super::backlog::Reservation;
use super::sideband::Sideband;

/// About the most bytes that one round takes from a ring.
pub const ROUND_BYTES: usize = 1 << 20;

pub struct Round {
    pub now: u64,
    /// Everything that was sent before this time is in this round or an earlier one. It lags `now` while
    /// the rings hold more than a round takes.
    pub watermark: u64,
    pub drained: Drained,
    pub reservation: Reservation,
}

/// What was in the buffers at one time. A record's launch is usually in the same round or an earlier
/// one, and a launch's mappings always are.
#[derive(Default)]
pub struct Drained {
    /// If the rings held more, a time that all of it comes after.
    pub unread_since: Option<u64>,
    pub sideband: Vec<Sideband>,
    pub calls: Records,
    pub activity: Records,
    /// What channels have dropped: pid, reason and count.
    pub losses: Vec<(u32, Loss, u64)>,
    /// How many processes could open no channel.
    pub refused: u64,
}

impl Drained {
    /// Notes that a ring may hold more, all of it sent after `time`.
    pub(super) fn leave_unread(&mut self, time: u64) {
        self.unread_since = Some(time.min(self.unread_since.unwrap_or(u64::MAX)));
    }

    pub fn is_empty(&self) -> bool {
        self.calls.0.is_empty() && self.activity.0.is_empty()
    }

    pub fn bytes(&self) -> usize {
        2 * size_of_val(&self.sideband[..]) + self.calls.0.capacity() + self.activity.0.capacity()
    }
}

/// Records of one ring, without their padding.
#[derive(Clone, Default)]
pub struct Records(pub(super) Vec<u8>);

pub enum Record<'a> {
    Event(Event),
    Blob(Blob, &'a [u8]),
}

impl Record<'_> {
    pub(super) fn time(&self) -> u64 {
        match self {
            Self::Event(Event { header, .. }) | Self::Blob(Blob { header, .. }, _) => {
                header.time_ns
            }
        }
    }
}

impl Records {
    /// The first record in `bytes`, and its length.
    pub(super) fn split(bytes: &[u8]) -> Option<(Record<'_>, usize)> {
        fn read<T: bytemuck::Pod>(bytes: &[u8]) -> Option<T> {
            bytes
                .get(..size_of::<T>())
                .map(bytemuck::pod_read_unaligned)
        }
        if read::<Header>(bytes)?.content == Content::Event as u32 {
            return Some((Record::Event(read(bytes)?), size_of::<Event>()));
        }
        let blob: Blob = read(bytes)?;
        let end = size_of::<Blob>() + blob.len as usize;
        Some((Record::Blob(blob, bytes.get(size_of::<Blob>()..end)?), end))
    }

    pub fn iter(&self) -> impl Iterator<Item = Record<'_>> {
        let mut rest = &self.0[..];
        std::iter::from_fn(move || {
            let (record, len) = Self::split(rest)?;
            rest = &rest[len..];
            Some(record)
        })
    }
}
