//! What can go wrong.

use std::io;
use std::path::{Path, PathBuf};

use crate::{FORMAT_VERSION, Table};

/// A result with the store's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure to write or read a store.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The operating system refused.
    #[error("cannot {action} {}: {cause}", path.display())]
    Io {
        /// What was tried.
        action: &'static str,
        /// On what.
        path: PathBuf,
        /// Why it failed.
        cause: io::Error,
    },
    /// There is nothing at the path.
    #[error("{} does not exist; give the directory that `gpufl record` or `gpufl agent` wrote", .0.display())]
    NotFound(PathBuf),
    /// There is something else at the path.
    #[error(
        "{} is not a gpufl recording; give the directory that holds `recordings/`, `kernels/` and the other tables",
        .0.display()
    )]
    NotAStore(PathBuf),
    /// A bucket has no table under the prefix.
    #[error("{} holds no gpufl data; give the URL that `--upload` was given, with its whole prefix", .0.display())]
    NotUploaded(PathBuf),
    /// A new recording would mix with what is there.
    #[error("{} already exists and is not empty; gpufl never overwrites a recording, so choose another directory", .0.display())]
    Exists(PathBuf),
    /// A symbolic link could lead a privileged writer where its owner may not write.
    #[error("{} is a symbolic link to a directory of another user; give the real path", .0.display())]
    UnsafeLink(PathBuf),
    /// A later gpufl wrote the file.
    #[error(
        "{} has format version {version}, and this gpufl reads up to version {FORMAT_VERSION}; upgrade gpufl",
        path.display()
    )]
    NewerFormat {
        /// The file.
        path: PathBuf,
        /// Its version.
        version: u32,
    },
    /// The file is damaged, or gpufl did not write it.
    #[error("{}: {reason}", path.display())]
    Unreadable {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        reason: String,
    },
    /// A scan asked for a column that its table lacks.
    #[error("the table {table} has no column `{column}`")]
    UnknownColumn {
        /// The table.
        table: Table,
        /// The column.
        column: String,
    },
    /// A batch does not have its table's columns.
    #[error("the batch does not fit the table {table}: {reason}")]
    Mismatch {
        /// The table.
        table: Table,
        /// What differs.
        reason: String,
    },
}

impl Error {
    pub(crate) fn unreadable(path: &Path, reason: impl ToString) -> Self {
        Self::Unreadable {
            path: path.into(),
            reason: reason.to_string(),
        }
    }

    /// A copy of a failure to write, for one that is both kept and reported.
    pub(crate) fn duplicate(&self) -> Self {
        match self {
            Self::Io {
                action,
                path,
                cause,
            } => {
                let cause = io::Error::new(cause.kind(), cause.to_string());
                Self::Io {
                    action,
                    path: path.clone(),
                    cause,
                }
            }
            other => Self::unreadable(Path::new("the store"), other),
        }
    }

    pub(crate) fn is_full(&self) -> bool {
        self.is(io::ErrorKind::StorageFull) || self.is(io::ErrorKind::QuotaExceeded)
    }

    pub(crate) fn is(&self, kind: io::ErrorKind) -> bool {
        matches!(self, Self::Io { cause, .. } if cause.kind() == kind)
    }
}

/// Names the action and the path of a failed system call.
pub(crate) trait Context<T> {
    fn doing(self, action: &'static str, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn doing(self, action: &'static str, path: &Path) -> Result<T> {
        self.map_err(|cause| Error::Io {
            action,
            path: path.into(),
            cause: cause.into(),
        })
    }
}
