//! The way to a recorder that has no eBPF: a ring in memory that it shares with one process.
//!
//! The shim makes the [`Ring`], connects to the recorder's [`Address`], and passes it the ring and its
//! own `/proc/self/mem`. The message's text is the program's name, or without a ring the reason. Nothing
//! else crosses the socket, which stays open while both live. The shim then writes the records of
//! [`crate::ring`] itself.

use core::cell::UnsafeCell;
use core::fmt;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU32, AtomicU64};

use crate::ring::{Blob, Loss, MAX_BLOB};

/// How much a ring holds.
pub const RING_BYTES: u64 = 32 << 20;
/// The longest record.
const MAX_RECORD: u64 = (size_of::<Blob>() + MAX_BLOB) as u64;
/// Each record follows a word with its length, in which this bit is set once it is whole.
const WHOLE: u64 = 1 << 32;

/// How to reach a recorder. Its text is [`crate::control::Settings::channel`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address<'a> {
    /// The CPU time between two samples of a thread, or zero for none.
    pub sample_period_ns: u64,
    /// The path of its socket.
    pub socket: &'a str,
}

impl<'a> Address<'a> {
    /// Undoes [`fmt::Display`].
    pub fn parse(text: &'a [u8]) -> Option<Self> {
        let (period, socket) = str::from_utf8(text).ok()?.split_once(':')?;
        Some(Self {
            sample_period_ns: period.parse().ok()?,
            socket,
        })
    }
}

impl fmt::Display for Address<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.sample_period_ns, self.socket)
    }
}

/// A count of bytes, with a cache line to itself.
#[repr(align(128))]
struct Position(AtomicU64);

/// Any thread or signal handler may write to it, and none waits for another. Zeroes are an empty ring.
#[repr(C)]
pub struct Ring {
    /// How much was ever reserved.
    head: Position,
    /// How much of that was read, and is zeroes again.
    tail: Position,
    /// [`crate::maps::Process::generation`], from the recorder.
    pub generation: AtomicU32,
    /// Whether the recorder has stopped reading.
    pub is_closed: AtomicU32,
    /// When the shim made it, by `CLOCK_MONOTONIC`.
    pub since_ns: AtomicU64,
    losses: [AtomicU64; Loss::ALL.len()],
    /// A record that starts near the end runs on past [`RING_BYTES`], and does not wrap.
    words: UnsafeCell<[u64; (RING_BYTES + MAX_RECORD) as usize / 8 + 1]>,
}

// SAFETY: the positions give each word to one writer, and then to the reader.
unsafe impl Sync for Ring {}

const fn footprint(len: u64) -> u64 {
    8 + len.next_multiple_of(8)
}

impl Ring {
    /// The length word at a position, and where its record's bytes begin.
    fn record(&self, position: u64) -> (&AtomicU64, *mut u8) {
        // SAFETY: the index is within the words, and so is the longest record after it.
        unsafe {
            let word = (self.words.get().cast::<u64>()).add((position % RING_BYTES) as usize / 8);
            (AtomicU64::from_ptr(word), word.add(1).cast())
        }
    }

    /// Adds a record in two parts, unless the ring would then hold more than `limit` bytes.
    pub fn write(&self, start: &[u8], rest: &[u8], limit: u64) -> bool {
        let len = (start.len() + rest.len()) as u64;
        let reserve = |head: u64| {
            let end = head.wrapping_add(footprint(len));
            // Other threads may have written, and the recorder read, since `head` was loaded.
            let used = end.saturating_sub(self.tail.0.load(Acquire));
            (len <= MAX_RECORD && used <= limit.min(RING_BYTES)).then_some(end)
        };
        let Ok(position) = self.head.0.fetch_update(Relaxed, Relaxed, reserve) else {
            return false;
        };
        let (word, bytes) = self.record(position);
        word.store(len, Relaxed);
        // SAFETY: these bytes were reserved above.
        unsafe {
            bytes.copy_from_nonoverlapping(start.as_ptr(), start.len());
            (bytes.add(start.len())).copy_from_nonoverlapping(rest.as_ptr(), rest.len());
        }
        word.store(len | WHOLE, Release);
        true
    }

    /// How many bytes have not been read.
    pub fn unread(&self) -> u64 {
        (self.head.0.load(Relaxed)).saturating_sub(self.tail.0.load(Relaxed))
    }

    /// Gives the next record to `take`, which must copy it before it trusts any of it. Returns whether
    /// there was one. Once the writers have `ended`, a record that one left unfinished counts as lost.
    pub fn read(&self, ended: bool, take: impl FnOnce(&[u8])) -> bool {
        let position = self.tail.0.load(Relaxed);
        let (word, bytes) = self.record(position);
        let state = word.load(Acquire);
        let (len, is_whole) = (state & !WHOLE, state & WHOLE != 0);
        if !(1..=MAX_RECORD).contains(&len) || !(is_whole || ended) {
            return false;
        }
        match is_whole {
            // SAFETY: the record lies within the words.
            true => take(unsafe { core::slice::from_raw_parts(bytes, len as usize) }),
            false => self.count_loss(Loss::CallRingFull, 1),
        }
        // SAFETY: as above, and no writer has these bytes until the tail has passed them.
        unsafe { bytes.write_bytes(0, len as usize) };
        word.store(0, Relaxed);
        (self.tail.0).store(position.wrapping_add(footprint(len)), Release);
        true
    }

    /// Counts events that were dropped.
    pub fn count_loss(&self, reason: Loss, events: u64) {
        self.losses[reason as usize - 1].fetch_add(events, Relaxed);
    }

    /// The losses since the last call.
    pub fn take_losses(&self) -> impl Iterator<Item = (Loss, u64)> {
        let counts = self.losses.iter().map(|count| count.swap(0, Relaxed));
        (Loss::ALL.iter().copied().zip(counts)).filter(|&(_, count)| count != 0)
    }
}

#[cfg(test)]
mod tests {
    extern crate std;

    use std::boxed::Box;
    use std::vec::Vec;

    use super::*;

    fn ring() -> Box<Ring> {
        // SAFETY: zeroes are an empty ring.
        unsafe { Box::new_zeroed().assume_init() }
    }

    #[test]
    fn each_threads_records_arrive_whole_and_in_order_over_many_laps() {
        const RECORDS: u64 = 3000;
        let text = |thread: u64, number: u64| std::vec![(thread + number) as u8; (number * 7919 % MAX_BLOB as u64) as usize];
        let (ring, mut next) = (&*ring(), [0; 3]);
        std::thread::scope(|scope| {
            for thread in 0..3 {
                scope.spawn(move || {
                    for number in 0..RECORDS {
                        while !ring.write(&[thread as u8], &text(thread, number), RING_BYTES) {
                            std::thread::yield_now();
                        }
                    }
                });
            }
            while next != [RECORDS; 3] {
                ring.read(false, |record| {
                    let number = &mut next[usize::from(record[0])];
                    assert!(record[1..] == text(record[0].into(), *number));
                    *number += 1;
                });
            }
        });
        assert!(ring.head.0.load(Relaxed) > 8 * RING_BYTES);
        assert_eq!(ring.unread(), 0);
    }

    #[test]
    fn a_writer_that_died_in_a_record_loses_only_that_one() {
        let (ring, mut read) = (ring(), Vec::new());
        assert!(ring.write(b"cut", b"", 32) && ring.write(b"whole", b"", 32));
        assert!(!ring.write(b"too much", b"", 32));
        ring.record(0).0.fetch_and(!WHOLE, Relaxed);
        assert!(!ring.read(false, |_| {}));
        while ring.read(true, |record| read.push(record.to_vec())) {}
        assert_eq!(read, [b"whole"]);
        assert!(ring.take_losses().eq([(Loss::CallRingFull, 1)]));
    }
}
