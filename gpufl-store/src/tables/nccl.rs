//! What NCCL ran, and how far each rank has come.

use crate::{Device, Process, Stack, Timestamp};

/// Whether a kernel is one of NCCL's collectives or point-to-point transfers.
pub fn is_collective(name: &str) -> bool {
    let name = name.strip_prefix("void ").unwrap_or(name);
    ["ncclKernel", "ncclDevKernel", "ncclSym"]
        .iter()
        .any(|prefix| name.starts_with(prefix))
}

/// The values of a communicator's `state`.
pub mod communicator_state {
    /// The process may go on calling it.
    pub const OPEN: &str = "open";
    /// The process has destroyed or aborted it.
    pub const CLOSED: &str = "closed";
    /// The process has ended. If it was killed, its last second of calls may be missing.
    pub const ENDED: &str = "ended";
    /// The process lives, but its shim says nothing, as when it is stopped or frozen.
    pub const SILENT: &str = "silent";
}

table! {
    /// One row of `kernels` that NCCL launched, with the call or the group of calls that it ran.
    Collectives: pub struct Collective<'a>, CollectiveColumns by start {
        /// When it began on the GPU.
        start: Timestamp,
        /// How long it ran, which includes its wait for the other ranks.
        duration_ns: u64,
        /// Its demangled name.
        name: &'a str,
        /// Such as `AllReduce`. A group of different calls is `SendRecv` or `Group`. Null if the call was not seen.
        collective: Option<&'a str>,
        /// NCCL's hash of the communicator, in hexadecimal. Null if that is not known, or a group had several.
        communicator: Option<&'a str>,
        /// The communicator's count of collectives, up to this one. Null for sends, receives and graph replays.
        sequence: Option<u64>,
        /// How many calls. Where they have several kernels, one has all the calls and bytes, and the others 0.
        calls: Option<u32>,
        /// NCCL's message size, which is one rank's part in a gather, a scatter or an all-to-all.
        bytes: Option<u64>,
        /// How many executions it stands for.
        weight: f64,
        /// CUPTI's id of the launch call, within the process.
        correlation_id: u32,
        /// The NVTX ranges that were open at the launch.
        range_path: Option<&'a str>,
    }
    process: &'a Process; stack: &'a Stack; device: &'a Device;
}

table! {
    /// How far a process has come in one of NCCL's communicators, every 5 s. Its stack is empty unless
    /// the process has stopped calling NCCL.
    Communicators: pub struct Communicator<'a>, CommunicatorColumns by time {
        /// When.
        time: Timestamp,
        /// NCCL's hash of it, in hexadecimal, which is the same on every host.
        communicator: &'a str,
        /// `open`, `closed`, `ended` with its process, or `silent` while that is stopped.
        state: &'a str,
        /// The process's rank in it. Null where NCCL does not tell, as after a split.
        rank: Option<u32>,
        /// Its size. Null likewise.
        ranks: Option<u32>,
        /// How many of its ranks are in this process.
        local_ranks: u32,
        /// How many collectives each of those has called since its creation, traced or not.
        collectives: u64,
        /// The process's sends, likewise.
        sends: u64,
        /// Its receives.
        receives: u64,
        /// The last of all those calls, such as `AllReduce`.
        last_call: Option<&'a str>,
        /// That call's message size.
        last_bytes: u64,
        /// The time since the process last called any communicator.
        quiet_ns: u64,
        /// The last part of that time, in which it and its children have done next to nothing.
        asleep_ns: u64,
        /// Whether the process was seen to run NCCL's kernels from graphs. Those calls are not counted.
        in_graphs: bool,
        /// Whether the thread that last called NCCL, or the main one, closed it or exited. Its stack is then of a wait that had ended.
        went_on: Option<bool>,
    }
    process: &'a Process; stack: &'a Stack;
}
