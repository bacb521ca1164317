//! Spreads the sums of each window over the intervals that it stands for.
//!
//! A window's events and its rows of `extrapolations` both come over time. Each sum is multiplied by each
//! row, whichever of them came first.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use foldhash::{HashMap, HashSet};

use super::sum::{Key, Sum, interval_start};
use crate::{ExtrapolationColumns, ProcessId, Stack, Timestamp};

/// How long before a time the window that stands for it may lie, as it does in a job that is weeks old.
pub const LONGEST_REST: Duration = Duration::from_secs(21 * 3600);
/// How long a window that stands for no more time is kept, for events that are on their way.
const LINGER: Duration = Duration::from_secs(30);
/// Beyond it, new sums are kept only by process and GPU.
const MAX_BYTES: usize = 64 << 20;
const SUM_BYTES: usize = size_of::<(Key, Sum)>();

#[derive(Default)]
struct Window {
    end: Timestamp,
    /// The intervals that it stands for so far, with their factors.
    intervals: Vec<(Timestamp, f64)>,
    sums: HashMap<Key, Sum>,
    /// Whether it stands for no more time, since another window has taken over or the process has ended.
    is_done: bool,
    done_since: Option<Timestamp>,
}

#[derive(Default)]
pub struct Windows {
    by_start: BTreeMap<(ProcessId, Timestamp), Window>,
    /// The texts of their keys. A large model has many stacks for each kernel, in each rank.
    texts: HashSet<Arc<str>>,
    bytes: usize,
}

fn share(key: &Key, sum: Sum, (start, factor): (Timestamp, f64)) -> (Key, Sum) {
    (
        Key {
            start,
            ..key.clone()
        },
        sum.times(factor),
    )
}

impl Windows {
    /// The start of the process's window that holds `time`.
    pub fn start_of(&self, process: ProcessId, time: Timestamp) -> Option<Timestamp> {
        let (&(owner, start), window) = self.by_start.range(..=(process, time)).next_back()?;
        (owner == process && time < window.end).then_some(start)
    }

    /// Gives what the row adds to the aggregates.
    pub fn add_extrapolation(
        &mut self,
        rows: &ExtrapolationColumns,
        row: usize,
    ) -> Vec<(Key, Sum)> {
        let (process, start) = (rows.process_id.get(row), rows.window_start.get(row));
        let (factor, is_last) = (rows.factor.get(row), rows.is_last.get(row));
        let window = self.by_start.entry((process, start)).or_default();
        window.end = start.after(Duration::from_nanos(rows.window_duration_ns.get(row)));
        let mut shares = Vec::new();
        if factor > 0.0 {
            let interval = (interval_start(rows.start.get(row)), factor);
            window.intervals.push(interval);
            shares.extend((window.sums.iter()).map(|(key, sum)| share(key, *sum, interval)));
        }
        let own = (process, Timestamp(i64::MIN))..=(process, Timestamp(i64::MAX));
        for ((_, other), window) in self.by_start.range_mut(own) {
            window.is_done |= is_last || (factor > 0.0 && *other < start);
        }
        shares
    }

    /// Gives what a sum adds to the aggregates. The key's start is from [`Self::start_of`].
    pub fn add_sum(&mut self, mut key: Key, sum: Sum) -> Vec<(Key, Sum)> {
        let window = self.by_start.entry((key.process.0, key.start)).or_default();
        let shares = Vec::from_iter(window.intervals.iter().map(|it| share(&key, sum, *it)));
        if self.bytes >= MAX_BYTES && !window.sums.contains_key(&key) {
            (key.stack, key.operation, key.range_path) = (Stack::new([]).id(), None, None);
        }
        if let Some(total) = window.sums.get_mut(&key) {
            total.add(sum);
        } else if !window.is_done {
            let texts = [&mut key.device, &mut key.operation, &mut key.range_path];
            for text in texts.into_iter().flatten() {
                match self.texts.get(text) {
                    Some(known) => *text = known.clone(),
                    None => {
                        self.bytes += text.len();
                        self.texts.insert(text.clone());
                    }
                }
            }
            self.bytes += SUM_BYTES;
            window.sums.insert(key, sum);
        }
        shares
    }

    pub fn keys(&self) -> impl Iterator<Item = &Key> {
        self.by_start.values().flat_map(|window| window.sums.keys())
    }

    pub fn forget_old(&mut self, now: Timestamp) {
        self.by_start.retain(|_, window| {
            if window.is_done {
                self.bytes -= std::mem::take(&mut window.sums).len() * SUM_BYTES;
            }
            !window.is_done || now < window.done_since.get_or_insert(now).after(LINGER)
        });
        let unused = self.texts.extract_if(|text| Arc::strong_count(text) == 1);
        self.bytes -= unused.map(|text| text.len()).sum::<usize>();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{ProfileType, StackId};

    /// Adds a kernel of a long name under each of so many stacks, and gives the counts with and without their names.
    fn kept(stacks: i64, name_of: impl Fn(i64) -> String) -> [u64; 2] {
        let mut windows = Windows::default();
        for stack in 0..stacks {
            let key = Key {
                start: Timestamp(0),
                profile_type: ProfileType::Launches,
                process: (ProcessId(1), 1),
                device: None,
                stack: StackId(stack),
                operation: Some(name_of(stack).repeat(1000).into()),
                range_path: None,
                estimated: true,
            };
            windows.add_sum(key, Sum::exact(1, 1, 0));
        }
        assert!(windows.bytes < MAX_BYTES + (1 << 20));
        let mut counts = [0; 2];
        for window in windows.by_start.values_mut() {
            for (key, sum) in &window.sums {
                counts[usize::from(key.operation.is_none())] += sum.count.total();
            }
            window.is_done = true;
        }
        windows.forget_old(Timestamp(0));
        assert_eq!(windows.bytes, 0);
        counts
    }

    #[test]
    fn sums_share_their_names_and_stay_whole_past_the_limit() {
        assert_eq!(kept(10_000, |_| "0123456789".into()), [10_000, 0]);
        let [named, unnamed] = kept(10_000, |stack| format!("{stack:010}"));
        assert!(
            unnamed > 0 && named + unnamed == 10_000,
            "{named} {unnamed}"
        );
    }
}
