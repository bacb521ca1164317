//! CPython's versions, and why one may be unsupported.

use std::fmt;

/// A version of CPython.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Version {
    /// The 3 of 3.12.1.
    pub major: u8,
    /// The 12.
    pub minor: u8,
    /// The 1. It is zero for 3.10, which does not export it.
    pub micro: u8,
}

impl fmt::Display for Version {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}.{}", self.major, self.minor)
    }
}

/// Why an interpreter's frames cannot be read. Its process still has native frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Unsupported {
    /// It is older than 3.10.
    #[error("this Python is older than 3.10; use 3.10 to 3.15 to get Python frames")]
    TooOld,
    /// Its layout is not known.
    #[error("Python {0} is not supported; use 3.10 to 3.15 to get Python frames")]
    Version(Version),
    /// It is an alpha, a beta or a release candidate, whose layout may differ.
    #[error("this is a pre-release of Python {0}; use a final release to get Python frames")]
    PreRelease(Version),
    /// It is a debug build that does not describe its own layout.
    #[error("this Python {0} is a debug build; use a release build to get Python frames")]
    DebugBuild(Version),
    /// It lacks a symbol, or describes a layout that makes no sense.
    #[error("this Python's {0} is missing or invalid; use a standard build to get Python frames")]
    Unreadable(&'static str),
}
