//! Records GPU work: `capture` drains eBPF's rings, `track` follows processes and unwinds their stacks, and
//! `join` matches calls to the GPU's records and writes rows.
#![allow(missing_docs)]

pub mod budget;
pub mod capture;
pub mod clock;
pub mod descriptors;
pub mod heap;
mod join;
pub mod labels;
mod losses;
pub mod metrics;
pub mod pipeline;
pub mod priority;
pub mod probes;
pub mod procfs;
pub mod shim;
mod states;
mod step;
#[cfg(test)]
mod testing;
pub mod track;
pub mod watchdog;
pub mod x86_64;
