//! What a row of `aggregates` is made of.

use std::sync::Arc;
use std::time::Duration;

use crate::write::lines::Line;
use crate::{AggregateRow, ProcessId, ProfileType, StackId, Timestamp};

/// The length of an interval of `aggregates`. Intervals start at its multiples.
pub const AGGREGATE_INTERVAL: Duration = Duration::from_secs(10);
const INTERVAL_NS: i64 = AGGREGATE_INTERVAL.as_nanos() as i64;

/// The start of the interval that holds `time`.
pub fn interval_start(time: Timestamp) -> Timestamp {
    // Near `i64::MIN` the interval's start would overflow, so such a time goes to the next
    // interval.
    let start = time.0.checked_sub(time.0.rem_euclid(INTERVAL_NS));
    Timestamp(start.unwrap_or(time.0 / INTERVAL_NS * INTERVAL_NS))
}

/// Its fields are in the sort order in which rows compress best.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Key {
    pub start: Timestamp,
    pub profile_type: ProfileType,
    pub process: (ProcessId, u32),
    pub device: Option<Arc<str>>,
    pub stack: StackId,
    pub operation: Option<Arc<str>>,
    pub range_path: Option<Arc<str>>,
    pub estimated: bool,
}

impl Key {
    pub fn bytes(&self) -> usize {
        let texts = [&self.device, &self.operation, &self.range_path];
        size_of::<(Key, Sum)>()
            + texts
                .into_iter()
                .flatten()
                .map(|text| text.len())
                .sum::<usize>()
    }

    pub fn row<'a>(&'a self, sum: Sum, line: Option<&'a Line>) -> AggregateRow<'a> {
        AggregateRow {
            start: self.start,
            duration_ns: INTERVAL_NS as u64,
            profile_type: self.profile_type,
            operation: self.operation.as_deref(),
            range_path: self.range_path.as_deref(),
            count: sum.count.total(),
            value: sum.value.total(),
            overlap_ns: (self.profile_type == ProfileType::GpuTime).then(|| sum.overlap.total()),
            estimated: self.estimated,
            source_function: line.map(|it| &*it.0),
            source_file: line.and_then(|it| it.1.as_deref()),
            source_line: line.and_then(|it| it.2),
            process_id: self.process.0,
            pid: self.process.1,
            stack_id: self.stack,
            device_uuid: self.device.as_deref(),
        }
    }
}

/// A sum that keeps exact terms apart from weighted ones, so that it is rounded only once.
#[derive(Clone, Copy, Debug, Default)]
pub struct Amount {
    exact: u64,
    weighted: f64,
}

impl Amount {
    #[inline]
    fn new(value: u64, weight: f64) -> Self {
        match weight {
            1.0 => Self {
                exact: value,
                weighted: 0.0,
            },
            // `max` also turns NaN into 0.
            _ => Self {
                exact: 0,
                weighted: (value as f64 * weight).max(0.0),
            },
        }
    }

    #[inline]
    fn add(&mut self, other: Self) {
        self.exact = self.exact.saturating_add(other.exact);
        self.weighted += other.weighted;
    }

    pub fn total(self) -> u64 {
        self.exact.saturating_add(self.weighted.round() as u64)
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Sum {
    pub count: Amount,
    pub value: Amount,
    pub overlap: Amount,
}

impl Sum {
    pub fn exact(count: u64, value: u64, overlap: u64) -> Self {
        Self {
            count: Amount::new(count, 1.0),
            value: Amount::new(value, 1.0),
            overlap: Amount::new(overlap, 1.0),
        }
    }

    #[inline]
    pub fn of_row(value: u64, overlap: u64, weight: f64) -> Self {
        Self {
            count: Amount::new(1, weight),
            value: Amount::new(value, weight),
            overlap: Amount::new(overlap, weight),
        }
    }

    #[inline]
    pub fn add(&mut self, other: Self) {
        self.count.add(other.count);
        self.value.add(other.value);
        self.overlap.add(other.overlap);
    }

    /// For a sum of weighted rows.
    pub fn times(mut self, factor: f64) -> Self {
        self.count.weighted *= factor;
        self.value.weighted *= factor;
        self.overlap.weighted *= factor;
        self
    }
}
