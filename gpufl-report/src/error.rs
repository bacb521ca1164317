//! What can go wrong, in words that name the cause and the fix.

use std::io;
use std::path::PathBuf;
use std::process::ExitCode;

/// Why a query or a command failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The store could not be read.
    #[error(transparent)]
    Store(#[from] gpufl_store::Error),
    /// The options contradict each other or the data.
    #[error("{0}")]
    Usage(String),
    /// The filters left nothing.
    #[error("{0}")]
    EmptySelection(String),
    /// Too much of the input is missing for a verdict.
    #[error("cannot test the threshold: {0}")]
    Incomplete(String),
    /// The output file could not be made.
    #[error("cannot write {}: {cause}", path.display())]
    OutputFile {
        /// The file.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// The result could not be written.
    #[error("cannot write the result: {0}")]
    Output(io::Error),
}

impl Error {
    /// The status to exit with. Wrong options give 2, as they do where clap refuses them.
    pub fn exit_code(&self) -> ExitCode {
        match self {
            Self::Usage(_) => ExitCode::from(2),
            _ => ExitCode::FAILURE,
        }
    }
}

// By hand, since `#[from]` would make callers print the cause twice.
impl From<io::Error> for Error {
    fn from(cause: io::Error) -> Self {
        Self::Output(cause)
    }
}
