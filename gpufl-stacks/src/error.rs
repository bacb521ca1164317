//! Why a file cannot be used.

use std::io;

/// Why a file cannot be opened or read.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The system refused.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// It is a directory, a FIFO, a socket or a device.
    #[error("not a regular file")]
    NotRegular,
    /// It is not ELF, or is for another machine.
    #[error("not a 64-bit ELF file for this machine")]
    NotElf,
    /// Its headers contradict each other or its size.
    #[error("malformed ELF file: {0}")]
    Malformed(&'static str),
    /// It is no longer what the process mapped.
    #[error("the file was replaced or rewritten after it was mapped")]
    Changed,
    /// Its mount does not answer.
    #[error("its file system does not answer")]
    Stuck,
    /// The cache holds as many files as it may.
    #[error("too many mapped files are open")]
    TooManyFiles,
}

impl From<nix::Error> for Error {
    fn from(error: nix::Error) -> Self {
        Self::Io(error.into())
    }
}
