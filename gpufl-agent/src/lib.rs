//! Records GPU work to a store.
//!
//! [`Prepared::new`] loads the eBPF programs for some [`Settings`], and [`Prepared::start`] turns
//! them into a running [`Pipeline`]. That has three stages, each on its own thread:
//!
//! 1. `capture` drains eBPF's rings and the perf buffers.
//! 2. `track` follows processes, attaches probes and unwinds stacks.
//! 3. `join` matches calls to the GPU's records, and writes rows.

mod budget;
mod capture;
mod cgroup;
mod clock;
mod descriptors;
pub mod doctor;
mod driver;
pub mod heap;
mod injection;
mod join;
pub mod labels;
mod losses;
mod metrics;
mod monitor;
mod operators;
mod pause;
mod pipeline;
mod priority;
mod probes;
pub mod procfs;
mod selection;
mod settings;
pub mod shim;
mod states;
mod step;
#[cfg(test)]
mod testing;
mod track;
mod x86_64;

use gpufl_stacks::watchdog;

pub use self::budget::Budget;
pub use self::descriptors::raise_file_limit;
pub use self::injection::Injection;
pub use self::metrics::{Exposition, Kind as MetricKind};
pub use self::monitor::Monitor;
pub use self::pause::{pause, resume};
pub use self::pipeline::{Pipeline, Prepared};
pub use self::probes::requirements::check_requirements;
pub use self::selection::Selection;
pub use self::settings::{Mode, Settings};
