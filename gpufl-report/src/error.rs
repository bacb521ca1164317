//! Why a rendering failed.

use std::io;

/// Why a rendering failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The query behind it failed.
    #[error(transparent)]
    Query(#[from] gpufl_query::Error),
    /// The result could not be written.
    #[error("cannot write the result: {0}")]
    Output(io::Error),
}

// By hand, since `#[from]` would make callers print the cause twice.
impl From<io::Error> for Error {
    fn from(cause: io::Error) -> Self {
        Self::Output(cause)
    }
}
