//! CPython's versions, and why one may be unsupported.

use core::fmt;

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
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Unsupported {
    /// It is older than 3.10.
    TooOld,
    /// Its layout is not known.
    Version(Version),
    /// It is an alpha, a beta or a release candidate, whose layout may differ.
    PreRelease(Version),
    /// It is a debug build that does not describe its own layout.
    DebugBuild(Version),
    /// It lacks a symbol, or describes a layout that makes no sense.
    Unreadable(&'static str),
}

impl fmt::Display for Unsupported {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TooOld => write!(out, "this Python is older than 3.10; use 3.10 to 3.15"),
            Self::Version(it) => write!(out, "Python {it} is not supported; use 3.10 to 3.15"),
            Self::PreRelease(it) => {
                write!(
                    out,
                    "this is a pre-release of Python {it}; use a final release"
                )
            }
            Self::DebugBuild(it) => {
                write!(
                    out,
                    "this Python {it} is a debug build; use a release build"
                )
            }
            Self::Unreadable(name) => {
                write!(
                    out,
                    "this Python's {name} is missing or invalid; use a standard build"
                )
            }
        }?;
        out.write_str(" to get Python frames")
    }
}

impl core::error::Error for Unsupported {}
