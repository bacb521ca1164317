//! Turns sealed streams into Parquet, one at a time and a few batches at a go, so that neither a
//! pause nor memory grows with the size of a segment.

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::io;

use arrow_array::RecordBatch;
use arrow_schema::{DataType, Schema};
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::basic::{Compression, Encoding, ZstdLevel};
use parquet::errors::ParquetError;
use parquet::file::metadata::KeyValue;
use parquet::file::properties::{EnabledStatistics, WriterProperties};

use super::segment::Sealed;
use crate::directory::Directory;
use crate::error::Context;
use crate::layout::FileId;
use crate::read::{ParquetFile, StreamFile, previous};
use crate::{Error, Result, Table, Tier, fault, format};

/// Longer pages give zstd more repeats to find, and cost memory in every column.
const PAGE_ROWS: usize = 64 * 1024;
const ROW_GROUP_BYTES: usize = 16 << 20;
const TEXT_DICTIONARY_BYTES: usize = 8 << 20;
/// Streams that are smaller than this together are not what fills a disk.
const MIN_DISCARD_BYTES: u64 = 256 << 10;

/// The queue of streams to roll. Dropping it leaves them to recovery.
#[derive(Default)]
pub(crate) struct Roller {
    queue: VecDeque<Sealed>,
    /// The work on the first of `queue`.
    current: Option<Roll>,
    /// The rows of streams that were removed before they rolled.
    pub lost: BTreeMap<Table, u64>,
    /// The streams that no retry can roll.
    pub given_up: Vec<FileId>,
}

struct Roll {
    source: StreamFile,
    target: Option<ArrowWriter<File>>,
}

impl Roller {
    pub fn push(&mut self, stream: Sealed) {
        self.queue.push_back(stream);
    }

    pub fn len(&self) -> usize {
        self.queue.len()
    }

    /// Deletes the largest raw stream, for a disk that has no room to roll it. False if none is
    /// worth it.
    pub fn discard_raw(&mut self) -> Result<bool> {
        let bytes = |stream: &Sealed| match stream.id.segment.table.tier() {
            Tier::Raw => stream.file.metadata().map_or(0, |file| file.len()),
            _ => 0,
        };
        let sizes: Vec<_> = self.queue.iter().map(bytes).collect();
        let largest = (0..sizes.len()).max_by_key(|&index| sizes[index]);
        let Some(index) = largest.filter(|_| sizes.iter().sum::<u64>() >= MIN_DISCARD_BYTES) else {
            return Ok(false);
        };
        let Sealed { id, directory, .. } = &self.queue[index];
        self.current = None;
        directory.remove(&id.draft_name())?;
        directory.remove(&id.stream_name())?;
        tracing::warn!("deleted {} to make room on a full disk", id.segment);
        self.lose(index);
        Ok(true)
    }

    fn lose(&mut self, index: usize) {
        if let Some(stream) = self.queue.remove(index)
            && stream.id.segment.table.tier() != Tier::Lookup
            && let rows @ 1.. = stream.count_rows()
        {
            *self.lost.entry(stream.id.segment.table).or_default() += rows;
        }
    }

    /// Rolls about `rows` rows. A stream that fails stays readable, and is tried again next time.
    pub fn work(&mut self, mut rows: usize) -> Result<()> {
        while let (Some(stream), 1..) = (self.queue.front(), rows) {
            match Self::step(stream, &mut self.current) {
                Ok(Some(done)) => rows = rows.saturating_sub(done),
                Ok(None) => drop(self.queue.pop_front()),
                Err(error) => {
                    self.current = None;
                    let _ = stream.directory.remove(&stream.id.draft_name());
                    if error.is(io::ErrorKind::NotFound) && stream.is_removed() {
                        self.lose(0);
                        continue;
                    }
                    // A retry cannot fix these: gpufl did not write the stream, or someone removed
                    // its draft.
                    if !matches!(error, Error::Io { .. }) || error.is(io::ErrorKind::NotFound) {
                        tracing::warn!("not rolled into Parquet: {error}");
                        self.given_up.push(stream.id);
                        self.queue.pop_front();
                        continue;
                    }
                    // A smaller one may fit on the disk, and make room.
                    self.queue.rotate_left(1);
                    return Err(error);
                }
            }
        }
        Ok(())
    }

    /// Rolls one batch and gives its rows, or finishes the file.
    fn step(stream: &Sealed, current: &mut Option<Roll>) -> Result<Option<usize>> {
        let Sealed {
            id,
            directory,
            file,
        } = stream;
        let (table, path) = (id.segment.table, directory.path().join(id.stream_name()));
        let mut roll = match current.take() {
            Some(roll) => roll,
            None => {
                let source = StreamFile::new(file.try_clone().doing("read", &path)?, &path, table);
                Roll {
                    source,
                    target: None,
                }
            }
        };
        let draft = id.draft_name();
        let draft_path = directory.path().join(&draft);
        let batch = match roll.source.next_batch() {
            // A loss of power can leave anything after the last whole batch.
            Err(error @ Error::Unreadable { .. }) if roll.target.is_some() => {
                tracing::warn!("keeping the rows before the damage: {error}");
                None
            }
            batch => batch?,
        };
        if let Some(batch) = batch {
            let mut target = match roll.target.take() {
                Some(target) => target,
                None => {
                    directory.remove(&draft)?;
                    let file = directory.create_file(&draft)?;
                    writer(file, table, &batch)
                        .map_err(cause)
                        .doing("write", &draft_path)?
                }
            };
            let written = fault::step().and_then(|()| target.write(&batch).map_err(cause));
            written.doing("write", &draft_path)?;
            *current = Some(Roll {
                target: Some(target),
                ..roll
            });
            return Ok(Some(batch.num_rows()));
        }
        if let Some(mut target) = roll.target {
            if let Some(list) = earlier_files(*id, directory) {
                target.append_key_value_metadata(list);
            }
            // `into_inner` would turn a full disk's error into plain text.
            target.finish().map_err(cause).doing("write", &draft_path)?;
            directory.publish(target.inner(), &draft, &id.parquet_name())?;
        }
        directory.remove(&id.stream_name())?;
        Ok(None)
    }
}

/// The times of the files before this one, if the last of them can be read. Without them, a reader
/// only has more footers to open.
pub(super) fn earlier_files(id: FileId, directory: &Directory) -> Option<KeyValue> {
    let (table, id) = (id.segment.table, previous(id)?);
    table.time_column()?;
    let file = directory.open_file(&id.parquet_name(), false).ok()?;
    let file = ParquetFile::new(file, directory.path(), table).ok()?;
    Some(file.list_for_next(id))
}

/// Whether Parquet can hold the columns of `batch`. Its writer panics on some types.
pub(super) fn can_roll(batch: &RecordBatch) -> bool {
    let write = || {
        let mut writer = ArrowWriter::try_new(io::sink(), batch.schema(), None)?;
        writer.write(&batch.slice(0, batch.num_rows().min(1)))
    };
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(write)).is_ok_and(|done| done.is_ok())
}

pub(super) fn cause(error: ParquetError) -> io::Error {
    match error {
        ParquetError::External(error) => match error.downcast() {
            Ok(error) => *error,
            Err(error) => io::Error::other(error),
        },
        error => io::Error::other(error),
    }
}

/// Takes the batch's own schema, so a later version's columns survive our recovering its files.
pub(super) fn writer(
    file: File,
    table: Table,
    first: &RecordBatch,
) -> Result<ArrowWriter<File>, ParquetError> {
    let options = ArrowWriterOptions::new()
        .with_properties(properties(table, first.schema_ref())?)
        // Leave out Arrow's schema. With it, pandas would see categoricals that differ from file to
        // file.
        .with_skip_arrow_metadata(true);
    ArrowWriter::try_new_with_options(file, first.schema(), options)
}

fn properties(table: Table, schema: &Schema) -> Result<WriterProperties, ParquetError> {
    let metadata = format::metadata(table).map(|(key, value)| KeyValue::new(key, value));
    let mut properties = WriterProperties::builder()
        .set_key_value_metadata(Some(metadata.into()))
        .set_compression(Compression::ZSTD(ZstdLevel::try_new(3)?))
        .set_data_page_row_count_limit(PAGE_ROWS)
        .set_max_row_group_bytes(Some(ROW_GROUP_BYTES))
        .set_offset_index_disabled(true)
        .set_statistics_enabled(EnabledStatistics::None);
    for field in schema.fields() {
        let (name, data_type) = (field.name().as_str(), field.data_type());
        let is_time = matches!(data_type, DataType::Timestamp(..));
        if is_time || name == "correlation_id" {
            properties = properties
                .set_column_dictionary_enabled(name.into(), false)
                .set_column_encoding(name.into(), Encoding::DELTA_BINARY_PACKED);
        }
        if matches!(data_type, DataType::Dictionary(..)) {
            properties = properties
                .set_column_dictionary_page_size_limit(name.into(), TEXT_DICTIONARY_BYTES);
        }
        if is_time || name == "duration_ns" {
            properties =
                properties.set_column_statistics_enabled(name.into(), EnabledStatistics::Chunk);
        }
    }
    Ok(properties.build())
}
