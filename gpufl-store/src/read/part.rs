//! One file of a scan, in whichever form it has by the time that it is read.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow_array::RecordBatch;
use parquet::arrow::arrow_reader::ParquetRecordBatchReader;

use super::damage::catch_damage;
use super::parquet_file::{Outline, ParquetFile};
use super::root::Root;
use super::selection::Selection;
use super::stream::StreamFile;
use crate::layout::FileId;
use crate::{Error, Result, SegmentId, format};

/// The rows of a scan that lie in one file. Parts can be read in any order, on any threads.
#[derive(Clone, Debug)]
pub struct Part {
    pub(super) selection: Arc<Selection>,
    pub(super) root: Arc<Root>,
    pub(crate) id: FileId,
    pub(super) finished: bool,
}

impl Part {
    /// The segment whose rows it holds.
    pub fn segment(&self) -> SegmentId {
        self.id.segment
    }

    /// The offset of its first row in that segment, in a [`crate::Replica`]. Elsewhere it is the
    /// whole segment.
    pub fn first_row(&self) -> Option<u64> {
        self.id.first_row
    }

    /// Whether it was Parquet when it was listed, and so will never grow.
    pub fn is_finished(&self) -> bool {
        self.finished
    }

    /// Whether its writer died and left it unfinished. A live writer holds a lock on each stream
    /// that is not empty. A replica's parts never count, since their lock says nothing about the
    /// agent that recorded them.
    pub(crate) fn is_abandoned(&self) -> bool {
        let is_free = |file: File| {
            file.metadata().is_ok_and(|it| it.len() > 0)
                && file.try_lock_shared().is_ok()
                // The writer may have finished it just now.
                && file.metadata().is_ok_and(|it| it.nlink() > 0)
        };
        !self.finished
            && self.id.first_row.is_none()
            && self
                .open_stream()
                .is_ok_and(|file| file.is_some_and(is_free))
    }

    /// The path, within the store, that it has once it is finished.
    pub fn relative_path(&self) -> PathBuf {
        self.id.parquet_path()
    }

    /// The directory that this path is within: its store, or the cache of its bucket.
    pub fn local_root(&self) -> &Path {
        self.root.local()
    }

    /// Copies those of `parts` that are in a bucket into its cache, many at a time.
    pub fn fetch(parts: &[Self]) -> Result<()> {
        let mut parts = Vec::from_iter(parts);
        parts.sort_by_key(|part| Arc::as_ptr(&part.root));
        for parts in parts.chunk_by(|a, b| Arc::ptr_eq(&a.root, &b.root)) {
            (parts[0].root).fetch(&Vec::from_iter(parts.iter().map(|part| part.id)))?;
        }
        Ok(())
    }

    /// Its table and its file's stem, which no other part has.
    pub fn name(&self) -> String {
        format!("{}/{}", self.id.segment.table, self.id.stem())
    }

    /// `None` if it is unfinished, gone or damaged.
    pub fn outline(&self) -> Result<Option<Outline>> {
        match self.finished.then(|| self.open_parquet()) {
            None | Some(Err(Error::Unreadable { .. })) => Ok(None),
            Some(file) => Ok(file?.map(|it| it.outline())),
        }
    }

    /// Its file's size, or 0 if it is gone or not yet fetched.
    pub fn bytes(&self) -> u64 {
        let size = |file| self.local_root().join(file).metadata().map(|it| it.len());
        size(self.relative_path())
            .or_else(|_| size(self.relative_stream_path()))
            .unwrap_or(0)
    }

    /// How many rows it has, once it is finished. It fails for a file that is not ours.
    pub fn finished_rows(&self) -> Result<Option<u64>> {
        Ok(self.open_parquet()?.map(|file| file.rows()))
    }

    /// Its rows, in the order in which they were written.
    pub fn batches(&self) -> Batches {
        self.batches_from(0)
    }

    /// The same, less the first `skip` rows. Use it on a scan with no limits of time.
    pub fn batches_from(&self, skip: u64) -> Batches {
        Batches {
            part: self.clone(),
            source: Source::Unopened,
            skip,
            is_whole: false,
        }
    }

    /// The same, with any columns that this version does not know. Use it on a scan of all columns.
    pub fn whole_batches_from(&self, skip: u64) -> Batches {
        Batches {
            is_whole: true,
            ..self.batches_from(skip)
        }
    }

    /// As messages name it.
    fn parquet_path(&self) -> PathBuf {
        self.root.path.join(self.relative_path())
    }

    fn relative_stream_path(&self) -> PathBuf {
        self.relative_path().with_file_name(self.id.stream_name())
    }

    fn open_stream(&self) -> Result<Option<File>> {
        self.root.open(&self.relative_stream_path())
    }

    fn open_parquet(&self) -> Result<Option<ParquetFile>> {
        (self.root.open(&self.relative_path())?)
            .map(|file| ParquetFile::new(file, &self.parquet_path(), self.id.segment.table))
            .transpose()
    }
}

enum Source {
    Unopened,
    Parquet(ParquetRecordBatchReader, PathBuf),
    Stream(Box<StreamFile>, PathBuf),
    Done,
}

/// The batches of a [`Part`]. Where the file is damaged they end, and [`crate::Store::skipped`]
/// names it. On an unfinished part, `next` gives more after `None` once the writer has flushed more.
pub struct Batches {
    part: Part,
    source: Source,
    skip: u64,
    /// Whether columns that this version does not know are kept.
    is_whole: bool,
}

impl Batches {
    fn open(&self) -> Result<Source> {
        let part = &self.part;
        // The Parquet file appears before the stream goes. If neither exists, it has expired.
        let stream = if part.finished {
            None
        } else {
            part.open_stream()?
        };
        if let Some(file) = stream {
            let path = part.root.path.join(part.relative_stream_path());
            let stream = StreamFile::new(file, &path, part.id.segment.table);
            return Ok(Source::Stream(stream.into(), path));
        }
        Ok(match part.open_parquet()? {
            Some(file) => Source::Parquet(
                file.read(&part.selection, self.skip, self.is_whole)?,
                part.parquet_path(),
            ),
            None => Source::Done,
        })
    }

    fn read(&mut self) -> Result<Option<RecordBatch>> {
        let (batch, path) = loop {
            match &mut self.source {
                Source::Unopened => self.source = self.open()?,
                Source::Done => return Ok(None),
                Source::Parquet(reader, path) => {
                    break (catch_damage(path, || reader.next().transpose())?, path);
                }
                Source::Stream(stream, path) => {
                    let Some(batch) = stream.next_batch()? else {
                        return Ok(None);
                    };
                    let skip = self.skip.min(batch.num_rows() as u64) as usize;
                    self.skip -= skip as u64;
                    if skip < batch.num_rows() {
                        break (Some(batch.slice(skip, batch.num_rows() - skip)), path);
                    }
                }
            }
        };
        let conformed = batch.map(|batch| match self.is_whole {
            true => {
                let table = self.part.id.segment.table;
                format::conform(&batch, &format::widened(table, batch.schema_ref()))
            }
            false => format::conform(&batch, &self.part.selection.schema),
        });
        conformed
            .transpose()
            .map_err(|reason| Error::unreadable(path, reason))
    }
}

impl Iterator for Batches {
    type Item = Result<RecordBatch>;

    fn next(&mut self) -> Option<Self::Item> {
        let error = match self.read() {
            Ok(batch) => return batch.map(Ok),
            Err(error) => error,
        };
        self.source = Source::Done;
        match error {
            Error::Unreadable { path, reason } => {
                let segment = Some(self.part.segment());
                self.part.selection.skipped.add(path, reason, segment);
                None
            }
            error => Some(Err(error)),
        }
    }
}
