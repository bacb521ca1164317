//! The running totals that joining publishes at each flush.

use std::collections::BTreeMap;

use gpufl_store::Process;

use super::reading::Reading;

#[derive(Clone, Debug)]
pub struct ProcessTotals {
    pub process: Process,
    pub state: Option<&'static str>,
    pub gpu_ns: u64,
    pub launches: u64,
    /// The part of `gpu_ns` that was scaled up from windows.
    pub estimated_ns: u64,
    pub governed: gpufl_abi::batch::Governed,
    pub communicators: Vec<Progress>,
}

/// How far a process has come in one of NCCL's communicators.
#[derive(Clone, Copy, Debug, Default)]
pub struct Progress {
    pub id: u64,
    /// Its rank, and the communicator's size.
    pub place: Option<(u32, u32)>,
    /// Those of each of its ranks.
    pub collectives: u64,
    pub quiet_ns: u64,
    pub asleep_ns: u64,
    /// Whether its shim has stopped speaking.
    pub is_silent: bool,
}

/// What has been stored so far.
#[derive(Clone, Debug, Default)]
pub struct Totals {
    /// By [`crate::clock::now`].
    pub updated: u64,
    /// Those that are alive.
    pub processes: Vec<ProcessTotals>,
    pub losses: BTreeMap<&'static str, u64>,
    pub reading: Option<Reading>,
    pub store_error: Option<String>,
}
