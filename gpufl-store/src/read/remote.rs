//! A store in object storage. Each file is copied to a local cache when it is first read.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsString;
use std::fmt::Debug;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::{fs, io};

use crate::Result;
use crate::error::Context;

/// Object storage, with paths that are relative to a store's root. Many threads call it at once.
pub trait Bucket: Debug + Send + Sync {
    /// The name and size of each object and folder that lies directly in `folder`.
    fn list(&self, folder: &Path) -> io::Result<Vec<(String, u64)>>;
    /// Some of an object's bytes.
    fn read(&self, object: &Path, range: Range<u64>) -> io::Result<Vec<u8>>;
}

type Sizes = Arc<BTreeMap<OsString, u64>>;

/// It lists each folder once, and so does not see later uploads.
#[derive(Debug)]
pub(super) struct Remote {
    bucket: Arc<dyn Bucket>,
    url: PathBuf,
    pub cache: PathBuf,
    listed: Mutex<HashMap<PathBuf, Sizes>>,
}

impl Remote {
    pub fn new(url: PathBuf, bucket: Arc<dyn Bucket>, cache: PathBuf) -> Self {
        Self {
            bucket,
            url,
            cache,
            listed: Mutex::default(),
        }
    }

    pub fn reopen(&self) -> Self {
        Self::new(self.url.clone(), self.bucket.clone(), self.cache.clone())
    }

    pub fn list(&self, folder: &Path) -> Result<Sizes> {
        let listed = || self.listed.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(sizes) = listed().get(folder) {
            return Ok(sizes.clone());
        }
        let entries = self.bucket.list(folder);
        let entries = entries.doing("list", &self.url.join(folder))?.into_iter();
        // Only finished files count, since only they never change.
        let finished = entries.filter(|(name, _)| !name.starts_with('_'));
        let sizes: Sizes = Arc::new(finished.map(|(name, size)| (name.into(), size)).collect());
        listed().insert(folder.into(), sizes.clone());
        Ok(sizes)
    }

    pub fn size(&self, file: &Path) -> Result<Option<u64>> {
        let sizes = self.list(file.parent().unwrap_or(Path::new("")))?;
        Ok(file.file_name().and_then(|name| sizes.get(name).copied()))
    }

    pub fn is_cached(&self, file: &Path, size: u64) -> bool {
        fs::metadata(self.cache.join(file)).is_ok_and(|copy| copy.len() == size)
    }

    pub fn read(&self, file: &Path, range: Range<u64>) -> Result<Vec<u8>> {
        // S3 refuses an empty range.
        if range.is_empty() {
            return Ok(Vec::new());
        }
        (self.bucket.read(file, range)).doing("read", &self.url.join(file))
    }

    /// Copies `file` to the cache, unless it is there.
    pub fn fetch(&self, file: &Path) -> Result<()> {
        let Some(size) = self.size(file)?.filter(|&size| !self.is_cached(file, size)) else {
            return Ok(());
        };
        let (contents, path) = (self.read(file, 0..size)?, self.cache.join(file));
        // Other threads and processes may fetch the same file, and must never see part of it.
        let draft = path.with_file_name(format!(".{}", uuid::Uuid::now_v7()));
        let write = || {
            fs::create_dir_all(path.parent().unwrap_or(&self.cache))?;
            fs::write(&draft, contents)?;
            fs::rename(&draft, &path)
        };
        let written = write().inspect_err(|_| drop(fs::remove_file(&draft)));
        written.doing("write", &path)
    }
}
