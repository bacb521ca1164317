//! Writes the files of `rollups`. Each is written whole, and its footer names the files that it sums.

use std::collections::HashMap;
use std::fs::File;
use std::path::Path;

use arrow_array::RecordBatch;
use parquet::file::metadata::KeyValue;

use super::buffer::{Origin, RowBuffer};
use super::roll::{cause, earlier_files, writer};
use crate::directory::Directory;
use crate::error::Context;
use crate::format::SOURCES_KEY;
use crate::layout::{FileId, Listing};
use crate::{Access, Part, RecordingId, Result, Rollup, SegmentId, Table};

/// The sums of some files.
pub struct RollupFile {
    /// One of those files' segments, which all have one recording and date.
    source: SegmentId,
    sources: String,
    batch: RecordBatch,
}

impl RollupFile {
    /// There must be some `sources`, all of one recording and date.
    pub fn new<'a>(sources: &[Part], host: &str, rows: impl Iterator<Item = Rollup<'a>>) -> Self {
        let source = sources[0].segment();
        let mut buffer = RowBuffer::new(Table::Rollups, source.date);
        rows.for_each(|row| buffer.push(&row));
        let batch = buffer.take(&Origin {
            host: host.into(),
            recording_id: source.recording.to_string(),
        });
        Self {
            source,
            sources: Vec::from_iter(sources.iter().map(Part::name)).join(","),
            batch: batch.unwrap_or_else(|| RecordBatch::new_empty(Table::Rollups.schema())),
        }
    }

    /// Writes it outside any store.
    pub fn save(&self, path: &Path) -> Result<()> {
        self.write(&File::create(path).doing("create", path)?, path, None)
    }

    fn write(&self, file: &File, path: &Path, earlier: Option<KeyValue>) -> Result<()> {
        let file = file.try_clone().doing("write", path)?;
        let write = || {
            let mut writer = writer(file, Table::Rollups, &self.batch)?;
            writer.write(&self.batch)?;
            let sources = KeyValue::new(SOURCES_KEY.into(), self.sources.clone());
            for pair in earlier.into_iter().chain([sources]) {
                writer.append_key_value_metadata(pair);
            }
            writer.finish().map(drop)
        };
        write().map_err(cause).doing("write", path)
    }
}

/// A store's `rollups`, which one process at a time may add to.
pub struct Rollups {
    root: Directory,
    _lock: File,
    next: HashMap<RecordingId, u64>,
}

impl Rollups {
    /// `None` if another process has them.
    pub fn lock(store: &Path, access: Access) -> Result<Option<Self>> {
        let root = Directory::create_all(store, access)?;
        let Some(_lock) = root.child(Table::Rollups.name())?.try_lock()? else {
            return Ok(None);
        };
        let mut next = HashMap::<_, u64>::new();
        for id in (Listing::of(store, Table::Rollups, |_| true)?.files).into_keys() {
            let next = next.entry(id.segment.recording).or_default();
            *next = id.segment.sequence.saturating_add(1).max(*next);
        }
        Ok(Some(Self { root, _lock, next }))
    }

    /// Readers see all of the file or none of it.
    pub fn add(&mut self, rollup: &RollupFile) -> Result<()> {
        let next = self.next.entry(rollup.source.recording).or_default();
        let id = FileId::from(SegmentId {
            table: Table::Rollups,
            sequence: *next,
            ..rollup.source
        });
        let directory = self.root.partition(Table::Rollups, id.segment.date)?;
        let draft = id.draft_name();
        directory.remove(&draft)?;
        let (file, path) = (directory.create_file(&draft)?, directory.path());
        (rollup.write(&file, &path.join(&draft), earlier_files(id, &directory)))
            .and_then(|()| directory.publish(&file, &draft, &id.parquet_name()))
            .inspect_err(|_| drop(directory.remove(&draft)))?;
        *next = next.saturating_add(1);
        Ok(())
    }
}
