//! The kernel's clock, which every captured event is in, and its relation to UTC.

use gpufl_store::Timestamp;
use nix::time::{ClockId, clock_gettime};

pub const MILLISECOND: u64 = 1_000_000;
pub const SECOND: u64 = 1000 * MILLISECOND;

fn read(clock: ClockId) -> u64 {
    clock_gettime(clock).map_or(0, |time| std::time::Duration::from(time).as_nanos() as u64)
}

/// `CLOCK_MONOTONIC`, in nanoseconds.
pub fn now() -> u64 {
    read(ClockId::CLOCK_MONOTONIC)
}

/// How long the machine has been suspended, by which `/proc`'s start times are ahead of [`now`].
pub fn suspended() -> u64 {
    read(ClockId::CLOCK_BOOTTIME).saturating_sub(now())
}

/// When the shim read the clocks in a batch's header. Its own reading is closer than the time at which
/// the batch was `sent`, unless a time namespace has shifted its clock.
pub fn batch_time(header: &gpufl_abi::batch::Header, sent: u64) -> u64 {
    match sent.checked_sub(header.monotonic_ns) {
        Some(age) if age < 10 * SECOND => header.monotonic_ns,
        _ => sent,
    }
}

/// When [`now`] was zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Epoch(pub i64);

impl Epoch {
    /// Keeps the best of a few readings, since any one can be interrupted.
    pub fn measure() -> Self {
        let reading = |_| {
            let (before, real, after) = (now(), read(ClockId::CLOCK_REALTIME), now());
            (after - before, real as i64 - before.midpoint(after) as i64)
        };
        Self((0..3).map(reading).min().map_or(0, |(_, offset)| offset))
    }

    /// Follows a step of the wall clock, but not the noise of measuring.
    pub fn follow(&mut self, measured: Self) {
        if self.0.abs_diff(measured.0) > MILLISECOND {
            *self = measured;
        }
    }

    pub fn timestamp(self, monotonic: u64) -> Timestamp {
        Timestamp(self.0.saturating_add_unsigned(monotonic))
    }
}
