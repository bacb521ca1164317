//! The buffers that CUPTI fills.
//!
//! A flush closes each thread's buffer, and CUPTI then withholds it, and all the thread's later ones,
//! while it holds unfinished work. So beside a long kernel buffers pile up, one for each flush.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use cupti_sys::cupti::Version;

use crate::{Map, clock, control, guard};

/// The size while buffers fill quickly: about 2,400 kernels.
const LARGE: usize = 512 << 10;
/// The size while they do not, so that withheld buffers cost little.
const SMALL: usize = 32 << 10;
/// The size while kernels are patched. A full buffer wakes CUPTI's own thread, which then deadlocks
/// with a launch.
const NEVER_FULL: usize = 32 << 20;
const QUICKLY_NS: u64 = 100 * clock::MILLISECOND;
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
    last_request_ns: u64,
}

impl Buffers {
    pub fn new(version: Version) -> Self {
        Self {
            version,
            lent: Mutex::default(),
            is_forced: AtomicBool::new(false),
        }
    }

    pub fn lend(&self) -> Option<(*mut u8, usize)> {
        let mut lent = guard::lock(&self.lent);
        let now = clock::monotonic();
        let since_last = now.saturating_sub(std::mem::replace(&mut lent.last_request_ns, now));
        let size = match control::patches_kernels() && lent.bytes < LIMIT {
            true => NEVER_FULL,
            false => next_size(lent.bytes, since_last, self.version),
        };
        // From `malloc`, which is what a tool that took CUPTI from us unseen would free it to.
        // SAFETY: any size may be asked for. The result is aligned for CUPTI's records.
        let buffer = (size != 0).then(|| unsafe { libc::malloc(size) }.cast::<u8>())?;
        if buffer.is_null() {
            return None;
        }
        let never_returned = lent.sizes.insert(buffer.expose_provenance(), (size, now));
        lent.bytes = lent.bytes + size - never_returned.map_or(0, |(size, _)| size);
        Some((buffer, size))
    }

    pub fn is_lent(&self, buffer: *mut u8) -> bool {
        guard::lock(&self.lent).sizes.contains_key(&buffer.addr())
    }

    /// Frees a buffer that CUPTI has given back.
    pub fn take_back(&self, buffer: *mut u8) {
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

    /// Whether CUPTI still holds a buffer that it had at `time_ns`, by the monotonic clock.
    pub fn are_lent_since(&self, time_ns: u64) -> bool {
        (guard::lock(&self.lent).sizes.values()).any(|&(_, lent_ns)| lent_ns <= time_ns)
    }

    pub fn are_all_back(&self) -> bool {
        guard::lock(&self.lent).sizes.is_empty()
    }

    pub fn are_crowded(&self) -> bool {
        guard::lock(&self.lent).bytes > CROWDED
    }
}

fn next_size(lent_bytes: usize, since_last_ns: u64, version: Version) -> usize {
    match lent_bytes {
        ..LIMIT if since_last_ns < QUICKLY_NS => LARGE,
        // A refusal can crash an older CUPTI. The forced flush that is due bounds these.
        LIMIT.. if version >= Version::V12_9 => 0,
        _ => SMALL,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_cupti_that_survives_it_is_refused() {
        assert_eq!(next_size(0, 0, Version::V12_0), LARGE);
        assert_eq!(next_size(0, clock::SECOND, Version::V12_0), SMALL);
        assert_eq!(next_size(LIMIT, 0, Version::V12_0), SMALL);
        assert_eq!(next_size(LIMIT, 0, Version::V12_9), 0);
    }

    #[test]
    fn a_buffer_is_ours_once() {
        let buffers = Buffers::new(Version::V12_9);
        let (buffer, _) = buffers.lend().unwrap();
        assert!(buffers.is_lent(buffer) && !buffers.is_lent([0].as_mut_ptr()));
        buffers.take_back(buffer);
        assert!(!buffers.is_lent(buffer) && buffers.are_all_back());
        buffers.take_back(buffer);
    }
}
