//! Errors that stop a sink or a collector from starting. A failed request is a
//! [`Failure`](crate::failure::Failure) instead, and is retried or counted.

use std::path::PathBuf;

/// A failure to set up or finish.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting is wrong.
    #[error("{0}")]
    Config(String),
    /// A file that a setting names cannot be read.
    #[error("cannot read {}: {cause}", path.display())]
    File {
        /// The file.
        path: PathBuf,
        /// Why not.
        cause: std::io::Error,
    },
    /// The operating system refused.
    #[error("cannot {action}: {cause}")]
    System {
        /// What was tried.
        action: String,
        /// Why it failed.
        cause: String,
    },
    /// The store failed.
    #[error(transparent)]
    Store(#[from] gpufl_store::Error),
}

impl Error {
    pub(crate) fn system(action: impl Into<String>, cause: &dyn std::error::Error) -> Self {
        Self::System {
            action: action.into(),
            cause: chain(cause),
        }
    }
}

/// An error and its causes on one line. Network errors keep the useful part at the bottom.
pub(crate) fn chain(error: &dyn std::error::Error) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |cause| cause.source()) {
        let cause = cause.to_string();
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}

pub(crate) fn read(path: &std::path::Path) -> Result<Vec<u8>, Error> {
    std::fs::read(path).map_err(|cause| Error::File {
        path: path.into(),
        cause,
    })
}
