//! Narrows a store to the recordings and dates that a filter needs.
//!
//! Each recording stores its lookups again on each date, so the files of one recording and date
//! stand alone. Leaving the others out keeps the cost of a query apart from the size of the store.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use super::Store;
use super::scan::Subset;
use crate::column::Cell;
use crate::{Date, LONGEST_REST, ProcessId, RecordingColumns, Result, Table, Tier, Timestamp};

/// How long after a time the window that stands for it may lie. That suits budgets down to 0.02%.
const LONGEST_LEAD: Duration = Duration::from_secs(3600);

impl Store {
    /// The same, with all its files.
    pub fn whole(&self) -> Self {
        Self {
            subset: None,
            ..self.clone()
        }
    }

    fn with(&self, subset: Subset) -> Self {
        Self {
            subset: Some(subset.into()),
            ..self.clone()
        }
    }

    /// Only the recordings and dates that may have a row from `since` to `until`.
    pub fn narrow_to_time(&self, since: Timestamp, until: Timestamp) -> Result<Self> {
        let mut subset = Subset::new();
        for &table in Table::ALL
            .iter()
            .filter(|it| it.tier() != Tier::Lookup && !it.is_derived())
        {
            let scan = self.scan(table).since(since).until(until);
            for part in scan.parts_except(&subset)? {
                let segment = part.segment();
                (subset.entry(segment.date).or_default()).insert(segment.recording);
            }
        }
        let recordings = HashSet::<_>::from_iter(subset.values().flatten().copied());
        // A window may lie across midnight from the time that it stands for.
        for time in [since.before(LONGEST_REST), until.after(LONGEST_LEAD)] {
            subset.entry(time.date()).or_default().extend(&recordings);
        }
        Ok(self.with(subset))
    }

    /// Only the hosts and dates that have a process which is `wanted`. Other processes stay, since
    /// they share its GPUs.
    pub fn narrow_to_hosts(&self, wanted: impl Fn(ProcessId) -> bool) -> Result<Self> {
        let mut recordings = HashMap::<String, HashSet<_>>::new();
        let mut needed = HashSet::<(String, Date)>::new();
        let scan = self.scan(Table::Processes).columns(&["process_id", "host"]);
        for part in scan.fetch()? {
            let segment = part.segment();
            // A row of the day before may last into this one.
            let eve = segment.date.start().before(Duration::from_secs(1)).date();
            for batch in part.batches() {
                let batch = batch?;
                let ids = ProcessId::view(batch.column_by_name("process_id"));
                let hosts = <&str>::view(batch.column_by_name("host"));
                for row in 0..batch.num_rows() {
                    let host = hosts.get(row);
                    (recordings.entry(host.into()).or_default()).insert(segment.recording);
                    if wanted(ids.get(row)) {
                        needed.extend([eve, segment.date].map(|date| (host.into(), date)));
                    }
                }
            }
        }
        let mut subset = Subset::new();
        for (host, date) in needed {
            let is_in = |id: &&_| {
                let old = self.subset.as_ref();
                old.is_none_or(|old| old.get(&date).is_some_and(|ids| ids.contains(*id)))
            };
            for &id in recordings[&host].iter().filter(is_in) {
                subset.entry(date).or_default().insert(id);
            }
        }
        Ok(self.with(subset))
    }

    /// When the first recording of the whole store began. Ids sort by time, so it reads few files.
    pub fn start(&self) -> Result<Option<Timestamp>> {
        let mut by_age = BTreeMap::<_, Vec<_>>::new();
        for part in self.whole().scan(Table::Recordings).parts()? {
            let id = part.segment().recording;
            (by_age
                .entry((id.millisecond(), part.segment().date))
                .or_default())
            .push(part);
        }
        for parts in by_age.values() {
            let mut starts = Vec::new();
            for batch in parts.iter().flat_map(|part| part.batches()) {
                let batch = batch?;
                let column = RecordingColumns::new(&batch).start;
                starts.extend((0..batch.num_rows()).map(|row| column.get(row)));
            }
            if let Some(start) = starts.into_iter().min() {
                return Ok(Some(start));
            }
        }
        Ok(None)
    }
}
