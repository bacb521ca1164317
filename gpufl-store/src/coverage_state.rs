//! The values of the coverage table's `state` column that writers and readers tell apart.

/// The process's GPU work is being recorded.
pub const TRACED: &str = "traced";
/// The process is traced only in windows.
pub const SAMPLED: &str = "sampled";
/// One of those windows. It lies inside a longer [`SAMPLED`] row.
pub const WINDOW: &str = "window";
/// The last moments of a process that ended before its shim could send the rest.
pub const ENDED_ABRUPTLY: &str = "ended_abruptly";
/// The states in which a process is not traced, although nothing is wrong.
pub const EXPECTED_UNTRACED: [&str; 4] = ["not_started", "idle", "exited", "outside_capture_range"];
