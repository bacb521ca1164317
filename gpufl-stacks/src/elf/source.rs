//! A file's bytes, by `pread`. A mapping would kill the reader if the file shrank.

use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, OnceLock};

use object::Pod;
use quick_cache::sync::Cache;

use super::handle::Handle;
use crate::Error;

pub(crate) const PAGE_BYTES: u64 = 4096;
const CACHED_PAGES: usize = 1024;

pub(crate) type Page = Arc<[u8]>;

/// One cache for all files, so that its bound does not grow with their number.
static PAGES: LazyLock<Cache<(FileId, u64), Page>> = LazyLock::new(|| Cache::new(CACHED_PAGES));

/// Stands for one opening of a file. It is never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct FileId(u64);

impl FileId {
    fn new() -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        Self(NEXT_ID.fetch_add(1, Ordering::Relaxed))
    }
}

enum Backing {
    File(Handle),
    Memory(Box<[u8]>),
}

pub(crate) struct Source {
    id: FileId,
    /// See [`crate::ObjectFile::cache_key`].
    cache_key: AtomicU64,
    backing: Backing,
    /// The build id and its offset.
    build_id: OnceLock<(u64, Box<[u8]>)>,
}

impl Source {
    pub fn from_file(file: File) -> io::Result<Self> {
        Ok(Self::new(Backing::File(Handle::new(file)?)))
    }

    pub fn from_memory(bytes: Vec<u8>) -> Self {
        Self::new(Backing::Memory(bytes.into()))
    }

    fn new(backing: Backing) -> Self {
        let id = FileId::new();
        Self {
            id,
            cache_key: AtomicU64::new(id.0),
            backing,
            build_id: OnceLock::new(),
        }
    }

    pub fn id(&self) -> FileId {
        self.id
    }

    pub fn cache_key(&self) -> FileId {
        FileId(self.cache_key.load(Ordering::Relaxed))
    }

    pub fn handle(&self) -> Option<&Handle> {
        match &self.backing {
            Backing::File(handle) => Some(handle),
            Backing::Memory(_) => None,
        }
    }

    /// The size when it was opened.
    pub fn len(&self) -> u64 {
        match &self.backing {
            Backing::File(handle) => handle.stamp.size,
            Backing::Memory(bytes) => bytes.len() as u64,
        }
    }

    pub fn contains(&self, offset: u64, len: u64) -> bool {
        offset.checked_add(len).is_some_and(|end| end <= self.len())
    }

    pub fn build_id(&self) -> Option<&[u8]> {
        self.build_id.get().map(|(_, id)| &**id)
    }

    pub fn set_build_id(&mut self, offset: u64, id: Vec<u8>) {
        self.build_id = OnceLock::from((offset, id.into()));
    }

    /// Whether the contents are still those that it had when it was opened. A file that was only
    /// touched still has its build id.
    pub fn is_unchanged(&self) -> bool {
        let Backing::File(handle) = &self.backing else {
            return true;
        };
        handle.has_same_stamp()
            || self.build_id.get().is_some_and(|(offset, id)| {
                let mut now = vec![0; id.len()];
                self.read_file(handle, *offset, &mut now).is_ok() && *now == **id
            })
    }

    fn read_file(&self, handle: &Handle, offset: u64, buffer: &mut [u8]) -> Result<(), Error> {
        let result = handle.read(offset, buffer);
        if matches!(result, Err(Error::Stuck)) {
            self.cache_key.store(FileId::new().0, Ordering::Relaxed);
        }
        result
    }

    /// Bypasses the cache, for long scans that would only evict its useful pages.
    pub fn read_uncached(&self, offset: u64, buffer: &mut [u8]) -> Result<(), Error> {
        self.check_range(offset, buffer.len())?;
        match &self.backing {
            Backing::File(handle) => self.read_file(handle, offset, buffer)?,
            Backing::Memory(bytes) => {
                buffer.copy_from_slice(&bytes[offset as usize..][..buffer.len()]);
            }
        }
        self.is_unchanged().then_some(()).ok_or(Error::Changed)
    }

    /// The page that holds `offset`. The file's last page is short.
    pub fn page(&self, offset: u64) -> Result<Page, Error> {
        self.check_range(offset, 1)?;
        let start = offset - offset % PAGE_BYTES;
        if let Some(page) = PAGES.get(&(self.id, start)) {
            return Ok(page);
        }
        let mut bytes = vec![0; PAGE_BYTES.min(self.len() - start) as usize];
        self.read_uncached(start, &mut bytes)?;
        let page = Page::from(bytes);
        PAGES.insert((self.id, start), page.clone());
        Ok(page)
    }

    pub fn read(&self, mut offset: u64, mut buffer: &mut [u8]) -> Result<(), Error> {
        self.check_range(offset, buffer.len())?;
        while !buffer.is_empty() {
            let page = self.page(offset)?;
            let bytes = &page[(offset % PAGE_BYTES) as usize..];
            let (now, later) = buffer.split_at_mut(bytes.len().min(buffer.len()));
            now.copy_from_slice(&bytes[..now.len()]);
            offset += now.len() as u64;
            buffer = later;
        }
        Ok(())
    }

    /// Element `index` of the array of `T` at `offset`.
    pub fn element<T: Pod>(&self, offset: u64, index: u64) -> Result<T, Error> {
        let mut bytes = [0; 64];
        let bytes = &mut bytes[..size_of::<T>()];
        let distance = index.saturating_mul(bytes.len() as u64);
        self.read(offset.saturating_add(distance), bytes)?;
        let (value, _) = object::from_bytes(bytes).map_err(|()| Error::Malformed("alignment"))?;
        Ok(*value)
    }

    /// The bytes at `offset` up to a NUL, or the first `limit` of them.
    pub fn string(&self, offset: u64, limit: u64) -> Result<Vec<u8>, Error> {
        let mut text = Vec::new();
        while (text.len() as u64) < limit {
            let at = offset + text.len() as u64;
            let page = self.page(at)?;
            let bytes = &page[(at % PAGE_BYTES) as usize..];
            let part = gpufl_abi::text_field(bytes);
            text.extend_from_slice(part);
            if part.len() < bytes.len() {
                break;
            }
        }
        text.truncate(limit as usize);
        Ok(text)
    }

    fn check_range(&self, offset: u64, len: usize) -> Result<(), Error> {
        self.contains(offset, len as u64)
            .then_some(())
            .ok_or(Error::Malformed("it points past its own end"))
    }
}
