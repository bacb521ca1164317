//! How far a sink has come through a store, and what it has counted on the way.

use std::collections::{BTreeMap, HashMap, HashSet};

use gpufl_store::{Part, RecordingId, Table};
use serde::{Deserialize, Serialize};

/// What has become of a store's rows at one sink.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Counters {
    /// Rows that the server took.
    pub sent_rows: u64,
    /// Rows that it refused for good.
    pub refused_rows: u64,
    /// Rows that were older than it accepts.
    pub too_old_rows: u64,
    /// Files that retention deleted before all their rows were sent.
    pub expired_files: u64,
    /// Files that were damaged.
    pub unreadable_files: u64,
    /// Attempts that failed, and were made again.
    pub failures: u64,
}

impl Counters {
    /// The name and value of each counter of data that will never arrive.
    pub fn losses(&self) -> [(&'static str, u64); 4] {
        [
            ("refused_rows", self.refused_rows),
            ("too_old_rows", self.too_old_rows),
            ("expired_files", self.expired_files),
            ("unreadable_files", self.unreadable_files),
        ]
    }
}

/// A place in one part.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Position {
    /// The rows before this are dealt with.
    pub row: u64,
    /// The rows from there that are on their way as profiles.
    pub run: Option<Run>,
    pub done: bool,
}

/// Rows that always make the same list of samples, so a request that is repeated is the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Run {
    pub rows: u64,
    /// A hash of the settings that shaped the list.
    pub shape: u64,
    pub samples_done: usize,
}

/// The time whose `gpu-idle` profile is on its way, in nanoseconds. All before it is dealt with.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Stretch {
    pub start: i64,
    pub end: i64,
    pub samples_done: usize,
}

impl Stretch {
    pub fn empty(time: i64) -> Self {
        Self {
            start: time,
            end: time,
            samples_done: 0,
        }
    }
}

/// The parts that one writer numbered in one table. A replica's part is a series by itself.
#[derive(Debug, Default, Serialize, Deserialize)]
struct Series {
    /// Every part before this is done.
    next: u64,
    /// Every part before this has existed.
    seen: u64,
    positions: BTreeMap<u64, Position>,
}

fn place(part: &Part) -> (String, u64) {
    let segment = part.segment();
    match part.first_row() {
        None => (segment.recording.to_string(), segment.sequence),
        Some(row) => (
            format!("{}-{}-{row}", segment.recording, segment.sequence),
            0,
        ),
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Cursor {
    pub counters: Counters,
    pub idle: Option<Stretch>,
    /// By table, then by the name that [`place`] gives.
    tables: BTreeMap<String, BTreeMap<String, Series>>,
}

impl Cursor {
    pub fn position(&self, part: &Part) -> Position {
        let (name, number) = place(part);
        match self
            .tables
            .get(part.segment().table.name())
            .and_then(|table| table.get(&name))
        {
            Some(series) if number < series.next => Position {
                done: true,
                ..Position::default()
            },
            Some(series) => series.positions.get(&number).copied().unwrap_or_default(),
            None => Position::default(),
        }
    }

    pub fn set(&mut self, part: &Part, position: Position) {
        let (name, number) = place(part);
        let table = self
            .tables
            .entry(part.segment().table.name().into())
            .or_default();
        let series = table.entry(name).or_default();
        series.seen = series.seen.max(number.saturating_add(1));
        series.positions.insert(number, position);
        series.advance();
    }

    /// Counts the parts of `table` that are gone unsent, and forgets series that are over.
    ///
    /// A listing can show a new part and miss an older one on another date. Every part numbered
    /// below one in the `first` listing existed before the `second` began.
    pub fn reconcile(
        &mut self,
        table: Table,
        first: &[Part],
        second: &[Part],
        recordings: &HashSet<RecordingId>,
    ) {
        // What expired before a sink was set up was never its to send.
        let is_new = !self.tables.contains_key(table.name());
        let table = self.tables.entry(table.name().into()).or_default();
        for (name, number) in first.iter().map(place) {
            let series = table.entry(name).or_default();
            series.seen = series.seen.max(number.saturating_add(1));
        }
        let mut listed = HashMap::<_, Vec<_>>::new();
        for (name, number) in second.iter().map(place) {
            listed.entry(name).or_default().push(number);
        }
        table.retain(|name, series| {
            let numbers = listed.get(name).into_iter().flatten().copied();
            let oldest = numbers
                .filter(|&number| number >= series.next)
                .chain([series.seen])
                .min();
            let oldest = oldest.unwrap_or(series.seen).max(series.next);
            let later = series.positions.split_off(&oldest);
            let passed = std::mem::replace(&mut series.positions, later);
            let sent = passed.values().filter(|position| position.done).count() as u64;
            if !is_new {
                let expired = (oldest - series.next).saturating_sub(sent);
                self.counters.expired_files = self.counters.expired_files.saturating_add(expired);
            }
            series.next = oldest;
            series.advance();
            // A writer that still runs will go on from the number that it has reached.
            listed.contains_key(name) || name.parse().is_ok_and(|id| recordings.contains(&id))
        });
    }
}

impl Series {
    fn advance(&mut self) {
        while self
            .positions
            .get(&self.next)
            .is_some_and(|position| position.done)
        {
            self.positions.remove(&self.next);
            self.next += 1;
        }
    }
}
