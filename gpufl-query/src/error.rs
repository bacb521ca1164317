//! What can go wrong, in words that name the cause and the fix.

/// Why a query failed. The messages may quote names from the profiled program, unescaped.
#[derive(Debug, thiserror::Error)]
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
    /// DuckDB is missing, or failed.
    #[error("{0}")]
    Engine(String),
    /// Too much of the input is missing for a verdict.
    #[error("cannot test the threshold: {0}")]
    Incomplete(String),
}
