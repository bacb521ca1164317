//! The buffers that CUPTI fills.
//!
//! A flush closes each thread's buffer, and CUPTI then withholds it, and all the thread's later ones,
//! while it holds unfinished work. So beside a long kernel buffers pile up, one for each flush.

use std::ffi::c_void;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use cupti_sys::cupti::Version;

use super::activity;
use crate::{Map, clock, control, guard, guest, new_map};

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

/// The buffers that CUPTI holds.
struct Lent {
    /// Each one's size, and when it was lent.
    sizes: Map<usize, (usize, u64)>,
    bytes: usize,
    last_request_ns: u64,
}

static LENT: Mutex<Lent> = Mutex::new(Lent {
    sizes: new_map(),
    bytes: 0,
    last_request_ns: 0,
});

/// Buffers that were taken from CUPTI by force, and until when each is kept, in case a launch was
/// still writing its record.
static TAKEN: Mutex<Vec<(usize, u64)>> = Mutex::new(Vec::new());
static IS_FORCED: AtomicBool = AtomicBool::new(false);
const KEEP_NS: u64 = 10 * clock::SECOND;

/// Does a forced flush.
pub fn keep_returned(flush: impl FnOnce()) {
    IS_FORCED.store(true, Relaxed);
    flush();
    IS_FORCED.store(false, Relaxed);
}

/// # Safety
/// The buffer must come from [`lend`], and be given once.
unsafe fn discard(buffer: *mut u8) {
    let (mut taken, now) = (guard::lock(&TAKEN), clock::monotonic());
    let keep_ns = if IS_FORCED.load(Relaxed) { KEEP_NS } else { 0 };
    taken.push((buffer.expose_provenance(), now + keep_ns));
    for (address, _) in taken.extract_if(.., |(_, until)| *until <= now) {
        // SAFETY: by the caller's promise.
        unsafe { libc::free(std::ptr::with_exposed_provenance_mut(address)) };
    }
}

/// Whether CUPTI still holds a buffer that it had at `time_ns`, by the monotonic clock.
pub fn are_lent_since(time_ns: u64) -> bool {
    (guard::lock(&LENT).sizes.values()).any(|&(_, lent_ns)| lent_ns <= time_ns)
}

pub fn are_crowded() -> bool {
    guard::lock(&LENT).bytes > CROWDED
}

fn next_size(lent_bytes: usize, since_last_ns: u64, version: Version) -> usize {
    match lent_bytes {
        ..LIMIT if since_last_ns < QUICKLY_NS => LARGE,
        // A refusal can crash an older CUPTI. The forced flush that is due bounds these.
        LIMIT.. if version >= Version::V12_9 => 0,
        _ => SMALL,
    }
}

fn lend() -> Option<(*mut u8, usize)> {
    let mut lent = guard::lock(&LENT);
    let now = clock::monotonic();
    let since_last = now.saturating_sub(std::mem::replace(&mut lent.last_request_ns, now));
    let size = match control::patches_kernels() && lent.bytes < LIMIT {
        true => NEVER_FULL,
        false => next_size(lent.bytes, since_last, Version(super::version())),
    };
    // From `malloc`, which is what a tool that took CUPTI from us unseen would free it to.
    // SAFETY: any size may be asked for. The result is aligned for CUPTI's records.
    let buffer = (size != 0).then(|| unsafe { libc::malloc(size) }.cast::<u8>())?;
    if buffer.is_null() {
        return None;
    }
    let never_returned = lent.sizes.insert(buffer.addr(), (size, now));
    lent.bytes = lent.bytes + size - never_returned.map_or(0, |(size, _)| size);
    Some((buffer, size))
}

/// When the buffer was lent, if it is ours.
fn take_back(buffer: *mut u8) -> Option<u64> {
    let mut lent = guard::lock(&LENT);
    let (size, lent_ns) = lent.sizes.remove(&buffer.addr())?;
    lent.bytes -= size;
    Some(lent_ns)
}

/// # Safety
/// The three outputs must be writable.
pub unsafe extern "C" fn requested(buffer: *mut *mut u8, size: *mut usize, records: *mut usize) {
    let lent = guard::catch(lend).flatten();
    // SAFETY: by the caller's promise.
    unsafe {
        (*buffer, *size) = lent.unwrap_or((std::ptr::null_mut(), 0));
        *records = 0;
    }
}

/// # Safety
/// The buffer must come from CUPTI, with `valid` bytes of records.
pub unsafe extern "C" fn completed(
    context: *mut c_void,
    stream: u32,
    buffer: *mut u8,
    size: usize,
    valid: usize,
) {
    // SAFETY: the buffer goes to whoever allocated it, once.
    guard::catch(|| unsafe {
        if let Some(lent_ns) = take_back(buffer) {
            let send = |client| activity::send(client, buffer, valid, lent_ns);
            guard::catch(|| super::client().map(send));
            discard(buffer);
        } else if !buffer.is_null()
            && let Some(owner) = guest::buffer_owner()
        {
            owner(context, stream, buffer, size, valid);
        }
    });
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
        let (buffer, _) = lend().unwrap();
        assert_eq!(take_back([0].as_mut_ptr()), None);
        assert!(take_back(buffer).is_some());
        assert_eq!(take_back(buffer), None);
    }
}
