//! A file's bytes, by `pread`. A mapping would kill the reader if the file shrank.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, OnceLock};

use object::Pod;
use quick_cache::sync::Cache;

use crate::Error;

pub(crate) const PAGE_BYTES: u64 = 4096;
const CACHED_PAGES: usize = 1024;

pub(crate) type Page = Arc<[u8]>;

/// One cache for all files, so that its bound does not grow with their number.
static PAGES: LazyLock<Cache<(FileId, u64), Page>> = LazyLock::new(|| Cache::new(CACHED_PAGES));

/// Stands for one opening of a file. It is never reused, so it is a safe cache key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct FileId(u64);

/// Tells a file from others, and from itself after a rewrite.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Stamp {
    device: u64,
    inode: u64,
    size: u64,
    modified: (i64, i64),
}

impl From<&Metadata> for Stamp {
    fn from(metadata: &Metadata) -> Self {
        Self {
            device: metadata.dev(),
            inode: metadata.ino(),
            size: metadata.size(),
            modified: (metadata.mtime(), metadata.mtime_nsec()),
        }
    }
}

enum Backing {
    File(File, Stamp),
    Memory(Box<[u8]>),
}

pub(crate) struct Source {
    id: FileId,
    backing: Backing,
    /// The build id and its offset.
    build_id: OnceLock<(u64, Box<[u8]>)>,
}

impl Source {
    pub fn from_file(file: File) -> io::Result<Self> {
        let stamp = Stamp::from(&file.metadata()?);
        Ok(Self::new(Backing::File(file, stamp)))
    }

    pub fn from_memory(bytes: Vec<u8>) -> Self {
        Self::new(Backing::Memory(bytes.into()))
    }

    fn new(backing: Backing) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        Self {
            id: FileId(NEXT_ID.fetch_add(1, Ordering::Relaxed)),
            backing,
            build_id: OnceLock::new(),
        }
    }

    pub fn id(&self) -> FileId {
        self.id
    }

    pub fn file(&self) -> Option<&File> {
        match &self.backing {
            Backing::File(file, _) => Some(file),
            Backing::Memory(_) => None,
        }
    }

    /// The size when it was opened.
    pub fn len(&self) -> u64 {
        match &self.backing {
            Backing::File(_, stamp) => stamp.size,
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
        let Backing::File(file, stamp) = &self.backing else {
            return true;
        };
        file.metadata()
            .is_ok_and(|metadata| Stamp::from(&metadata) == *stamp)
            || self.build_id.get().is_some_and(|(offset, id)| {
                let mut now = vec![0; id.len()];
                file.read_exact_at(&mut now, *offset).is_ok() && *now == **id
            })
    }

    /// Bypasses the cache, for long scans that would only evict its useful pages.
    pub fn read_uncached(&self, offset: u64, buffer: &mut [u8]) -> Result<(), Error> {
        self.check_range(offset, buffer.len())?;
        match &self.backing {
            Backing::File(file, _) => file.read_exact_at(buffer, offset)?,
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
