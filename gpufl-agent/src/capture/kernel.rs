//! Drains eBPF's rings and perf's buffers.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use aya::maps::{MapData, RingBuf};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};

use super::backlog::Backlog;
use super::perf::PerfEvents;
use super::round::{Drained, ROUND_BYTES, Records};
use crate::probes::Rings;

pub struct KernelBuffers {
    rings: Rings,
    perf: PerfEvents,
    wakeups: Epoll,
    /// A round gathers here first. Growing it in place would take the allocator's lock again and again.
    gathered: Vec<u8>,
}

impl KernelBuffers {
    pub fn new(rings: Rings, perf: PerfEvents) -> io::Result<Self> {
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
            wakeups,
            gathered: Vec::new(),
        })
    }

    pub fn wait(&self, timeout_ms: u16) {
        let _ = self
            .wakeups
            .wait(&mut [EpollEvent::empty(); 64], timeout_ms);
    }

    pub fn has_more_sideband(&self) -> bool {
        self.perf.has_more()
    }

    /// The buffers are drained in the reverse order of their events: GPU records, calls, then mappings.
    /// With `is_full` the rings are left alone, and eBPF counts what they cannot take.
    pub fn drain(&mut self, is_full: bool, backlog: &Backlog) -> Drained {
        let mut drained = Drained::default();
        if is_full {
            drained.leave_unread(0);
        } else {
            let mut take = |ring, Records(bytes): &mut Records| {
                let time = fill(&mut self.gathered, ring);
                *bytes = self.gathered.clone();
                self.gathered.clear();
                time
            };
            let activity = take(&mut self.rings.activity, &mut drained.activity);
            let calls = take(&mut self.rings.calls, &mut drained.calls);
            drained.unread_since = activity.into_iter().chain(calls).min();
        }
        if !backlog.is_overfull() {
            drained.sideband = self.perf.drain();
        }
        drained
    }
}

/// If the ring may hold more, returns the time of the last record that was taken.
fn fill(bytes: &mut Vec<u8>, ring: &mut RingBuf<MapData>) -> Option<u64> {
    let mut time = 0;
    while bytes.len() < ROUND_BYTES {
        let item = ring.next()?;
        if let Some((record, len)) = Records::split(&item) {
            time = record.time();
            bytes.extend(&item[..len]);
        }
    }
    Some(time)
}
