//! How far a sink has come through a store, and what it has counted on the way.

use std::collections::{BTreeMap, HashMap, HashSet};

use gpufl_store::{Part, RecordingId, Table, Tier};
use serde::{Deserialize, Serialize};

use crate::sent::Sent;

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

/// How far one part has been sent.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Position {
    /// The rows before this were sent or dropped.
    pub row: u64,
    /// The rows from there that are being sent as profiles.
    pub run: Option<Run>,
    pub done: bool,
}

/// A fixed range of rows. It always gives the same list of samples, so a request that is retried,
/// even after a restart, is identical to the first.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Run {
    pub rows: u64,
    /// A hash of the label settings, which the list depends on.
    pub shape: u64,
    #[serde(flatten)]
    pub sent: Sent,
}

/// The slice of time whose `gpu-idle` profile is being sent, in nanoseconds. All earlier time is
/// done.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct TimeSlice {
    pub start: i64,
    pub end: i64,
    #[serde(flatten)]
    pub sent: Sent,
}

impl TimeSlice {
    pub fn empty(time: i64) -> Self {
        Self {
            start: time,
            end: time,
            sent: Sent::default(),
        }
    }
}

/// The numbered parts of one writer in one table. Each part in a replica is a sequence of its own.
#[derive(Debug, Default, Serialize, Deserialize)]
struct Sequence {
    /// Every part before this is done.
    next: u64,
    /// Every part before this has existed.
    seen: u64,
    positions: BTreeMap<u64, Position>,
}

/// The name of the part's [`Sequence`], and its number in that.
fn sequence_of(part: &Part) -> (String, u64) {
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
    pub idle: Option<TimeSlice>,
    /// The collector's [`gpufl_store::Replica::lookups_id`], when it last answered.
    #[serde(default)]
    pub lookups_id: Option<u64>,
    /// By table, then by the name that [`sequence_of`] gives.
    tables: BTreeMap<String, BTreeMap<String, Sequence>>,
}

impl Cursor {
    pub fn position(&self, part: &Part) -> Position {
        let (name, number) = sequence_of(part);
        match self
            .tables
            .get(part.segment().table.name())
            .and_then(|table| table.get(&name))
        {
            Some(sequence) if number < sequence.next => Position {
                done: true,
                ..Position::default()
            },
            Some(sequence) => sequence.positions.get(&number).cloned().unwrap_or_default(),
            None => Position::default(),
        }
    }

    pub fn set(&mut self, part: &Part, position: Position) {
        let (name, number) = sequence_of(part);
        let table = self
            .tables
            .entry(part.segment().table.name().into())
            .or_default();
        let sequence = table.entry(name).or_default();
        sequence.seen = sequence.seen.max(number.saturating_add(1));
        sequence.positions.insert(number, position);
        sequence.advance();
    }

    /// Makes every lookup unsent.
    pub fn forget_lookups(&mut self) {
        let is_lookup =
            |name: &str| Table::from_name(name).is_some_and(|it| it.tier() == Tier::Lookup);
        self.tables.retain(|name, _| !is_lookup(name));
    }

    /// Counts the parts of `table` that are gone unsent, and forgets the sequences that have ended.
    ///
    /// It takes two listings, because one is not atomic: it can show a new part and miss an older
    /// one on another date, which would then look expired. Every part numbered below one in `first`
    /// existed before `second` began, so if `second` lacks it, it is really gone.
    pub fn reconcile(
        &mut self,
        table: Table,
        first: &[Part],
        second: &[Part],
        recordings: &HashSet<RecordingId>,
    ) {
        // Files that expired before this sink first ran do not count as lost.
        let is_new = !self.tables.contains_key(table.name());
        let table = self.tables.entry(table.name().into()).or_default();
        for (name, number) in first.iter().map(sequence_of) {
            let sequence = table.entry(name).or_default();
            sequence.seen = sequence.seen.max(number.saturating_add(1));
        }
        let mut listed = HashMap::<_, Vec<_>>::new();
        for (name, number) in second.iter().map(sequence_of) {
            listed.entry(name).or_default().push(number);
        }
        table.retain(|name, sequence| {
            let numbers = listed.get(name).into_iter().flatten().copied();
            let oldest = numbers
                .filter(|&number| number >= sequence.next)
                .chain([sequence.seen])
                .min();
            let oldest = oldest.unwrap_or(sequence.seen).max(sequence.next);
            let later = sequence.positions.split_off(&oldest);
            let passed = std::mem::replace(&mut sequence.positions, later);
            let sent = passed.values().filter(|position| position.done).count() as u64;
            if !is_new {
                let expired = (oldest - sequence.next).saturating_sub(sent);
                self.counters.expired_files = self.counters.expired_files.saturating_add(expired);
            }
            sequence.next = oldest;
            sequence.advance();
            // Keep the sequence while its recording exists, since the writer may still add to it.
            listed.contains_key(name) || name.parse().is_ok_and(|id| recordings.contains(&id))
        });
    }
}

impl Sequence {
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
