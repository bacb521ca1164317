//! Times and ids, which mean the same in every file of every host.

use std::fmt;
use std::str::FromStr;
use std::time::{Duration, SystemTime};

use uuid::Uuid;
use xxhash_rust::xxh3::Xxh3;

const DAY_NS: i64 = 86_400 * 1_000_000_000;

/// Nanoseconds since 1970-01-01 UTC. It displays as RFC 3339.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Timestamp(pub i64);

impl Timestamp {
    /// The system's time. The store never calls this: it is given the time.
    pub fn now() -> Self {
        let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self(0).after(since_epoch)
    }

    /// The time `duration` later, saturating.
    pub fn after(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(nanoseconds(duration)))
    }

    /// The time `duration` earlier, saturating.
    pub fn before(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(nanoseconds(duration)))
    }

    /// The day in UTC.
    pub fn date(self) -> Date {
        Date(self.0.div_euclid(DAY_NS) as i32)
    }
}

fn nanoseconds(duration: Duration) -> i64 {
    i64::try_from(duration.as_nanos()).unwrap_or(i64::MAX)
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        jiff::Timestamp::from_nanosecond(self.0.into())
            .map_err(|_| fmt::Error)?
            .fmt(f)
    }
}

/// A day in UTC, by which tables are partitioned. It displays as `YYYY-MM-DD`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Date(i32);

impl Date {
    /// Its first instant.
    pub fn start(self) -> Timestamp {
        Timestamp(i64::from(self.0).saturating_mul(DAY_NS))
    }

    /// The day after.
    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }

    /// The inverse of `Display`.
    pub fn parse(text: &str) -> Option<Self> {
        let midnight: jiff::Timestamp = format!("{text}T00:00:00Z").parse().ok()?;
        let date = Self(i32::try_from(midnight.as_second().div_euclid(86_400)).ok()?);
        (date.to_string() == text).then_some(date)
    }
}

impl fmt::Display for Date {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let midnight =
            jiff::Timestamp::from_second(i64::from(self.0) * 86_400).map_err(|_| fmt::Error)?;
        jiff::tz::Offset::UTC.to_datetime(midnight).date().fmt(f)
    }
}

/// The hash of a stack's frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct StackId(pub i64);

/// Tells a process from every other, on any host and at any time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ProcessId(pub i64);

impl ProcessId {
    /// The id of the process `pid` of `machine`, which is best a boot id. `birth` tells it from
    /// others that had that pid there, as its start time does.
    pub fn new(machine: &str, pid: u32, birth: u64) -> Self {
        let mut hash = Xxh3::new();
        hash.update(&pid.to_le_bytes());
        hash.update(&birth.to_le_bytes());
        hash.update(machine.as_bytes());
        Self(hash.digest() as i64)
    }
}

/// Sixty-four bits that are not a quantity, such as an address. Unlike a `u64` column, which is
/// signed for the sake of SQL engines, it keeps every bit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Bits(pub u64);

/// Names one run of one [`crate::Writer`]: a UUID that sorts by start time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RecordingId(Uuid);

impl RecordingId {
    /// A new id for a recording that begins at `start`.
    pub fn new(start: Timestamp) -> Self {
        let ns = start.0.max(0) as u64;
        let (seconds, rest) = (ns / 1_000_000_000, (ns % 1_000_000_000) as u32);
        Self(Uuid::new_v7(uuid::Timestamp::from_unix(
            uuid::NoContext,
            seconds,
            rest,
        )))
    }

    /// When it began, in milliseconds since 1970.
    pub(crate) fn millisecond(self) -> u64 {
        (self.0.as_u128() >> 80) as u64
    }
}

impl fmt::Display for RecordingId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.hyphenated().fmt(f)
    }
}

impl FromStr for RecordingId {
    type Err = uuid::Error;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.parse().map(Self)
    }
}
