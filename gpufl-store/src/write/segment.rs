//! The open segment: an Arrow IPC stream, locked for as long as its writer lives.

use std::fs::File;
use std::io::{self, ErrorKind, IoSlice, Write};
use std::os::unix::fs::MetadataExt;

use arrow_array::RecordBatch;
use arrow_buffer::Buffer;
use arrow_ipc::writer::StreamEncoder;
use arrow_schema::{Fields, Schema};

use crate::directory::Directory;
use crate::error::Context;
use crate::layout::FileId;
use crate::read::StreamFile;
use crate::{Result, Timestamp, fault, format};

/// A locked stream that no longer grows.
pub(crate) struct Sealed {
    pub id: FileId,
    pub directory: Directory,
    pub file: File,
}

impl Sealed {
    /// Counts the rows that can be read, also after the file was removed.
    pub fn count_rows(&self) -> u64 {
        let Ok(file) = self.file.try_clone() else {
            return 0;
        };
        let mut stream = StreamFile::new(file, self.directory.path(), self.id.segment.table);
        std::iter::from_fn(|| stream.next_batch().ok()?)
            .map(|batch| batch.num_rows() as u64)
            .sum()
    }

    pub fn is_removed(&self) -> bool {
        self.file.metadata().is_ok_and(|file| file.nlink() == 0)
    }
}

pub(crate) struct OpenSegment {
    stream: Sealed,
    encoder: StreamEncoder,
    name_synced: bool,
    pub fields: Fields,
    pub opened: Timestamp,
    pub rows: u64,
    pub bytes: u64,
}

impl OpenSegment {
    pub fn create(root: &Directory, id: FileId, now: Timestamp) -> Result<Self> {
        Self::with_fields(root, id, id.segment.table.schema().fields().clone(), now)
    }

    /// The same for batches that have more columns than their table.
    pub fn with_fields(
        root: &Directory,
        id: FileId,
        fields: Fields,
        now: Timestamp,
    ) -> Result<Self> {
        let metadata = std::collections::HashMap::from(format::metadata(id.segment.table));
        let schema = Schema::new(fields.clone()).with_metadata(metadata);
        let encoder = StreamEncoder::try_new(&schema).map_err(io::Error::other);
        let encoder = encoder.doing("write", root.path())?;
        // Until the lock is ours, another process may tidy away the empty file, or its directory.
        let mut attempts = 0;
        let stream = loop {
            attempts += 1;
            match Self::create_locked(root, id) {
                Err(error) if error.is(ErrorKind::NotFound) && attempts < 4 => {}
                created => break created?,
            }
        };
        Ok(Self {
            stream,
            encoder,
            name_synced: false,
            fields,
            opened: now,
            rows: 0,
            bytes: 0,
        })
    }

    fn create_locked(root: &Directory, id: FileId) -> Result<Sealed> {
        let directory = root.partition(id.segment.table, id.segment.date)?;
        let name = id.stream_name();
        let path = directory.path().join(&name);
        let file = directory.create_file(&name)?;
        // Where there are no locks, recovery cannot take one either, and leaves the file alone.
        if let Err(std::fs::TryLockError::WouldBlock) = file.try_lock() {
            directory.remove(&name)?;
        }
        if file.metadata().doing("create", &path)?.nlink() == 0 {
            return Err(ErrorKind::NotFound).doing("create", &path);
        }
        Ok(Sealed {
            id,
            directory,
            file,
        })
    }

    pub fn id(&self) -> FileId {
        self.stream.id
    }

    pub fn is_removed(&self) -> bool {
        self.stream.is_removed()
    }

    /// After a failure the stream ends in a torn message, which readers ignore, and must be sealed.
    pub fn append(&mut self, batch: &RecordBatch) -> Result<()> {
        let buffers = self.encoder.encode(batch).map_err(io::Error::other);
        let written = buffers.and_then(|buffers| write_all(&self.stream.file, &buffers));
        let path = self
            .stream
            .directory
            .path()
            .join(self.stream.id.stream_name());
        self.bytes += written.doing("write", &path)?;
        self.rows += batch.num_rows() as u64;
        Ok(())
    }

    /// Makes what was appended survive a loss of power.
    pub fn sync(&mut self) -> Result<()> {
        self.stream
            .file
            .sync_data()
            .doing("write", self.stream.directory.path())?;
        if !std::mem::replace(&mut self.name_synced, true) {
            self.stream.directory.sync()?;
        }
        Ok(())
    }

    pub fn seal(self) -> Sealed {
        self.stream
    }
}

fn write_all(mut file: &File, buffers: &[Buffer]) -> io::Result<u64> {
    let buffers = buffers.iter().filter(|buffer| !buffer.is_empty());
    let mut slices: Vec<_> = buffers.map(|buffer| IoSlice::new(buffer)).collect();
    let total = slices.iter().map(|slice| slice.len() as u64).sum();
    let mut rest = &mut slices[..];
    while !rest.is_empty() {
        fault::step()?;
        // Tests tear the write, as a crash or a full disk would.
        let now = if cfg!(test) {
            rest.len().min(64)
        } else {
            rest.len()
        };
        match file.write_vectored(&rest[..now]) {
            Ok(0) => return Err(ErrorKind::WriteZero.into()),
            Ok(written) => IoSlice::advance_slices(&mut rest, written),
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(total)
}
