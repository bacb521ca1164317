//! Sums raw rows by interval, until they become rows of `aggregates`.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use arrow_array::RecordBatch;
use foldhash::HashMap;

use super::measure::{Common, Measures, measure};
use crate::{AggregateColumns, AggregateRow, Attribution, Contribution, ProcessId, ProfileType};
use crate::{StackId, Table, Timestamp};

/// The length of an interval of `aggregates`. Intervals start at its multiples.
pub const AGGREGATE_INTERVAL: Duration = Duration::from_secs(10);
const INTERVAL_NS: i64 = AGGREGATE_INTERVAL.as_nanos() as i64;
/// How long an interval waits for rows that are on their way. Later ones get rows of their own.
const GRACE: Duration = Duration::from_secs(2);
const MAX_BYTES: usize = 16 << 20;

/// The start of the interval that holds `time`.
pub(crate) fn interval_start(time: Timestamp) -> Timestamp {
    // Near `i64::MIN` the interval's start would overflow, so such a time goes to the next
    // interval.
    let start = time.0.checked_sub(time.0.rem_euclid(INTERVAL_NS));
    Timestamp(start.unwrap_or(time.0 / INTERVAL_NS * INTERVAL_NS))
}

/// Its fields are in the sort order in which rows compress best.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct Key {
    pub start: Timestamp,
    profile_type: ProfileType,
    process: (ProcessId, u32),
    device: Option<Arc<str>>,
    stack: StackId,
    operation: Option<Arc<str>>,
    range_path: Option<Arc<str>>,
    estimated: bool,
}

impl Key {
    fn bytes(&self) -> usize {
        let texts = [&self.device, &self.operation, &self.range_path];
        size_of::<(Key, Sum)>()
            + texts
                .into_iter()
                .flatten()
                .map(|text| text.len())
                .sum::<usize>()
    }

    pub fn row(&self, sum: Sum) -> AggregateRow<'_> {
        AggregateRow {
            start: self.start,
            duration_ns: INTERVAL_NS as u64,
            profile_type: self.profile_type,
            operation: self.operation.as_deref(),
            range_path: self.range_path.as_deref(),
            count: sum.count.total(),
            value: sum.value.total(),
            estimated: self.estimated,
            process_id: self.process.0,
            pid: self.process.1,
            stack_id: self.stack,
            device_uuid: self.device.as_deref(),
        }
    }
}

/// A sum that keeps exact terms apart from weighted ones, so that it is rounded only once.
#[derive(Clone, Copy, Debug, Default)]
struct Amount {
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

    fn total(self) -> u64 {
        self.exact.saturating_add(self.weighted.round() as u64)
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Sum {
    count: Amount,
    value: Amount,
}

impl Sum {
    fn exact(count: u64, value: u64) -> Self {
        Self {
            count: Amount::new(count, 1.0),
            value: Amount::new(value, 1.0),
        }
    }
}

#[derive(Default)]
pub(super) struct Aggregator {
    sums: HashMap<Key, Sum>,
    bytes: usize,
}

impl Aggregator {
    fn merge(&mut self, key: Key, sum: Sum) {
        let total = self.sums.entry(key).or_insert_with_key(|key| {
            self.bytes += key.bytes();
            Sum::default()
        });
        total.count.add(sum.count);
        total.value.add(sum.value);
    }

    /// Adds the rows of `batch`, if its table counts in some profile.
    pub fn accumulate(&mut self, table: Table, batch: &RecordBatch) {
        measure(
            table,
            batch,
            &mut Accumulator {
                aggregator: self,
                rows: batch.num_rows(),
            },
        );
    }

    pub fn contribute(&mut self, part: &Contribution<'_>) {
        let key = Key {
            start: interval_start(part.time),
            profile_type: part.profile_type,
            process: (part.process.id, part.process.pid),
            device: part.device.map(|device| device.uuid.as_str().into()),
            stack: part.stack.id(),
            operation: part.operation.map(Arc::from),
            range_path: part.range_path.map(Arc::from),
            estimated: part.estimated,
        };
        self.merge(key, Sum::exact(part.count, part.value));
    }

    /// Takes away what a batch of `aggregates` already holds.
    pub fn subtract(&mut self, batch: &RecordBatch) {
        let stored = AggregateColumns::new(batch);
        for row in 0..batch.num_rows() {
            let Some(profile_type) = ProfileType::from_name(stored.profile_type.get(row)) else {
                continue;
            };
            let key = Key {
                start: stored.start.get(row),
                profile_type,
                process: (stored.process_id.get(row), stored.pid.get(row)),
                device: stored.device_uuid.get(row).map(Arc::from),
                stack: stored.stack_id.get(row),
                operation: stored.operation.get(row).map(Arc::from),
                range_path: stored.range_path.get(row).map(Arc::from),
                estimated: stored.estimated.get(row),
            };
            let Some(sum) = self.sums.get_mut(&key) else {
                continue;
            };
            match sum.count.total().saturating_sub(stored.count.get(row)) {
                0 => {
                    self.sums.remove(&key);
                    self.bytes -= key.bytes();
                }
                count => {
                    *sum = Sum::exact(
                        count,
                        sum.value.total().saturating_sub(stored.value.get(row)),
                    );
                }
            }
        }
    }

    pub fn is_full(&self) -> bool {
        self.bytes >= MAX_BYTES
    }

    /// Takes the sums of the intervals that are `done`, in order.
    pub fn take(&mut self, done: impl Fn(Timestamp) -> bool) -> Vec<(Key, Sum)> {
        let mut taken: Vec<_> = self.sums.extract_if(|key, _| done(key.start)).collect();
        self.bytes -= taken.iter().map(|(key, _)| key.bytes()).sum::<usize>();
        taken.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        taken
    }
}

/// Whether the interval from `start` is over, or lies ahead because the clock was stepped back.
pub(super) fn is_done(start: Timestamp, now: Timestamp) -> bool {
    start.after(AGGREGATE_INTERVAL + GRACE) <= now || start > now.after(GRACE)
}

struct Accumulator<'a> {
    aggregator: &'a mut Aggregator,
    rows: usize,
}

impl Measures for Accumulator<'_> {
    fn add<'a>(
        &mut self,
        c: &Common<'a>,
        profile_type: ProfileType,
        launch: bool,
        measure: impl Fn(usize) -> Option<(Option<usize>, u64)>,
        operation: impl Fn(usize) -> Option<Cow<'a, str>>,
    ) {
        // Group by the batch's dictionary keys first, so strings are touched once for each group.
        let mut groups = HashMap::<[u64; 5], (usize, bool, Sum)>::default();
        let number = |key: Option<usize>| key.map_or(0, |key| key as u64 + 1);
        for row in 0..self.rows {
            let Some((operation, value)) = measure(row) else {
                continue;
            };
            let weight = c.weight.get(row);
            let inferred = c
                .gpu
                .is_some_and(|gpu| gpu.1.get(row) == Attribution::Inferred.name());
            let estimated = inferred || weight != 1.0;
            let group = [
                interval_start(c.time.get(row)).0 as u64,
                c.process_id.get(row).0 as u64,
                c.stack_id.get(row).0 as u64,
                number(operation) << 32 | number(c.range_path.key(row)),
                number(c.gpu.map(|gpu| gpu.0.key(row))) << 1 | u64::from(estimated),
            ];
            let (.., sum) = groups
                .entry(group)
                .or_insert((row, estimated, Sum::default()));
            sum.count.add(Amount::new(1, weight));
            sum.value.add(Amount::new(value, weight));
        }
        for (row, estimated, sum) in groups.into_values() {
            let key = Key {
                start: interval_start(c.time.get(row)),
                profile_type,
                process: (c.process_id.get(row), c.pid.get(row)),
                device: c.gpu.map(|gpu| gpu.0.get(row).into()),
                stack: c.stack_id.get(row),
                operation: operation(row).map(Arc::from),
                range_path: c.range_path.get(row).map(Arc::from),
                estimated,
            };
            if launch {
                let key = Key {
                    profile_type: ProfileType::Launches,
                    ..key.clone()
                };
                self.aggregator.merge(
                    key,
                    Sum {
                        count: sum.count,
                        value: sum.count,
                    },
                );
            }
            self.aggregator.merge(key, sum);
        }
    }
}
