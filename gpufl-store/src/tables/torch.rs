//! What PyTorch's allocator held, and what its matrix operators computed.

use crate::{Device, Process, Stack, Timestamp};

/// The frame that holds the blocks whose allocation gpufl did not see.
pub const ALLOCATION_NOT_SEEN: &str = "[allocation not seen]";
/// The frame that holds the small blocks that no sample stands for.
pub const SMALL_BLOCKS: &str = "[small blocks]";

table! {
    /// The state of PyTorch's allocator on one GPU: at an out-of-memory error, with the stack that
    /// asked, or at its peak within about a second, with the last stack that allocated.
    MemorySnapshots: pub struct MemorySnapshot<'a>, MemorySnapshotColumns by time {
        /// When it was in that state.
        time: Timestamp,
        /// The GPU's number in the process, as in `cuda:0`.
        device_index: u32,
        /// The size of all blocks in use, as `torch.cuda.memory_allocated` gives it.
        allocated_bytes: u64,
        /// What it held from the driver, as `torch.cuda.memory_reserved` gives it.
        reserved_bytes: u64,
        /// At an out-of-memory error, the size that it could not allocate. Null at a peak.
        requested_bytes: Option<u64>,
        /// Whether some allocations or frees since the first were not followed.
        interrupted: bool,
    }
    process: &'a Process; stack: &'a Stack; device: Option<&'a Device>;
}

table! {
    /// The memory that one stack had allocated, and that was still in use at a snapshot. The rows
    /// of a snapshot add up to its `allocated_bytes`.
    MemoryHolders: pub struct MemoryHolder<'a>, MemoryHolderColumns by time {
        /// That of its row in `memory_snapshots`, which has the same process and `device_index`.
        time: Timestamp,
        /// The GPU's number in the process.
        device_index: u32,
        /// The size of its blocks.
        bytes: u64,
        /// The part of `bytes` that is estimated from a sample of the small blocks.
        estimated_bytes: u64,
    }
    process: &'a Process; stack: &'a Stack;
}

table! {
    /// One row of `kernels` that did the work of a matrix product, convolution or attention.
    OperatorKernels: pub struct OperatorKernel<'a>, OperatorKernelColumns by start {
        /// When it began on the GPU.
        start: Timestamp,
        /// How long it ran.
        duration_ns: u64,
        /// Its demangled name.
        name: &'a str,
        /// ATen's name for the operator, such as `addmm`.
        operator: &'a str,
        /// The sizes of the two main operands, such as `[4, 8] x [8, 16]`. Null if they are not known.
        shapes: Option<&'a str>,
        /// The type of the first, such as `bfloat16`.
        dtype: Option<&'a str>,
        /// Two for each multiply-add of the call. One of its kernels has them all, and the others 0.
        flops: Option<u64>,
        /// CUPTI's id of the launch call, within the process.
        correlation_id: u32,
        /// The NVTX ranges that were open at the launch.
        range_path: Option<&'a str>,
    }
    process: &'a Process; stack: &'a Stack; device: &'a Device;
}
