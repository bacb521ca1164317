//! The buffers that CUPTI fills.
//!
//! All threads share one. CUPTI withholds it while it holds unfinished work, and goes on filling it.
//! So on a GPU that never rests, records come only as buffers fill, and those are sized to fill soon.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use cupti_sys::cupti::Version;

use super::pace::{FILL_NS, Pace};
use crate::{Map, clock, control, guard};

/// The largest size, for buffers that fill quickly: about 2,400 kernels.
const LARGE: usize = 512 << 10;
/// The smallest: two kernels.
const SMALL: usize = 512;
/// CUPTI searches the buffers that it withholds, so a new one holds at least one part in this many of them.
const BACKLOG_SHARE: usize = 512;
/// The size while kernels are patched. A full buffer wakes CUPTI's own thread, which then deadlocks
/// with a launch.
const NEVER_FULL: usize = 32 << 20;
/// Past this, unfinished work is given up to get the buffers back.
const CROWDED: usize = 256 << 20;
/// Past this, CUPTI is refused, and counts what it drops.
const LIMIT: usize = 2 * CROWDED;

/// Buffers that CUPTI did not give up freely, and until when each is kept, in case a launch was still
/// writing its record. They may outlive their session.
static TAKEN: Mutex<Vec<(usize, u64)>> = Mutex::new(Vec::new());
const KEEP_NS: u64 = 10 * clock::SECOND;

pub struct Buffers {
    version: Version,
    lent: Mutex<Lent>,
    is_forced: AtomicBool,
}

/// The buffers that CUPTI holds.
#[derive(Default)]
struct Lent {
    /// Each one's size, and when it was lent.
    sizes: Map<usize, (usize, u64)>,
    bytes: usize,
    pace: Pace,
    last_return_ns: u64,
    last_request_ns: u64,
    /// The one that was lent then, and how much of it was used. Unless it has come back, CUPTI asks for
    /// another because it is full.
    last: usize,
    last_used: usize,
}

impl Buffers {
    pub fn new(version: Version) -> Self {
        Self {
            version,
            lent: Mutex::default(),
            is_forced: AtomicBool::new(false),
        }
    }

    /// `is_paced` also limits its size by the GPU's [`Pace`].
    pub fn lend(&self, is_paced: bool) -> Option<(*mut u8, usize)> {
        let mut lent = guard::lock(&self.lent);
        let now = clock::monotonic();
        let since_last = now.saturating_sub(std::mem::replace(&mut lent.last_request_ns, now));
        let size = match control::patches_kernels() && lent.bytes < LIMIT {
            true => NEVER_FULL,
            false => next_size(&lent, since_last, is_paced, self.version),
        };
        // From `malloc`, which is what a tool that took CUPTI from us unseen would free it to.
        // SAFETY: any size may be asked for. The result is aligned for CUPTI's records.
        let buffer = (size != 0).then(|| unsafe { libc::malloc(size) }.cast::<u8>())?;
        if buffer.is_null() {
            return None;
        }
        (lent.last, lent.last_used) = (buffer.addr(), size);
        let never_returned = lent.sizes.insert(buffer.expose_provenance(), (size, now));
        lent.bytes = lent.bytes + size - never_returned.map_or(0, |(size, _)| size);
        Some((buffer, size))
    }

    pub fn is_lent(&self, buffer: *mut u8) -> bool {
        guard::lock(&self.lent).sizes.contains_key(&buffer.addr())
    }

    /// A copy, so that no launch waits for a lock while records are read.
    pub fn pace(&self) -> Pace {
        guard::lock(&self.lent).pace
    }

    /// Frees a buffer that CUPTI has given back. `pace` has taken in its records.
    pub fn take_back(&self, buffer: *mut u8, used: usize, pace: Pace) {
        let mut lent = guard::lock(&self.lent);
        (lent.pace, lent.last_return_ns) = (pace, clock::monotonic());
        // An older one says nothing of the time since the last request.
        if lent.last == buffer.addr() {
            lent.last_used = used;
        }
        drop(lent);
        self.free(buffer.addr(), self.is_forced());
    }

    /// Frees the buffers that CUPTI still held when it was finalized.
    pub fn reclaim(&self) {
        let addresses: Vec<usize> = guard::lock(&self.lent).sizes.keys().copied().collect();
        addresses
            .into_iter()
            .for_each(|address| self.free(address, true));
    }

    fn free(&self, address: usize, may_be_in_use: bool) {
        let mut lent = guard::lock(&self.lent);
        let Some((size, _)) = lent.sizes.remove(&address) else {
            return;
        };
        lent.bytes -= size;
        drop(lent);
        let (mut taken, now) = (guard::lock(&TAKEN), clock::monotonic());
        taken.push((address, now + u64::from(may_be_in_use) * KEEP_NS));
        for (address, _) in taken.extract_if(.., |(_, until)| *until <= now) {
            // SAFETY: it came from `lend`, and is listed once.
            unsafe { libc::free(std::ptr::with_exposed_provenance_mut(address)) };
        }
    }

    /// Does a forced flush.
    pub fn keep_returned(&self, flush: impl FnOnce()) {
        self.is_forced.store(true, Relaxed);
        flush();
        self.is_forced.store(false, Relaxed);
    }

    pub fn is_forced(&self) -> bool {
        self.is_forced.load(Relaxed)
    }

    /// When the oldest buffer that CUPTI holds was lent, by the monotonic clock.
    pub fn oldest_ns(&self) -> Option<u64> {
        (guard::lock(&self.lent)
            .sizes
            .values()
            .map(|&(_, lent_ns)| lent_ns))
        .min()
    }

    /// For how long CUPTI has held buffers and given none back, if it holds any.
    pub fn withheld_ns(&self) -> Option<u64> {
        let lent_ns = self.oldest_ns()?;
        let returned_ns = guard::lock(&self.lent).last_return_ns;
        Some(clock::monotonic() - lent_ns.max(returned_ns))
    }

    pub fn are_all_back(&self) -> bool {
        guard::lock(&self.lent).sizes.is_empty()
    }

    pub fn are_crowded(&self) -> bool {
        guard::lock(&self.lent).bytes > CROWDED
    }
}

fn next_size(lent: &Lent, since_last_ns: u64, is_paced: bool, version: Version) -> usize {
    match lent.bytes {
        // CUPTI clears each buffer on the job's thread, so one that comes back nearly empty must be small.
        ..LIMIT => {
            let launched = lent.last_used as u64 * FILL_NS / since_last_ns.max(FILL_NS / 2);
            let most = if is_paced { lent.pace.bytes() } else { LARGE };
            let size = most.min(launched as usize).max(lent.bytes / BACKLOG_SHARE);
            size.next_multiple_of(SMALL).clamp(SMALL, LARGE)
        }
        // A refusal can crash an older CUPTI. The forced flush that is due bounds these.
        LIMIT.. if version >= Version::V12_9 => 0,
        _ => SMALL,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lent(bytes: usize, last_used: usize) -> Lent {
        Lent {
            bytes,
            last_used,
            ..Lent::default()
        }
    }

    #[test]
    fn buffers_grow_while_they_fill_quickly() {
        let size = |used, since_ns| next_size(&lent(0, used), since_ns, false, Version::V12_0);
        assert_eq!(
            [0, SMALL, LARGE].map(|used| size(used, 0)),
            [SMALL, 2 * SMALL, LARGE]
        );
        assert_eq!(size(LARGE, 4 * FILL_NS), LARGE / 4);
        assert_eq!(size(LARGE, 60 * clock::SECOND), SMALL);
    }

    #[test]
    fn a_paced_buffer_stays_small_until_the_backlog_is_large() {
        let size = |bytes| next_size(&lent(bytes, LARGE), 0, true, Version::V12_0);
        assert_eq!([0, 200 << 10, CROWDED].map(size), [SMALL, SMALL, LARGE]);
    }

    #[test]
    fn only_the_last_buffer_gives_the_pace() {
        let buffers = Buffers::new(Version::V12_9);
        let last_used = || guard::lock(&buffers.lent).last_used;
        let [(older, _), (last, size)] = [(); 2].map(|()| buffers.lend(false).unwrap());
        buffers.take_back(older, 100, buffers.pace());
        assert_eq!(last_used(), size);
        buffers.take_back(last, 200, buffers.pace());
        assert_eq!(last_used(), 200);
    }

    #[test]
    fn a_long_queue_that_moves_is_not_withheld() {
        let buffers = Buffers::new(Version::V12_9);
        let [(older, _), _] = [(); 2].map(|()| buffers.lend(true).unwrap());
        (guard::lock(&buffers.lent).sizes.values_mut()).for_each(|(_, lent_ns)| *lent_ns = 0);
        let before_ns = clock::monotonic();
        assert!(buffers.withheld_ns() >= Some(before_ns));
        buffers.take_back(older, 0, buffers.pace());
        assert!(buffers.withheld_ns().unwrap() <= clock::monotonic() - before_ns);
    }

    #[test]
    fn only_a_cupti_that_survives_it_is_refused() {
        let size = |version| next_size(&lent(LIMIT, 0), 0, false, version);
        assert_eq!([Version::V12_0, Version::V12_9].map(size), [SMALL, 0]);
    }

    #[test]
    fn a_buffer_is_ours_once() {
        let buffers = Buffers::new(Version::V12_9);
        let (buffer, _) = buffers.lend(false).unwrap();
        assert!(buffers.is_lent(buffer) && !buffers.is_lent([0].as_mut_ptr()));
        buffers.take_back(buffer, 0, buffers.pace());
        assert!(!buffers.is_lent(buffer) && buffers.are_all_back());
        buffers.take_back(buffer, 0, buffers.pace());
    }
}
