//! Reads an Arrow IPC stream that may still grow, or end in the middle of a message.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use arrow_array::RecordBatch;
use arrow_buffer::Buffer;
use arrow_ipc::reader::StreamDecoder;

use super::damage::catch_damage;
use crate::error::Context;
use crate::{Error, Result, Table, format};

const CHUNK_BYTES: u64 = 1 << 20;
/// What every IPC message starts with.
const CONTINUATION: [u8; 4] = [0xff; 4];

pub(crate) struct StreamFile {
    file: File,
    path: PathBuf,
    table: Table,
    decoder: StreamDecoder,
    unread: Buffer,
    offset: u64,
}

impl StreamFile {
    pub fn new(file: File, path: &Path, table: Table) -> Self {
        let (decoder, unread) = (StreamDecoder::new(), Buffer::default());
        Self {
            file,
            path: path.into(),
            table,
            decoder,
            unread,
            offset: 0,
        }
    }

    /// The next whole batch, with the file's own schema. After `None`, there may be more later.
    pub fn next_batch(&mut self) -> Result<Option<RecordBatch>> {
        while !self.unread.is_empty() || self.refill()? {
            let checked = self.decoder.schema().is_some();
            let batch = catch_damage(&self.path, || self.decoder.decode(&mut self.unread));
            if let (false, Some(schema)) = (checked, self.decoder.schema()) {
                let value = |key: &str| schema.metadata().get(key).map(String::as_str);
                format::check(&self.path, self.table, value)?;
            }
            if let Some(batch) = batch? {
                return Ok(Some(batch));
            }
        }
        Ok(None)
    }

    fn refill(&mut self) -> Result<bool> {
        let len = self.file.metadata().doing("read", &self.path)?.len();
        let mut chunk = vec![0; len.saturating_sub(self.offset).min(CHUNK_BYTES) as usize];
        let read = self
            .file
            .read_at(&mut chunk, self.offset)
            .doing("read", &self.path)?;
        chunk.truncate(read);
        if self.offset == 0 && !chunk.starts_with(&CONTINUATION[..read.min(4)]) {
            return Err(Error::unreadable(&self.path, "it is not an Arrow stream"));
        }
        self.offset += read as u64;
        self.unread = Buffer::from_vec(chunk);
        Ok(read > 0)
    }
}
