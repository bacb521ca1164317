//! Sums raw rows by interval, until they become rows of `aggregates`.

mod overlaps;
mod sum;
mod windows;

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use arrow_array::RecordBatch;
use foldhash::HashMap;

use self::overlaps::Overlaps;
pub use self::sum::AGGREGATE_INTERVAL;
pub(crate) use self::sum::interval_start;
use self::sum::{Key, Sum};
pub use self::windows::LONGEST_REST;
use self::windows::Windows;
use super::measure::{Common, Measures, measure};
use crate::{AggregateColumns, Attribution, Contribution, ExtrapolationColumns, ProfileType};
use crate::{Stack, StackId, Table, Timestamp};

/// How long an interval waits for rows that are on their way. Later ones get rows of their own.
const GRACE: Duration = Duration::from_secs(2);
const MAX_BYTES: usize = 16 << 20;

#[derive(Default)]
pub(super) struct Aggregator {
    sums: HashMap<Key, Sum>,
    bytes: usize,
    windows: Windows,
    overlaps: Overlaps,
}

impl Aggregator {
    fn merge(&mut self, key: Key, sum: Sum) {
        let total = self.sums.entry(key).or_insert_with_key(|key| {
            self.bytes += key.bytes();
            Sum::default()
        });
        total.add(sum);
    }

    /// With `is_in_window`, the key's start is that of a window.
    fn add(&mut self, key: Key, sum: Sum, is_in_window: bool) {
        if !is_in_window {
            return self.merge(key, sum);
        }
        for (key, sum) in self.windows.add_sum(key, sum) {
            self.merge(key, sum);
        }
    }

    /// Adds the rows of `batch`, if its table counts in some profile. A window's first row of `extrapolations`
    /// must come before its events.
    pub fn accumulate(&mut self, table: Table, batch: &RecordBatch) {
        let rows = batch.num_rows();
        if table == Table::Extrapolations {
            let columns = ExtrapolationColumns::new(batch);
            for row in 0..rows {
                for (key, sum) in self.windows.add_extrapolation(&columns, row) {
                    self.merge(key, sum);
                }
            }
        }
        let aggregator = self;
        measure(
            table,
            batch,
            &mut Accumulator {
                aggregator,
                table,
                rows,
            },
        );
    }

    pub fn forget_old(&mut self, now: Timestamp) {
        self.overlaps.forget_old(now);
        self.windows.forget_old(now);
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
        self.merge(key, Sum::exact(part.count, part.value, 0));
    }

    /// Takes away what a batch of `aggregates` already holds.
    pub fn subtract(&mut self, batch: &RecordBatch) {
        let (stored, no_stack) = (AggregateColumns::new(batch), Stack::new([]).id());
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
            // Such a row holds all that the windows had no room for, which must not be added again.
            if key.estimated && key.operation.is_none() && key.stack == no_stack {
                let group = |it: &Key| (it.start, it.profile_type, it.process, it.estimated);
                let held = self.sums.extract_if(|it, _| group(it) == group(&key));
                self.bytes -= held.map(|(it, _)| it.bytes()).sum::<usize>();
            }
            let Some(sum) = self.sums.get_mut(&key) else {
                continue;
            };
            match sum.count.total().saturating_sub(stored.count.get(row)) {
                0 => {
                    self.sums.remove(&key);
                    self.bytes -= key.bytes();
                }
                count => {
                    let value = sum.value.total().saturating_sub(stored.value.get(row));
                    let overlap = stored.overlap_ns.get(row).unwrap_or(0);
                    *sum = Sum::exact(count, value, sum.overlap.total().saturating_sub(overlap));
                }
            }
        }
    }

    /// Those of the rows that it may yet give.
    pub fn stacks(&self) -> impl Iterator<Item = StackId> {
        let keys = self.sums.keys().chain(self.windows.keys());
        keys.map(|key| key.stack)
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
    table: Table,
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
        let duration = |row| measure(row).map_or(0, |(_, ns)| ns);
        let overlaps = match profile_type {
            ProfileType::GpuTime => self.aggregator.overlaps.add(c, self.rows, duration),
            _ => Vec::new(),
        };
        // Group by the batch's dictionary keys first, so strings are touched once for each group.
        let mut groups = HashMap::<[u64; 5], (usize, bool, bool, Sum)>::default();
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
            let window = (weight != 1.0 && self.table.is_extrapolated()).then(|| {
                let launched = c.gpu.and_then(|gpu| gpu.2.get(row));
                let windows = &self.aggregator.windows;
                windows.start_of(c.process_id.get(row), launched.unwrap_or(c.time.get(row)))
            });
            let window = window.flatten();
            let group = [
                window.unwrap_or(interval_start(c.time.get(row))).0 as u64,
                c.process_id.get(row).0 as u64,
                c.stack_id.get(row).0 as u64,
                number(operation) << 32 | number(c.range_path.key(row)),
                number(c.gpu.map(|gpu| gpu.0.key(row))) << 2
                    | u64::from(window.is_some()) << 1
                    | u64::from(estimated),
            ];
            let (.., sum) =
                groups
                    .entry(group)
                    .or_insert((row, estimated, window.is_some(), Sum::default()));
            let overlap = overlaps.get(row).copied().unwrap_or(0);
            sum.add(Sum::of_row(value, overlap, weight));
        }
        for ([start, ..], (row, estimated, is_in_window, sum)) in groups {
            let key = Key {
                start: Timestamp(start as i64),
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
                let value = sum.count;
                (self.aggregator).add(key, Sum { value, ..sum }, is_in_window);
            }
            self.aggregator.add(key, sum, is_in_window);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::buffer::{Origin, RowBuffer};
    use super::*;
    use crate::ProcessId;

    #[test]
    fn a_stored_row_with_no_stack_holds_all_estimates_of_its_process_and_interval() {
        let key = |process, estimated| Key {
            start: Timestamp(0),
            profile_type: ProfileType::Launches,
            process: (ProcessId(process), 1),
            device: None,
            stack: StackId(7),
            operation: Some("kernel".into()),
            range_path: None,
            estimated,
        };
        let (mut missing, sum) = (Aggregator::default(), Sum::exact(5, 5, 0));
        for key in [key(1, true), key(1, false), key(2, true)] {
            missing.merge(key, sum);
        }
        let rest = Key {
            stack: Stack::new([]).id(),
            operation: None,
            ..key(1, true)
        };
        let mut stored = RowBuffer::new(Table::Aggregates, Timestamp(0).date());
        stored.push(&rest.row(sum, None));
        let origin = Origin {
            host: "host".into(),
            recording_id: "recording".into(),
        };
        missing.subtract(&stored.take(&origin).unwrap());
        let left = missing.take(|_| true).into_iter();
        let left = Vec::from_iter(left.map(|(key, _)| (key.process.0.0, key.estimated)));
        assert_eq!((left, missing.bytes), (vec![(1, false), (2, true)], 0));
    }
}
