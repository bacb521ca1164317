//! The memory that agents write patterns and confirmed keys to. Every read of it is volatile.

use std::sync::OnceLock;
use std::thread::{self, Thread};

use gpufl_abi::recognition::{self, PATTERN_SLOTS, Pattern, key_slot};

use crate::control;

// SAFETY: it is made of integers. Until an agent writes to it, it takes no memory.
static mut INBOX: recognition::Inbox = unsafe { std::mem::zeroed() };

#[inline(always)]
pub fn is_confirmed(key: u64) -> bool {
    // SAFETY: no reference to the inbox is ever made, and any bytes are a valid value.
    key == unsafe { (&raw const INBOX.keys[key_slot(key)]).read_volatile() }
}

static READER: OnceLock<Thread> = OnceLock::new();

pub fn wake_reader() {
    READER.get().map(Thread::unpark);
}

/// The reader of the patterns.
pub struct Inbox {
    /// The checksum of the last pattern that was taken from each slot.
    taken: [u64; PATTERN_SLOTS],
}

impl Inbox {
    /// Tells agents where to write.
    pub fn open() -> Self {
        let _ = READER.set(thread::current());
        control::publish_inbox((&raw mut INBOX).expose_provenance() as u64);
        Self {
            taken: [0; PATTERN_SLOTS],
        }
    }

    /// The whole patterns of this epoch that have not been taken yet.
    pub(super) fn take_new(&mut self, epoch: u64) -> impl Iterator<Item = Pattern> {
        (self.taken.iter_mut().enumerate()).filter_map(move |(slot, taken)| {
            // SAFETY: no reference to the inbox is ever made, and any bytes are a valid value.
            let pattern = unsafe {
                let pattern = &raw const INBOX.patterns[slot];
                let is_new = (&raw const (*pattern).checksum).read_volatile() != *taken;
                is_new.then(|| pattern.read_volatile())?
            };
            // A later epoch may have begun since the caller looked, so such a pattern stays.
            (pattern.checksum == pattern.digest() && pattern.epoch == epoch).then(|| {
                *taken = pattern.checksum;
                pattern
            })
        })
    }
}
