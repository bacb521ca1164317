//! How fast the GPU gets through records.
//!
//! A job may launch a second's work in a few milliseconds. If one buffer took all of that, the work that
//! had finished would be withheld until the last of it had.

use std::mem::take;

use crate::clock::MILLISECOND;

/// How much of the job's time a buffer is to hold. A job that is killed loses the oldest buffer that has
/// unfinished work, and those that wait for the next flush.
pub const FILL_NS: u64 = 10 * MILLISECOND;
/// The estimate rises by one part in this many with each stretch, so a step's light phase does not undo it.
const RECOVERY: usize = 32;

/// It divides finished work into stretches of [`FILL_NS`].
#[derive(Clone, Copy, Default)]
pub struct Pace {
    /// The stretch so far.
    bytes: usize,
    ns: u64,
    /// The fewest bytes that a recent stretch had.
    least: Option<usize>,
}

impl Pace {
    pub fn note(&mut self, bytes: usize, duration_ns: u64) {
        self.bytes += bytes;
        // One long operation among short ones is no reason to give each of those a buffer.
        self.ns += duration_ns.min(FILL_NS / 2);
        if self.ns >= FILL_NS {
            let (bytes, _) = (take(&mut self.bytes), take(&mut self.ns));
            self.least = Some(self.least.map_or(bytes, |it| bytes.min(it + it / RECOVERY)));
        }
    }

    /// The bytes of records that the GPU is known to get through in [`FILL_NS`].
    pub fn bytes(&self) -> usize {
        self.least.unwrap_or(self.bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RECORD: usize = 200;

    /// Runs `count` kernels of each length in microseconds, and gives the records that a buffer may then hold.
    fn records_after(phases: &[(usize, u64)]) -> usize {
        let mut pace = Pace::default();
        for &(count, us) in phases {
            (0..count).for_each(|_| pace.note(RECORD, us * 1000));
        }
        pace.bytes() / RECORD
    }

    #[test]
    fn it_promises_no_more_than_has_been_seen() {
        assert_eq!(records_after(&[]), 0);
        assert_eq!(records_after(&[(30, 10)]), 30);
        assert_eq!(records_after(&[(5000, 10)]), 1000);
    }

    #[test]
    fn it_follows_the_heaviest_phase_of_a_step() {
        assert_eq!(records_after(&[(5000, 10), (20, 1000)]), 10);
        assert_eq!(records_after(&[(20, 1000), (3000, 10)]), 10);
        assert_eq!(records_after(&[(4, 1_000_000)]), 2);
    }

    #[test]
    fn it_recovers_once_heavy_work_is_over() {
        assert_eq!(records_after(&[(4, 5000), (250_000, 10)]), 1000);
    }

    #[test]
    fn a_lone_long_operation_at_most_halves_it() {
        assert_eq!(records_after(&[(1000, 10), (1, 900_000), (500, 10)]), 501);
    }
}
