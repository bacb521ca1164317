//! Drains the kernel's buffers, and does nothing else, so that it never waits for unwinding.

mod backlog;
mod perf;
mod sideband;

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

use aya::maps::{MapData, RingBuf};
use gpufl_abi::ring::{Blob, Content, Event, Header};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};

pub use self::backlog::{Backlog, Reservation};
pub use self::perf::{PerfEvents, Watch};
pub use self::sideband::{Change, Sideband};
use crate::clock;
use crate::probes::Rings;

/// The longest that a record lies in a ring, unless the backlog is full.
const POLL_MS: u16 = 50;
/// The least time between rounds, which bounds the cost of many wake-ups.
const PAUSE: Duration = Duration::from_micros(200);
/// The most bytes that one round takes from a ring.
const ROUND_BYTES: usize = 1 << 20;

/// What was in the kernel's buffers at one time.
///
/// The buffers are drained in the reverse order of their events: GPU records, calls, then mappings.
/// So a record's launch is usually in the same round or an earlier one, and a launch's mappings
/// always are.
pub struct Round {
    /// Everything that was complete by then is in this round or an earlier one, unless `partial`.
    pub now: u64,
    /// Whether the rings held more.
    pub partial: bool,
    pub sideband: Vec<Sideband>,
    pub calls: Records,
    pub activity: Records,
    pub reservation: Reservation,
}

impl Round {
    pub fn is_empty(&self) -> bool {
        self.calls.0.is_empty() && self.activity.0.is_empty()
    }
}

/// Records of one ring, without their padding.
#[derive(Default)]
pub struct Records(Vec<u8>);

pub enum Record<'a> {
    Event(Event),
    Blob(Blob, &'a [u8]),
}

impl Records {
    /// Returns whether the ring held more.
    fn fill(&mut self, ring: &mut RingBuf<MapData>) -> bool {
        while self.0.len() < ROUND_BYTES {
            let Some(item) = ring.next() else {
                return false;
            };
            self.0
                .extend(&item[..Self::split(&item).map_or(0, |(_, len)| len)]);
        }
        true
    }

    /// The first record in `bytes`, and its length.
    fn split(bytes: &[u8]) -> Option<(Record<'_>, usize)> {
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

pub struct Capture {
    rings: Rings,
    perf: PerfEvents,
    backlog: Backlog,
    wakeups: Epoll,
    behind: bool,
}

impl Capture {
    pub fn new(rings: Rings, perf: PerfEvents, backlog: Backlog) -> io::Result<Self> {
        let wakeups = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        // SAFETY: the rings own these descriptors, and outlive the loop.
        let ring_descriptors = [&rings.calls, &rings.activity]
            .map(|ring| unsafe { BorrowedFd::borrow_raw(ring.as_raw_fd()) });
        for descriptor in ring_descriptors.into_iter().chain(perf.descriptors()) {
            // Edge-triggered, because the perf event of a thread that has exited stays ready for
            // ever.
            wakeups.add(
                descriptor,
                EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, 0),
            )?;
        }
        Ok(Self {
            rings,
            perf,
            backlog,
            wakeups,
            behind: false,
        })
    }

    /// Waits until there is reason to drain.
    pub fn wait(&self) {
        if !self.behind {
            std::thread::sleep(PAUSE);
            let _ = self.wakeups.wait(&mut [EpollEvent::empty(); 64], POLL_MS);
        }
    }

    /// While the backlog is full the rings are left alone, and eBPF counts what they cannot take.
    pub fn drain(&mut self) -> Round {
        let now = clock::now();
        let (mut calls, mut activity) = (Records::default(), Records::default());
        let full = self.backlog.is_full();
        let more_activity = full || activity.fill(&mut self.rings.activity);
        let more_calls = full || calls.fill(&mut self.rings.calls);
        let sideband = if self.backlog.is_overfull() {
            Vec::new()
        } else {
            self.perf.drain()
        };
        let partial = more_activity || more_calls;
        self.behind = !full && (partial || self.perf.has_more());
        let bytes = size_of::<Round>()
            + 2 * size_of_val(&sideband[..])
            + calls.0.capacity()
            + activity.0.capacity();
        Round {
            now,
            partial,
            sideband,
            calls,
            activity,
            reservation: self.backlog.reserve(bytes),
        }
    }
}
