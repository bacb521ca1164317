//! Measurements of the GPUs, the host and the agent itself.

mod gpm;
mod host;
mod nccl;
pub mod nvml;
mod prometheus;
mod reading;
mod tenants;
mod totals;

pub use self::prometheus::{Exposition, Kind};
pub use self::reading::{Reading, start_sampler};
pub use self::totals::{ProcessTotals, Progress, Totals};
