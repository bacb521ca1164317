//! The time that each window stands for. A window's events count in a selected time as far as it stands for
//! that, even if they happened outside it.

use std::collections::BTreeMap;

use foldhash::HashMap;
use gpufl_store::coverage_state::SAMPLED;
use gpufl_store::{
    CoverageColumns, ExtrapolationColumns, ProcessId, RecordingId, Table, Timestamp,
};

use crate::Error;
use crate::coverage::MAX_LAG_NS;
use crate::math::intervals::{Span, Spans};
use crate::source::{INTERVAL_NS, LOOK_BACK_NS, Source};

#[derive(Clone, Copy, Default)]
pub struct Window {
    /// When its events were launched.
    calls: Span,
    pub stands_for: Span,
    /// What to multiply their weights by, for all that time.
    pub factor: f64,
    is_last: bool,
    /// Whether its raw events may have expired.
    has_expired: bool,
}

impl Window {
    /// What to multiply its weights by, for `time`.
    pub fn factor_in(&self, time: Span) -> f64 {
        let share =
            self.stands_for.intersect(time).ns() as f64 / self.stands_for.ns().max(1) as f64;
        self.factor * share
    }
}

/// By recording, process and start.
pub struct Windows(BTreeMap<(RecordingId, ProcessId, i64), Window>);

impl Windows {
    pub fn read(source: &Source) -> Result<Self, Error> {
        let Span { start, end } = source.time_range;
        let mut windows = BTreeMap::<_, Window>::new();
        // A window can be announced a little before its start, and a row ends with its interval.
        let time = Span::new(
            start.saturating_sub(LOOK_BACK_NS),
            end.saturating_add(INTERVAL_NS),
        );
        for part in source.parts(Table::Extrapolations, time, &[])? {
            for batch in part.batches() {
                let batch = batch?;
                let rows = ExtrapolationColumns::new(&batch);
                for row in 0..batch.num_rows() {
                    let Timestamp(start) = rows.window_start.get(row);
                    let key = (part.segment().recording, rows.process_id.get(row), start);
                    let window = windows.entry(key).or_default();
                    window.calls = Span::lasting(start, rows.window_duration_ns.get(row));
                    window.has_expired = start < source.raw_since(&part);
                    window.is_last |= rows.is_last.get(row);
                    let time = Span::lasting(rows.start.get(row).0, rows.duration_ns.get(row));
                    if !time.is_empty() {
                        window.stands_for = window.stands_for.hull(time);
                        window.factor += rows.factor.get(row).max(0.0);
                    }
                }
            }
        }
        let mut windows = Self(windows);
        windows.extend_latest(source)?;
        Ok(windows)
    }

    /// The next window says only afterwards what it stands for. Until then the one before stands in, for as
    /// long as the process is known to be traced in windows.
    fn extend_latest(&mut self, source: &Source) -> Result<(), Error> {
        let mut latest = HashMap::default();
        for (&(recording, process, _), window) in &mut self.0 {
            if window.is_last {
                latest.remove(&(recording, process));
            } else if !window.stands_for.is_empty() {
                latest.insert((recording, process), window);
            }
        }
        let Span { start, end } = source.time_range;
        latest.retain(|_, window| window.stands_for.end < end);
        let Some(since) = latest.values().map(|it| it.stands_for.end).min() else {
            return Ok(());
        };
        let now = Timestamp::now().0;
        let time = Span::new(since.max(start).saturating_sub(2 * MAX_LAG_NS), end);
        for part in source.parts(Table::Coverage, time, &[])? {
            for batch in part.batches() {
                let batch = batch?;
                let rows = CoverageColumns::new(&batch);
                for row in (0..batch.num_rows()).filter(|&row| rows.state.get(row) == SAMPLED) {
                    let key = (part.segment().recording, rows.process_id.get(row));
                    let stored = Span::lasting(rows.start.get(row).0, rows.duration_ns.get(row));
                    let is_live = now.abs_diff(stored.end) < MAX_LAG_NS as u64;
                    let until = if is_live { now } else { stored.end };
                    if let Some(window) = latest.get_mut(&key) {
                        let Span { start, end } = window.stands_for;
                        let longer = Span::new(start, until.max(end));
                        window.factor *= longer.ns() as f64 / window.stands_for.ns() as f64;
                        window.stands_for = longer;
                    }
                }
            }
        }
        Ok(())
    }

    /// The window in which a process launched something.
    pub fn at(&self, recording: RecordingId, process: ProcessId, time: i64) -> Option<&Window> {
        let own = (recording, process, i64::MIN)..=(recording, process, time);
        let (_, window) = self.0.range(own).next_back()?;
        window.calls.contains(time).then_some(window)
    }

    /// What each process's windows stand for.
    pub fn times(&self) -> impl Iterator<Item = (ProcessId, Span)> {
        (self.0.iter()).map(|((_, process, _), window)| (*process, window.stands_for))
    }

    /// The times that hold the events which count in `time`, or in an interval of the aggregates that it touches.
    pub fn widen(&self, time: Span) -> Spans {
        let around = |it: Span| {
            Span::new(
                it.start.saturating_sub(INTERVAL_NS),
                it.end.saturating_add(INTERVAL_NS),
            )
        };
        let wanted =
            (self.0.values()).filter(|it| !it.stands_for.intersect(around(time)).is_empty());
        // A kernel starts some time after its launch.
        let events = wanted.map(|it| Span::new(it.calls.start, around(it.calls).end));
        events.chain([time]).collect()
    }

    /// By recording, the end of the time whose windows have lost their raw events to retention.
    pub fn expired_until(&self) -> HashMap<RecordingId, i64> {
        let mut ends = HashMap::default();
        for ((recording, ..), window) in self.0.iter().filter(|(_, it)| it.has_expired) {
            let end = ends.entry(*recording).or_insert(i64::MIN);
            *end = window.stands_for.end.max(*end);
        }
        ends
    }
}
