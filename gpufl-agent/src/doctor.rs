//! Checks what profiling needs, and says how to fix what is missing.

mod engines;
mod finding;
mod host;
mod process;

pub use self::finding::{Finding, Verdict};
pub use self::host::examine_host;
pub use self::process::examine_process;
