//! Derives the rows of `extrapolations` that a killed writer had yet to store.
//!
//! The time after halfway to a process's next window waits for that window. If it never comes, the last one
//! stands for that time too, as it does when a process ends.

use std::collections::BTreeMap;
use std::time::Duration;

use super::aggregate::interval_start;
use super::buffer::RowBuffer;
use super::coverage::{end, process_with};
use crate::coverage_state::SAMPLED;
use crate::{AGGREGATE_INTERVAL, CoverageColumns, Extrapolation, ExtrapolationColumns};
use crate::{Date, Part, ProcessId, RecordingId, Result, Store, Table, Timestamp};

/// Well over the nine minutes that can wait for a window.
const LOOK_BACK: Duration = Duration::from_secs(3600);

/// A process's latest window that stands for any time.
struct Latest {
    pid: u32,
    start: Timestamp,
    duration_ns: u64,
    factor_per_ns: f64,
    stands_until: Timestamp,
    sampled_until: Timestamp,
}

/// The missing rows by date, and the time at which they begin if that is before `since`. The coverage must be whole.
pub(super) fn derive_extrapolations(
    store: &Store,
    recording: RecordingId,
    mut since: Timestamp,
) -> Result<(BTreeMap<Date, RowBuffer>, Timestamp)> {
    let mut windows = BTreeMap::<ProcessId, Latest>::new();
    let parts = store.parts_of(recording, Table::Extrapolations, since.before(LOOK_BACK))?;
    for batch in parts.iter().flat_map(Part::batches) {
        let batch = batch?;
        let c = ExtrapolationColumns::new(&batch);
        for row in 0..batch.num_rows() {
            let (process, duration_ns) = (c.process_id.get(row), c.duration_ns.get(row));
            if c.is_last.get(row) {
                windows.remove(&process);
            } else if duration_ns > 0 {
                let stands_until = end(c.start.get(row), duration_ns);
                let latest = Latest {
                    pid: c.pid.get(row),
                    start: c.window_start.get(row),
                    duration_ns: c.window_duration_ns.get(row),
                    factor_per_ns: c.factor.get(row) / duration_ns as f64,
                    stands_until,
                    sampled_until: stands_until,
                };
                windows.insert(process, latest);
            }
        }
    }
    let parts = store.parts_of(recording, Table::Coverage, since)?;
    for batch in parts.iter().flat_map(Part::batches) {
        let batch = batch?;
        let c = CoverageColumns::new(&batch);
        for row in (0..batch.num_rows()).filter(|&row| c.state.get(row) == SAMPLED) {
            if let Some(window) = windows.get_mut(&c.process_id.get(row)) {
                let until = end(c.start.get(row), c.duration_ns.get(row));
                window.sampled_until = window.sampled_until.max(until);
            }
        }
    }

    let mut buffers = BTreeMap::new();
    for (id, window) in windows {
        let mut start = window.stands_until;
        while start < window.sampled_until {
            since = since.min(interval_start(start));
            let until = (interval_start(start).after(AGGREGATE_INTERVAL)).min(window.sampled_until);
            let (duration_ns, date) = (until.0.abs_diff(start.0), start.date());
            let buffer = buffers.entry(date);
            let buffer = buffer.or_insert_with(|| RowBuffer::new(Table::Extrapolations, date));
            buffer.push(&Extrapolation {
                start,
                duration_ns,
                window_start: window.start,
                window_duration_ns: window.duration_ns,
                factor: window.factor_per_ns * duration_ns as f64,
                is_last: until == window.sampled_until,
                process: &process_with(id, window.pid),
            });
            start = until;
        }
    }
    Ok((buffers, since))
}
