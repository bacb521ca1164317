//! Shares open files between processes.

use std::fs::{self, File};
use std::hash::Hash;
use std::path::Path;
use std::sync::{Arc, LazyLock, Mutex, PoisonError, Weak};

use foldhash::HashMap;

use super::parse_maps;
use crate::elf::Stamp;
use crate::open::{Root, RootId};
use crate::watchdog::{self, Subject};
use crate::{Error, ObjectFile};

const MAX_OPEN_FILES: usize = 16_384;
pub(super) const VDSO_PATH: &str = "[vdso]";

/// The files that processes have mapped, each open once. A file closes when the last mapping or
/// frame that uses it is dropped. Clones share one cache.
#[derive(Clone, Default)]
pub struct FileCache {
    files: Arc<Shared<Stamp, ObjectFile>>,
    roots: Arc<Shared<RootId, Root>>,
}

impl FileCache {
    /// An empty cache.
    pub fn new() -> Self {
        Self::default()
    }

    /// An open file pins its inode, so the number cannot be reused while an entry lives.
    pub(super) fn share(&self, file: File) -> Result<Arc<ObjectFile>, Error> {
        let stamp = Stamp::from(&file.metadata()?);
        self.files
            .get_or_insert_with(stamp, || ObjectFile::from_file(file))
    }

    pub(super) fn root_of(&self, pid: u32) -> Result<Arc<Root>, Error> {
        let root = watchdog::run_for(Subject::Paths(pid), move || Root::of_process(pid))
            .ok_or(Error::Stuck)??;
        self.roots
            .get_or_insert_with(root.id(), || Ok(Arc::new(root)))
    }
}

/// Values that live only as long as their users.
struct Shared<K, V>(Mutex<HashMap<K, Weak<V>>>);

impl<K, V> Default for Shared<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Hash + Eq, V> Shared<K, V> {
    fn get_or_insert_with(
        &self,
        key: K,
        make: impl FnOnce() -> Result<Arc<V>, Error>,
    ) -> Result<Arc<V>, Error> {
        let lock = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(value) = lock().get(&key).and_then(Weak::upgrade) {
            return Ok(value);
        }
        // This reads a file, and may never return. So it holds no lock.
        let value = make()?;
        let mut map = lock();
        if let Some(value) = map.get(&key).and_then(Weak::upgrade) {
            return Ok(value);
        }
        if map.len() >= map.capacity().min(MAX_OPEN_FILES) {
            map.retain(|_, value| value.strong_count() > 0);
        }
        if map.len() >= MAX_OPEN_FILES {
            return Err(Error::TooManyFiles);
        }
        map.insert(key, Arc::downgrade(&value));
        Ok(value)
    }
}

/// The kernel maps the same vDSO image into every 64-bit process, so this reads our own.
pub(super) fn vdso() -> Option<Arc<ObjectFile>> {
    static VDSO: LazyLock<Option<Arc<ObjectFile>>> = LazyLock::new(|| {
        let maps = fs::read("/proc/self/maps").ok()?;
        let record = parse_maps(&maps).find(|record| record.path == Path::new(VDSO_PATH))?;
        let start = std::ptr::with_exposed_provenance::<u8>(record.start as usize);
        // SAFETY: the kernel says that this range is our vDSO, which is readable, never written,
        // and never unmapped.
        let image =
            unsafe { std::slice::from_raw_parts(start, (record.end - record.start) as usize) };
        ObjectFile::from_bytes(image.to_vec()).ok()
    });
    VDSO.clone()
}
