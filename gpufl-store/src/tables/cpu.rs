//! What the program's threads did.

use crate::{Bits, Process, Stack, Timestamp};

table! {
    /// One call that blocked its thread on the GPU.
    Syncs: pub struct Wait<'a>, WaitColumns by start {
        /// When the call began.
        start: Timestamp,
        /// How long it took.
        duration_ns: u64,
        /// The driver function, such as `cuStreamSynchronize`.
        api: &'a str,
        /// The thread.
        tid: u32,
        /// CUPTI's id of the call, which the `transfers` row of a synchronous copy repeats.
        correlation_id: Option<u32>,
        /// The NVTX ranges that were open.
        range_path: Option<&'a str>,
        /// How many calls it stands for.
        weight: f64,
    }
    process: &'a Process; stack: &'a Stack;
}

table! {
    /// One call that allocated or freed memory.
    Allocations: pub struct Allocation<'a>, AllocationColumns by start {
        /// When the call began.
        start: Timestamp,
        /// How long it took.
        duration_ns: u64,
        /// The driver function, such as `cuMemAlloc`.
        api: &'a str,
        /// Whether it freed.
        freed: bool,
        /// The memory's address or handle, which pairs a free with its allocation.
        address: Bits,
        /// The size. Null for a free whose allocation is not known.
        bytes: Option<u64>,
        /// `device`, `pinned`, `managed`, `array` or `unknown`.
        memory: &'a str,
        /// The thread.
        tid: u32,
        /// The NVTX ranges that were open.
        range_path: Option<&'a str>,
        /// How many calls it stands for.
        weight: f64,
    }
    process: &'a Process; stack: &'a Stack;
}

table! {
    /// One launch that has no GPU record, as in a process without the shim.
    UntimedLaunches: pub struct UntimedLaunch<'a>, UntimedLaunchColumns by start {
        /// When the call began.
        start: Timestamp,
        /// The driver function, such as `cuLaunchKernel`.
        api: &'a str,
        /// The kernel's demangled name.
        name: Option<&'a str>,
        /// Blocks in the grid, along x.
        grid_x: Option<u32>,
        /// Along y.
        grid_y: Option<u32>,
        /// Along z.
        grid_z: Option<u32>,
        /// Threads in a block, along x.
        block_x: Option<u32>,
        /// Along y.
        block_y: Option<u32>,
        /// Along z.
        block_z: Option<u32>,
        /// Dynamic shared memory per block.
        dynamic_shared_bytes: Option<u32>,
        /// The thread.
        tid: u32,
        /// The NVTX ranges that were open.
        range_path: Option<&'a str>,
        /// How many launches it stands for.
        weight: f64,
    }
    process: &'a Process; stack: &'a Stack;
}

table! {
    /// One sample of a thread that was on a CPU.
    CpuSamples: pub struct CpuSample<'a>, CpuSampleColumns by time {
        /// When it was taken.
        time: Timestamp,
        /// The CPU time between samples.
        period_ns: u64,
        /// The thread.
        tid: u32,
        /// The NVTX ranges that were open.
        range_path: Option<&'a str>,
        /// How many samples it stands for.
        weight: f64,
    }
    process: &'a Process; stack: &'a Stack;
}

table! {
    /// One NVTX range or mark.
    Ranges: pub struct Range<'a>, RangeColumns by start {
        /// When it opened.
        start: Timestamp,
        /// How long it was open: 0 for a mark.
        duration_ns: u64,
        /// Its message.
        name: &'a str,
        /// Its domain. Null for the default one.
        domain: Option<&'a str>,
        /// `push_pop`, `start_end` or `mark`.
        kind: &'a str,
        /// The thread that opened it.
        tid: u32,
        /// The thread that closed it.
        end_tid: u32,
        /// How many ranges of its domain were pushed on the thread before it.
        depth: u32,
        /// Its category.
        category: Option<u32>,
        /// The category's name.
        category_name: Option<&'a str>,
        /// Its colour, as ARGB.
        color: Option<u32>,
        /// Its payload, if that is an unsigned integer.
        payload_unsigned: Option<Bits>,
        /// Its payload, if that is a signed integer.
        payload_signed: Option<i64>,
        /// Its payload, if that is a floating-point number.
        payload_float: Option<f64>,
    }
    process: &'a Process;
}

table! {
    /// A name that the program gave to something through NVTX.
    ResourceNames: pub struct ResourceName<'a>, ResourceNameColumns by time {
        /// When it was seen.
        time: Timestamp,
        /// `thread`, `device`, `context`, `stream`, `event` or `other`.
        resource: &'a str,
        /// The `tid`, device ordinal, `stream` or handle.
        id: Bits,
        /// The name.
        name: &'a str,
        /// Its domain. Null for the default one.
        domain: Option<&'a str>,
    }
    process: &'a Process;
}
