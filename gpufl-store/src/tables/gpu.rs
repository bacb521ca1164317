//! What the GPU ran.

use crate::{Attribution, Device, Process, Stack, Timestamp};

table! {
    /// One observed execution of a kernel.
    Kernels: pub struct Kernel<'a>, KernelColumns by start {
        /// When it began on the GPU. Where the GPU's times were invalid, when it was launched or seen.
        start: Timestamp,
        /// How long it ran. Null where the GPU's times were invalid.
        duration_ns: Option<u64>,
        /// Its demangled name.
        name: &'a str,
        /// Its name in the binary.
        mangled_name: &'a str,
        /// CUPTI's id of the stream, within the process.
        stream: u32,
        /// How it got its stack: `exact`, `inferred` or `none`.
        attribution: Attribution,
        /// How many executions it stands for: 1 when every call was traced.
        weight: f64,
        /// When the launch call began. The queue delay runs from here to `start`.
        launched: Option<Timestamp>,
        /// The thread that launched it.
        tid: Option<u32>,
        /// CUPTI's id of the launch call, within the process.
        correlation_id: u32,
        /// The NVTX ranges that were open at the launch.
        range_path: Option<&'a str>,
        /// Blocks in the grid, along x.
        grid_x: u32,
        /// Along y.
        grid_y: u32,
        /// Along z.
        grid_z: u32,
        /// Threads in a block, along x.
        block_x: u32,
        /// Along y.
        block_y: u32,
        /// Along z.
        block_z: u32,
        /// Registers per thread.
        registers: u32,
        /// Static shared memory per block.
        static_shared_bytes: u32,
        /// Dynamic shared memory per block.
        dynamic_shared_bytes: u32,
        /// Local memory per thread.
        local_bytes: u32,
        /// The SM's shared memory, as the driver configured it for this execution.
        shared_config_bytes: u32,
        /// CUPTI's id of the graph that it ran in.
        graph_id: Option<u32>,
        /// CUPTI's id of the graph node that it ran as.
        graph_node_id: Option<u64>,
    }
    process: &'a Process; stack: &'a Stack; device: &'a Device;
}

table! {
    /// One copy or memset.
    Transfers: pub struct Transfer<'a>, TransferColumns by start {
        /// When it began on the GPU. Where the GPU's times were invalid, when it was launched or seen.
        start: Timestamp,
        /// How long it ran. Null where the GPU's times were invalid.
        duration_ns: Option<u64>,
        /// `host_to_device`, `device_to_host`, `device_to_device`, `host_to_host`, `peer`, `memset`
        /// or `unknown`.
        direction: &'a str,
        /// Its size.
        bytes: u64,
        /// The memory read: `pageable`, `pinned`, `device`, `array`, `managed` or `unknown`.
        source: &'a str,
        /// The memory written, likewise.
        destination: &'a str,
        /// CUPTI's id of the stream, within the process.
        stream: u32,
        /// How it got its stack: `exact`, `inferred` or `none`.
        attribution: Attribution,
        /// How many transfers it stands for.
        weight: f64,
        /// When the call began.
        launched: Option<Timestamp>,
        /// The thread that made the call.
        tid: Option<u32>,
        /// CUPTI's id of the call, within the process.
        correlation_id: u32,
        /// The NVTX ranges that were open at the call.
        range_path: Option<&'a str>,
        /// CUPTI's id of the graph that it ran in.
        graph_id: Option<u32>,
        /// CUPTI's id of the graph node that it ran as.
        graph_node_id: Option<u64>,
    }
    process: &'a Process; stack: &'a Stack; device: &'a Device; peer: Option<&'a Device>;
}

table! {
    /// One replay of a graph that was traced whole. Its kernels have no rows. gpufl reads this table, and does not write it.
    GraphReplays: pub struct GraphReplay<'a>, GraphReplayColumns by start {
        /// When it began on the GPU. Where the GPU's times were invalid, when it was launched or seen.
        start: Timestamp,
        /// How long it ran. Null where the GPU's times were invalid.
        duration_ns: Option<u64>,
        /// CUPTI's id of the graph.
        graph_id: u32,
        /// CUPTI's id of the stream, within the process.
        stream: u32,
        /// How it got its stack: `exact`, `inferred` or `none`.
        attribution: Attribution,
        /// How many replays it stands for. It is 0 where the nodes of a later replay stand for this one.
        weight: f64,
        /// When the launch call began.
        launched: Option<Timestamp>,
        /// The thread that launched it.
        tid: Option<u32>,
        /// CUPTI's id of the launch call, within the process.
        correlation_id: u32,
        /// The NVTX ranges that were open at the launch.
        range_path: Option<&'a str>,
    }
    process: &'a Process; stack: &'a Stack; device: &'a Device;
}
