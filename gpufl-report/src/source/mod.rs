//! A store, seen through a selection.

mod catalog;
mod names;
mod overlap;
pub mod parallel;
mod progress;
mod rows;

use std::collections::BTreeSet;
use std::path::PathBuf;

use foldhash::{HashMap, HashSet};
use gpufl_store::{
    Labels, Part, ProcessId, RecordBatch, RecordingId, SegmentId, Stack, StackColumns, StackId,
    Store, Table, Tier, Timestamp,
};

pub use self::catalog::{Catalog, DEVICE_KEYS, RANGE_KEY};
pub use self::names::{Name, Names};
use self::overlap::Overlaps;
pub use self::progress::Progress;
pub use self::rows::{Memo, Origin, Rows, Times, column};
use crate::math::intervals::Span;
use crate::words::escape::plain;
use crate::words::time::readable;
use crate::{Error, Selection};

/// The length of an interval of the aggregates.
pub const INTERVAL_NS: i64 = gpufl_store::AGGREGATE_INTERVAL.as_nanos() as i64;

pub struct Source {
    store: Store,
    /// The directories, for messages.
    pub title: String,
    pub selection: Selection,
    pub catalog: Catalog,
    pub names: Names,
    /// The selected time.
    pub window: Span,
    /// Before these times, aggregates stand in for each recording's raw events.
    raw_since: HashMap<RecordingId, Timestamp>,
    /// The latest of those times that is due to missing or damaged raw events.
    pub damaged_until: Option<i64>,
    /// By recording, from when a damaged file may have held GPU work that no aggregate has.
    pub unreliable_since: HashMap<Name, i64>,
    /// The coverage that killed writers did not store.
    unstored_coverage: Vec<RecordBatch>,
    /// When a writer was last killed in the selected time, once the coverage has been read.
    pub cut_short_at: Option<i64>,
    pub overlaps: Overlaps,
    pub shows_progress: bool,
}

impl Source {
    pub fn open(dirs: &[PathBuf], selection: &Selection) -> Result<Self, Error> {
        Self::open_narrowed(dirs, selection, |window| window)
    }

    /// The same, with the selected time passed through `narrow`.
    pub fn open_narrowed(
        dirs: &[PathBuf],
        selection: &Selection,
        narrow: impl FnOnce(Span) -> Span,
    ) -> Result<Self, Error> {
        let store = Store::open(dirs)?;
        let catalog = Catalog::load(&store)?;
        let start = catalog
            .recordings
            .iter()
            .map(|recording| recording.start.0)
            .min()
            .unwrap_or(0);
        let window = Span::new(
            selection
                .since
                .map_or(i64::MIN, |since| since.resolve(start)),
            selection
                .until
                .map_or(i64::MAX, |until| until.resolve(start)),
        );
        if window.is_empty() {
            let (since, until) = (readable(window.start), readable(window.end));
            return Err(Error::Usage(format!(
                "--since ({since}) must come before --until ({until})"
            )));
        }
        let title: Vec<_> = dirs.iter().map(|dir| dir.to_string_lossy()).collect();
        let mut source = Self {
            raw_since: store.raw_since_by_recording()?.into_iter().collect(),
            unstored_coverage: store.unstored_coverage()?,
            cut_short_at: None,
            store,
            title: title.join(", "),
            selection: selection.clone(),
            catalog,
            names: Names::default(),
            window: narrow(window),
            damaged_until: None,
            unreliable_since: HashMap::default(),
            overlaps: Overlaps::default(),
            shows_progress: false,
        };
        source.overlaps = Overlaps::read(&source)?;
        Ok(source)
    }

    /// Learns of the processes and devices that a live store has gained.
    pub fn refresh(&mut self) -> Result<(), Error> {
        self.catalog = Catalog::load(&self.store)?;
        Ok(())
    }

    /// Refuses a label key that nothing has, which is most likely a typing error.
    pub fn check_keys(&self, group_by: &[String]) -> Result<(), Error> {
        let known = self.catalog.keys();
        let matched = self
            .selection
            .matches
            .iter()
            .map(|condition| &condition.key);
        let mut keys = matched.chain(group_by.iter().filter(|key| *key != RANGE_KEY));
        match keys.find(|key| !known.contains(key.as_str())) {
            Some(key) => Err(Error::Usage(
                plain(&format!(
                    "nothing in {} has the label `{key}`. The labels are: {}",
                    self.title,
                    Vec::from_iter(known).join(", ")
                ))
                .into(),
            )),
            None => Ok(()),
        }
    }

    pub fn selects_process(&self, id: ProcessId) -> bool {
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

    pub fn selects_device(&self, uuid: &str) -> bool {
        let label = |key: &str| self.catalog.device_label(uuid, key);
        self.selection
            .labels_match(|key| DEVICE_KEYS.contains(&key), label)
    }

    /// Whether the selection tests what only GPU operations have.
    pub fn selects_by_gpu(&self) -> bool {
        let on_device = |condition: &crate::Match| DEVICE_KEYS.contains(&condition.key.as_str());
        self.selection.kernel.is_some() || self.selection.matches.iter().any(on_device)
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
    pub fn use_aggregates(&mut self, recording: RecordingId, time: i64) {
        let since = self.raw_since.entry(recording).or_insert(Timestamp(time));
        since.0 = since.0.max(time);
        self.damaged_until = self.damaged_until.max(Some(time));
    }

    /// The time for which the recording that `part` belongs to has its raw events.
    pub fn raw_window(&self, part: &Part) -> Span {
        Span::new(self.raw_since(part), i64::MAX)
    }

    /// When that time begins.
    pub fn raw_since(&self, part: &Part) -> i64 {
        let known = self.raw_since.get(&part.segment().recording);
        known.map_or(i64::MIN, |time| time.0)
    }

    /// The selected time that `part` answers for. A recording's aggregates and its raw events never
    /// share any.
    pub fn window_of(&self, part: &Part) -> Span {
        self.window.within(match part.segment().table {
            Table::Aggregates => Span::new(i64::MIN, self.raw_since(part)),
            table if table.tier() == Tier::Raw => self.raw_window(part),
            _ => Span::ALL,
        })
    }

    /// The files that may hold rows of `table` in `window`, with those of `columns` that it has, or
    /// with all when none is named.
    pub fn parts(&self, table: Table, window: Span, columns: &[&str]) -> Result<Vec<Part>, Error> {
        if window.is_empty() {
            return Ok(Vec::new());
        }
        let names = table.columns().iter().map(|spec| spec.name);
        let names: Vec<_> = names
            .filter(|name| columns.is_empty() || columns.contains(name))
            .collect();
        let mut scan = self.store.scan(table).columns(&names);
        // Whole intervals are read, so that their rows can be counted against the aggregates.
        let round_down = |time: i64| time.saturating_sub(time.rem_euclid(INTERVAL_NS));
        if window.start > i64::MIN {
            scan = scan.since(Timestamp(round_down(window.start)));
        }
        if window.end < i64::MAX {
            let end = round_down(window.end - 1).saturating_add(INTERVAL_NS);
            scan = scan.until(Timestamp(end));
        }
        Ok(scan.parts()?)
    }

    /// The files of `table` that answer for some of the selected time.
    pub fn answering_parts(&self, table: Table, columns: &[&str]) -> Result<Vec<Part>, Error> {
        let mut parts = self.parts(table, self.window, columns)?;
        parts.retain(|part| !self.window_of(part).is_empty());
        Ok(parts)
    }

    /// Whether any of the selected time has only aggregates.
    pub fn lacks_raw_events(&self) -> Result<bool, Error> {
        for part in self.answering_parts(Table::Aggregates, &["start"])? {
            let window = self.window_of(&part);
            for batch in part.batches() {
                let batch = batch?;
                let times = Times::new(Table::Aggregates, &batch);
                if (0..batch.num_rows()).any(|row| window.contains(times.start(row))) {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    /// Calls `visit` with each batch of `table` that may hold rows in `window`.
    pub fn each_batch(
        &self,
        table: Table,
        window: Span,
        mut visit: impl FnMut(&RecordBatch) -> Result<(), Error>,
    ) -> Result<(), Error> {
        if table == Table::Coverage {
            self.unstored_coverage.iter().try_for_each(&mut visit)?;
        }
        let parts = self.parts(table, window, &[])?;
        self.read(table, &parts, |batch, _| visit(batch))
    }

    /// Calls `visit` with each batch of [`Self::answering_parts`], and the time that it answers for.
    pub fn each_answering_batch(
        &self,
        table: Table,
        visit: impl FnMut(&RecordBatch, Span) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.read(table, &self.answering_parts(table, &[])?, visit)
    }

    fn read(
        &self,
        table: Table,
        parts: &[Part],
        mut visit: impl FnMut(&RecordBatch, Span) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut progress = self.progress(table.name(), parts);
        for part in parts {
            for batch in part.batches() {
                visit(&batch?, self.window_of(part))?;
            }
            progress.advance(part.bytes());
        }
        Ok(())
    }

    pub fn progress<'a>(
        &self,
        task: &'static str,
        parts: impl IntoIterator<Item = &'a Part>,
    ) -> Progress {
        Progress::new(
            self.shows_progress,
            task,
            parts.into_iter().map(Part::bytes).sum(),
        )
    }

    /// The stacks that are `wanted`, or all of them.
    pub fn stacks(
        &self,
        wanted: Option<&HashSet<StackId>>,
    ) -> Result<HashMap<StackId, Stack>, Error> {
        let mut stacks = HashMap::default();
        self.each_batch(Table::Stacks, Span::ALL, |batch| {
            let columns = StackColumns::new(batch);
            for row in 0..batch.num_rows() {
                let id = columns.stack_id.get(row);
                if wanted.is_none_or(|wanted| wanted.contains(&id)) {
                    stacks.entry(id).or_insert_with(|| columns.get(row));
                }
            }
            Ok(())
        })?;
        Ok(stacks)
    }

    /// The segments whose files could not be read to their end.
    pub fn damaged_segments(&self) -> Vec<SegmentId> {
        let files = self.store.skipped().into_iter();
        files.filter_map(|file| file.segment).collect()
    }

    /// Whether what has been read so far had a missing or damaged file.
    pub fn is_damaged(&self) -> bool {
        self.damaged_until.is_some() || !self.damaged_segments().is_empty()
    }

    /// Sentences on a killed writer and on missing raw events, and one for each file that could not be read.
    pub fn damage_notes(&self) -> Vec<String> {
        let missing = self.damaged_until.map(|time| {
            format!(
                "Some raw events before {} are missing or damaged, so the totals up to then come from the aggregates.",
                readable(time)
            )
        });
        let files = self.store.skipped().into_iter();
        let files = files.map(|file| format!("Skipped {}: {}.", file.path.display(), file.reason));
        let killed = self.cut_short_at.map(|time| {
            format!(
                "gpufl was killed at about {}, so the recording is cut short there, and its last second may be missing.",
                readable(time)
            )
        });
        killed.into_iter().chain(missing).chain(files).collect()
    }

    /// The filters in force, as options.
    pub fn filters(&self) -> Vec<String> {
        let Selection {
            since,
            until,
            pids,
            kernel,
            range,
            matches,
        } = &self.selection;
        let mut options = Vec::new();
        options.extend(since.map(|_| format!("--since {}", readable(self.window.start))));
        options.extend(until.map(|_| format!("--until {}", readable(self.window.end))));
        options.extend(pids.iter().map(|pid| format!("--pid {pid}")));
        options.extend(kernel.iter().map(|pattern| format!("--kernel {pattern}")));
        options.extend(range.iter().map(|name| format!("--range {name}")));
        options.extend(
            matches
                .iter()
                .map(|condition| format!("--match {condition}")),
        );
        options
    }

    /// The directories and the filters, as they would be typed.
    pub fn describe(&self) -> String {
        [vec![self.title.clone()], self.filters()]
            .concat()
            .join(" ")
    }

    /// The error for a selection that holds no `what`, with what there is to choose from.
    pub fn nothing_selected(&self, what: &str) -> Error {
        const SHOWN: usize = 12;
        let filters = self.filters();
        let mut text = format!("found no {what} in {}", self.title);
        if filters.is_empty() {
            text += ". `gpufl report` shows what it holds, and why a process was not traced";
        } else {
            text += &format!(" with {}. Widen the filters", filters.join(" "));
        }
        let began = self
            .catalog
            .recordings
            .iter()
            .map(|recording| recording.start.0)
            .min();
        if let Some(began) = began.filter(|_| self.window != Span::ALL) {
            text += &format!(". The recording began at {}", readable(began));
        }
        let matched = self
            .selection
            .matches
            .iter()
            .map(|condition| condition.key.as_str());
        let by_pid = self.selection.pids.first().map(|_| "pid");
        for key in matched.chain(by_pid).collect::<BTreeSet<_>>() {
            let mut values = Vec::from_iter(self.catalog.values(key));
            if values.len() > SHOWN {
                values.splice(SHOWN.., ["…".into()]);
            }
            text += &match values.as_slice() {
                [] => format!(". Nothing has a {key}"),
                _ => format!(". Values of {key}: {}", values.join(", ")),
            };
        }
        Error::EmptySelection(plain(&text).into())
    }
}
