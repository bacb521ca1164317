//! Records GPU work to a store.
//!
//! [`Prepared::new`] loads the eBPF programs for some [`Settings`], and [`Prepared::without_ebpf`] does
//! without. [`Prepared::start`] turns either into a running [`Pipeline`]. That has four stages, each on its own thread:
//!
//! 1. `capture` drains eBPF's rings and the perf buffers, or else the shims' channels.
//! 2. `track` follows processes, attaches probes and unwinds stacks.
//! 3. `inspect` reads the names of models from their processes.
//! 4. `join` matches calls to the GPU's records, and writes rows.

#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
mod arch;
mod budget;
mod capture;
mod cgroup;
mod clock;
mod descriptors;
pub mod doctor;
mod driver;
pub mod heap;
mod injection;
mod inspect;
mod invited;
mod join;
pub mod labels;
mod live;
mod losses;
mod memory;
mod metrics;
mod monitor;
mod mutex;
pub mod nri;
mod operators;
mod pipeline;
mod pods;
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

use gpufl_stacks::watchdog;

pub use self::budget::Budget;
pub use self::descriptors::raise_file_limit;
pub use self::injection::Injection;
pub use self::invited::Invited;
pub use self::live::{offer_channel, pause, resume};
pub use self::metrics::{Exposition, Kind as MetricKind};
pub use self::monitor::Monitor;
pub use self::pipeline::{Pipeline, Prepared};
pub use self::selection::Selection;
pub use self::settings::{Mode, Settings};
