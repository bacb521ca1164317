//! A damaged file is skipped and reported, and the rest of the store is still read.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use crate::{Error, Result, SegmentId};

/// A file that a scan passed over, wholly or from some row on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Skipped {
    /// The file.
    pub path: PathBuf,
    /// What is wrong with it.
    pub reason: String,
    /// The segment that its name stands for. A file with a foreign name has none.
    pub segment: Option<SegmentId>,
}

impl Display for Skipped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.path.display(), self.reason)
    }
}

/// The list that a store and all its scans share.
#[derive(Clone, Debug, Default)]
pub(crate) struct SkippedFiles(Arc<Mutex<BTreeMap<PathBuf, Skipped>>>);

impl SkippedFiles {
    pub fn list(&self) -> Vec<Skipped> {
        let files = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        files.values().cloned().collect()
    }

    /// Keeps the first reason for each path.
    pub fn add(&self, path: PathBuf, reason: String, segment: Option<SegmentId>) {
        self.0
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .entry(path.clone())
            .or_insert(Skipped {
                path,
                reason,
                segment,
            });
    }
}

/// Runs a decoder. Arrow's and Parquet's panic on some damaged input, which must cost only that file.
pub(super) fn catch_damage<T, E: Display>(
    path: &Path,
    decode: impl FnOnce() -> Result<T, E>,
) -> Result<T> {
    match catch_unwind(AssertUnwindSafe(decode)) {
        Ok(result) => {
            result.map_err(|error| Error::unreadable(path, format!("it is damaged ({error})")))
        }
        Err(_) => Err(Error::unreadable(path, "it is damaged")),
    }
}
