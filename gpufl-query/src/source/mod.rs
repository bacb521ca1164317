//! A store, seen through a selection.

mod catalog;
pub(crate) mod columns;
mod messages;
mod names;
mod overlap;
pub mod rows;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use gpufl_store::{
    Labels, Part, ProcessId, RecordBatch, RecordingId, SegmentId, Stack, StackColumns, StackId,
    Store, Table, Tier, Timestamp,
};

use self::catalog::Catalog;
pub use self::catalog::{DEVICE_KEYS, ProcessRef, RANGE_KEY};
use self::columns::Times;
pub use self::names::{Name, Names, Origin};
use self::overlap::{COVERAGE_LAG_NS, Claims, Overlaps};
use crate::math::intervals::{Span, Spans};
use crate::time::readable;
use crate::{Error, Moment, Selection, ShortNames};

/// GPU work that is newer than this may not have reached the disk, and its time would show as idle.
const WRITE_LAG: Duration = Duration::from_secs(2);
/// A recording that has no row this near to the selected time is left out. Losses and coverage are
/// stored up to a minute from the work that they explain.
const MARGIN: Duration = Duration::from_secs(60);
/// A rank that ended this long before the selected time is still known, and so is the latest window.
pub const LOOK_BACK_NS: i64 = 3_600_000_000_000;
/// Enough to hide a bucket's latency, and few enough to stop soon after the last stack is found.
const STACK_FILES_AT_ONCE: usize = 8;
/// The length of an interval of the aggregates.
pub const INTERVAL_NS: i64 = gpufl_store::AGGREGATE_INTERVAL.as_nanos() as i64;

/// Starts a display of progress, given a task's name and its size in bytes. The result is called
/// with the size of each file that has been read, and is dropped when the task ends.
pub type StartProgress = fn(&'static str, u64) -> Box<dyn FnMut(u64)>;

/// One or more stores, read as one and seen through a selection.
pub struct Source {
    /// Narrowed to the selected time, and to the hosts of the selected processes.
    pub(crate) store: Store,
    /// With the other hosts too, whose labels messages name, and whose ranks a job may wait for.
    wider_store: Store,
    title: String,
    pub(crate) selection: Selection,
    pub(crate) catalog: Catalog,
    pub(crate) names: Names,
    /// The selected time.
    pub(crate) time_range: Span,
    /// Before these times, aggregates stand in for each recording's raw events.
    raw_since: HashMap<RecordingId, Timestamp>,
    /// The latest of those times that is due to missing or damaged raw events.
    pub(crate) damaged_until: Option<i64>,
    /// By recording, from when a damaged file may have held GPU work that no aggregate has.
    pub(crate) unreliable_since: HashMap<Name, i64>,
    /// The coverage that killed writers did not store.
    unstored_coverage: Vec<RecordBatch>,
    /// When a writer was last killed in the selected time, once the coverage has been read.
    pub(crate) cut_short_at: Option<i64>,
    pub(crate) overlaps: Overlaps,
    start_progress: StartProgress,
}

impl Source {
    /// Opens the stores in `dirs`.
    pub fn open(dirs: &[PathBuf], selection: &Selection) -> Result<Self, Error> {
        Self::new(&Store::open(dirs)?, selection)
    }

    /// Reads `store`.
    pub fn new(store: &Store, selection: &Selection) -> Result<Self, Error> {
        Self::open_narrowed(store, selection, |time_range| time_range)?.with_events()
    }

    /// Opens the last `length` of the selected time that a live writer has had time to store. A
    /// selection that has a start of its own is kept whole.
    pub fn open_latest(
        store: &Store,
        selection: &Selection,
        length: Duration,
    ) -> Result<Self, Error> {
        Self::open_narrowed(&store.reopen()?, selection, |time_range| {
            if selection.since.is_some() {
                return time_range;
            }
            let end = Timestamp(time_range.end).min(Timestamp::now().before(WRITE_LAG));
            Span::new(end.before(length).0, end.0)
        })?
        .with_events()
    }

    /// Knows the selected files and their labels, and nothing yet of their events.
    pub(crate) fn open_narrowed(
        store: &Store,
        selection: &Selection,
        narrow: impl FnOnce(Span) -> Span,
    ) -> Result<Self, Error> {
        let moments = [selection.since, selection.until];
        let start = match moments
            .iter()
            .any(|at| matches!(at, Some(Moment::AfterStart(_))))
        {
            true => store.start()?.map_or(0, |start| start.0),
            false => 0,
        };
        let [since, until] = moments.map(|at| Some(at?.resolve(start)));
        let time_range = Span::new(since.unwrap_or(i64::MIN), until.unwrap_or(i64::MAX));
        if time_range.is_empty() {
            let (since, until) = (readable(time_range.start), readable(time_range.end));
            return Err(Error::Usage(format!(
                "--since ({since}) must come before --until ({until})"
            )));
        }
        let time_range = narrow(time_range);
        let title = Vec::from_iter(store.locations().map(|it| it.to_string_lossy()));
        let store = match time_range == Span::ALL {
            true => store.clone(),
            false => store.narrow_to_time(
                Timestamp(time_range.start).before(MARGIN),
                Timestamp(time_range.end).after(MARGIN),
            )?,
        };
        let mut source = Self {
            raw_since: HashMap::default(),
            unstored_coverage: Vec::new(),
            cut_short_at: None,
            catalog: Catalog::load(&store)?,
            wider_store: store.clone(),
            store,
            title: title.join(", "),
            selection: selection.clone(),
            names: Names::default(),
            time_range,
            damaged_until: None,
            unreliable_since: HashMap::default(),
            overlaps: Overlaps::default(),
            start_progress: |_, _| Box::new(drop),
        };
        // Conditions that a process with no labels would meet, such as `rank!=0`, rule out no host.
        if !source.selects_process(ProcessId(0)) {
            source.store = (source.store).narrow_to_hosts(|id| source.selects_process(id))?;
        }
        Ok(source)
    }

    /// Finds which events have expired, were cut short or were recorded twice.
    fn with_events(mut self) -> Result<Self, Error> {
        let (since, until) = (
            Timestamp(self.time_range.start),
            Timestamp(self.time_range.end),
        );
        if since.0 > i64::MIN && !self.store.scan(Table::Communicators).parts()?.is_empty() {
            let since = Timestamp(since.0.saturating_sub(LOOK_BACK_NS));
            self.wider_store = (self.store.whole()).narrow_to_time(since, until.after(MARGIN))?;
            self.refresh()?;
        }
        self.raw_since = self.store.raw_since_by_recording()?.into_iter().collect();
        self.unstored_coverage = self.store.unstored_coverage()?;
        if self.catalog.recordings.len() > 1 {
            let Span { start, end } = self.time_range;
            let mut claims = Claims::default();
            self.each_batch(
                Table::Coverage,
                Span::new(start.saturating_sub(COVERAGE_LAG_NS), end),
                |batch| {
                    claims.add(batch);
                    Ok::<_, Error>(())
                },
            )?;
            self.overlaps = Overlaps::resolve(claims, &self.names);
        }
        Ok(self)
    }

    /// Reports the progress of later reads.
    pub fn with_progress(self, start_progress: StartProgress) -> Self {
        Self {
            start_progress,
            ..self
        }
    }

    /// The directories, for headings and messages.
    pub fn title(&self) -> &str {
        &self.title
    }

    /// When the store's first recording began, from which `--since +60s` counts.
    pub(crate) fn start(&self) -> Result<Option<i64>, Error> {
        Ok(self.store.start()?.map(|start| start.0))
    }

    /// The string that `name` stands for.
    pub fn text(&self, name: Name) -> Arc<str> {
        self.names.text(name)
    }

    /// The short names of the operations that have been read so far, whether or not the filters let
    /// them pass.
    pub fn short_names(&self) -> Arc<ShortNames> {
        self.names.short_names()
    }

    /// The host, pid and name of a process.
    pub fn process_ref(&self, id: ProcessId) -> ProcessRef {
        let known = self.catalog.processes.get(&id);
        ProcessRef {
            host: known.map(|(_, host)| host.clone()).unwrap_or_default(),
            pid: known.map_or(0, |(process, _)| process.pid),
            process: self.catalog.process_name(id).into(),
        }
    }

    /// Reloads the catalog, since a live store gains processes and devices while it is read.
    pub(crate) fn refresh(&mut self) -> Result<(), Error> {
        self.catalog = Catalog::load(&self.wider_store)?;
        Ok(())
    }

    pub(crate) fn selects_process(&self, id: ProcessId) -> bool {
        let pid = self
            .catalog
            .processes
            .get(&id)
            .map(|(process, _)| process.pid);
        let Selection { pids, .. } = &self.selection;
        (pids.is_empty() || pid.is_some_and(|pid| pids.contains(&pid)))
            && self.selection.labels_match(
                |key| !DEVICE_KEYS.contains(&key),
                |key| self.catalog.process_label(id, key),
            )
    }

    pub(crate) fn selects_device(&self, uuid: &str) -> bool {
        let label = |key: &str| self.catalog.device_label(uuid, key);
        self.selection
            .labels_match(|key| DEVICE_KEYS.contains(&key), label)
    }

    /// Whether the selection tests what only GPU operations have.
    pub(crate) fn selects_by_gpu(&self) -> bool {
        let mut keys = self.selection.label_keys();
        self.selection.kernel.is_some() || keys.any(|key| DEVICE_KEYS.contains(&key))
    }

    /// The values that `origin` has for these keys.
    pub fn labels(&self, origin: &Origin, keys: &[String]) -> Labels {
        let value = |key: &str| match key {
            RANGE_KEY => origin.range.map(|path| self.names.text(path).to_string()),
            _ if DEVICE_KEYS.contains(&key) => self
                .catalog
                .device_label(&self.names.text(origin.device?), key),
            _ => self.catalog.process_label(origin.process, key),
        };
        keys.iter()
            .filter_map(|key| Some((key.clone(), value(key)?)))
            .collect()
    }

    /// Lets the aggregates of `recording` stand in up to `time`, since raw events are missing.
    pub(crate) fn use_aggregates(&mut self, recording: RecordingId, time: i64) {
        let since = self.raw_since.entry(recording).or_insert(Timestamp(time));
        since.0 = since.0.max(time);
    }

    /// The time for which the recording that `part` belongs to has its raw events.
    pub(crate) fn raw_time_range(&self, part: &Part) -> Span {
        Span::new(self.raw_since(part), i64::MAX)
    }

    /// The start of [`Self::raw_time_range`].
    pub(crate) fn raw_since(&self, part: &Part) -> i64 {
        let known = self.raw_since.get(&part.segment().recording);
        known.map_or(i64::MIN, |time| time.0)
    }

    /// The selected time in which the rows of `part` count. A recording's aggregates count before
    /// [`Self::raw_since`] and its raw events after, so that no event counts twice.
    pub(crate) fn time_range_of(&self, part: &Part) -> Span {
        self.time_range.intersect(match part.segment().table {
            Table::Aggregates => Span::new(i64::MIN, self.raw_since(part)),
            table if table.tier() == Tier::Raw => self.raw_time_range(part),
            _ => Span::ALL,
        })
    }

    /// The files that may hold rows of `table` in `time_range`, with those of `columns` that it has, or
    /// with all when none is named.
    pub(crate) fn parts(
        &self,
        table: Table,
        time_range: Span,
        columns: &[&str],
    ) -> Result<Vec<Part>, Error> {
        let parts = self.list(table, time_range, columns)?;
        Part::fetch(&parts)?;
        Ok(parts)
    }

    /// The same, without copying them from a bucket.
    pub(crate) fn list(
        &self,
        table: Table,
        time_range: Span,
        columns: &[&str],
    ) -> Result<Vec<Part>, Error> {
        if time_range.is_empty() {
            return Ok(Vec::new());
        }
        let names = table.columns().iter().map(|spec| spec.name);
        let names: Vec<_> = names
            .filter(|name| columns.is_empty() || columns.contains(name))
            .collect();
        let store = match table {
            Table::Communicators if !self.store.scan(table).parts()?.is_empty() => {
                &self.wider_store
            }
            _ => &self.store,
        };
        let mut scan = store.scan(table).columns(&names);
        // Whole intervals are read, so that their rows can be counted against the aggregates.
        let round_down = |time: i64| time.saturating_sub(time.rem_euclid(INTERVAL_NS));
        if time_range.start > i64::MIN {
            scan = scan.since(Timestamp(round_down(time_range.start)));
        }
        if time_range.end < i64::MAX {
            let end = round_down(time_range.end - 1).saturating_add(INTERVAL_NS);
            scan = scan.until(Timestamp(end));
        }
        Ok(scan.parts()?)
    }

    /// The files of `table` whose rows count for some of the selected time.
    pub(crate) fn effective_parts(
        &self,
        table: Table,
        columns: &[&str],
    ) -> Result<Vec<Part>, Error> {
        self.effective_parts_in(table, &Spans::from_iter([self.time_range]), columns)
    }

    /// The same, among the files of `times`, which hold the selected time. Hours may lie between them.
    pub(crate) fn effective_parts_in(
        &self,
        table: Table,
        times: &Spans,
        columns: &[&str],
    ) -> Result<Vec<Part>, Error> {
        let times = Vec::from_iter(times.inside(Span::ALL));
        let hull = times.iter().copied().fold(Span::default(), Span::hull);
        let mut parts = self.list(table, hull, columns)?;
        if times.len() > 1 {
            let mut wanted = BTreeSet::new();
            for time in times {
                wanted.extend(self.list(table, time, columns)?.iter().map(Part::name));
            }
            parts.retain(|part| wanted.contains(&part.name()));
        }
        parts.retain(|part| !self.time_range_of(part).is_empty());
        Part::fetch(&parts)?;
        Ok(parts)
    }

    /// Whether any of the selected time has only aggregates.
    pub fn lacks_raw_events(&self) -> Result<bool, Error> {
        for part in self.effective_parts(Table::Aggregates, &["start"])? {
            let time_range = self.time_range_of(&part);
            for batch in part.batches() {
                let batch = batch?;
                let times = Times::new(Table::Aggregates, &batch);
                if (0..batch.num_rows()).any(|row| time_range.contains(times.start(row))) {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    /// Calls `visit` with each batch of `table` that may hold rows in `time_range`.
    pub(crate) fn each_batch<E: From<Error>>(
        &self,
        table: Table,
        time_range: Span,
        mut visit: impl FnMut(&RecordBatch) -> Result<(), E>,
    ) -> Result<(), E> {
        if table == Table::Coverage {
            self.unstored_coverage.iter().try_for_each(&mut visit)?;
        }
        let parts = self.parts(table, time_range, &[])?;
        self.read(table, &parts, |batch, _| visit(batch))
    }

    /// Calls `visit` with every batch of `table` that the selected rows may refer to. It is meant for
    /// lookups and names.
    pub fn all_batches<E: From<Error>>(
        &self,
        table: Table,
        mut visit: impl FnMut(&RecordBatch) -> Result<(), E>,
    ) -> Result<(), E> {
        // Only lookups are stored again on each date.
        let scan = match table.tier() {
            Tier::Lookup => self.store.scan(table),
            _ => self.store.scan(table).on_all_dates(),
        };
        let parts = scan.fetch().map_err(Error::from)?;
        self.read(table, &parts, |batch, _| visit(batch))
    }

    fn read<E: From<Error>>(
        &self,
        table: Table,
        parts: &[Part],
        mut visit: impl FnMut(&RecordBatch, Span) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut progress = self.progress(table.name(), parts);
        for part in parts {
            for batch in part.batches() {
                visit(&batch.map_err(Error::from)?, self.time_range_of(part))?;
            }
            progress(part.bytes());
        }
        Ok(())
    }

    pub(crate) fn progress<'a>(
        &self,
        task: &'static str,
        parts: impl IntoIterator<Item = &'a Part>,
    ) -> Box<dyn FnMut(u64)> {
        (self.start_progress)(task, parts.into_iter().map(Part::bytes).sum())
    }

    /// The stacks that are `wanted`, or all of them.
    pub fn stacks(
        &self,
        wanted: Option<&HashSet<StackId>>,
    ) -> Result<HashMap<StackId, Stack>, Error> {
        let mut stacks = HashMap::default();
        let mut read = HashSet::default();
        // Only the stacks of ranks on other hosts need the second.
        for store in [&self.store, &self.wider_store]
            .into_iter()
            .take(1 + usize::from(wanted.is_some()))
        {
            let mut parts = store.scan(Table::Stacks).parts()?;
            parts.retain(|part| read.insert((part.segment(), part.first_row())));
            // The hosts of a job have the same stacks, so the first few files often have them all.
            for parts in parts.chunks(STACK_FILES_AT_ONCE) {
                if wanted.is_some_and(|wanted| stacks.len() == wanted.len()) {
                    return Ok(stacks);
                }
                Part::fetch(parts)?;
                self.read(Table::Stacks, parts, |batch, _| {
                    let columns = StackColumns::new(batch);
                    for row in 0..batch.num_rows() {
                        let id = columns.stack_id.get(row);
                        if wanted.is_none_or(|wanted| wanted.contains(&id)) {
                            stacks.entry(id).or_insert_with(|| columns.get(row));
                        }
                    }
                    Ok::<_, Error>(())
                })?;
            }
        }
        Ok(stacks)
    }

    /// The segments whose files could not be read to their end.
    pub(crate) fn damaged_segments(&self) -> Vec<SegmentId> {
        let files = self.store.skipped().into_iter();
        files.filter_map(|file| file.segment).collect()
    }
}
