//! Activity records: what the GPU ran.

use std::ffi::{c_char, c_void};

/// `CUPTI_ACTIVITY_ATTR_PER_THREAD_ACTIVITY_BUFFER`, which the oldest headers lack.
pub const PER_THREAD_BUFFERS: u32 = 9;

mirror! {
    const KIND_MEMCPY: u32 = 1 as "CUPTI_ACTIVITY_KIND_MEMCPY";
    const KIND_MEMSET: u32 = 2 as "CUPTI_ACTIVITY_KIND_MEMSET";
    const KIND_KERNEL: u32 = 3 as "CUPTI_ACTIVITY_KIND_KERNEL";
    const KIND_CONCURRENT_KERNEL: u32 = 10 as "CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL";
    const KIND_PEER_COPY: u32 = 22 as "CUPTI_ACTIVITY_KIND_MEMCPY2";
    const FLUSH_FORCED: u32 = 1 as "CUPTI_ACTIVITY_FLAG_FLUSH_FORCED";
    const COPY_HTOD: u8 = 1 as "CUPTI_ACTIVITY_MEMCPY_KIND_HTOD";
    const COPY_DTOH: u8 = 2 as "CUPTI_ACTIVITY_MEMCPY_KIND_DTOH";
    const COPY_HTOA: u8 = 3 as "CUPTI_ACTIVITY_MEMCPY_KIND_HTOA";
    const COPY_ATOH: u8 = 4 as "CUPTI_ACTIVITY_MEMCPY_KIND_ATOH";
    const COPY_ATOA: u8 = 5 as "CUPTI_ACTIVITY_MEMCPY_KIND_ATOA";
    const COPY_ATOD: u8 = 6 as "CUPTI_ACTIVITY_MEMCPY_KIND_ATOD";
    const COPY_DTOA: u8 = 7 as "CUPTI_ACTIVITY_MEMCPY_KIND_DTOA";
    const COPY_DTOD: u8 = 8 as "CUPTI_ACTIVITY_MEMCPY_KIND_DTOD";
    const COPY_HTOH: u8 = 9 as "CUPTI_ACTIVITY_MEMCPY_KIND_HTOH";
    const COPY_PTOP: u8 = 10 as "CUPTI_ACTIVITY_MEMCPY_KIND_PTOP";
    const MEMORY_PAGEABLE: u8 = 1 as "CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE";
    const MEMORY_PINNED: u8 = 2 as "CUPTI_ACTIVITY_MEMORY_KIND_PINNED";
    const MEMORY_DEVICE: u8 = 3 as "CUPTI_ACTIVITY_MEMORY_KIND_DEVICE";
    const MEMORY_ARRAY: u8 = 4 as "CUPTI_ACTIVITY_MEMORY_KIND_ARRAY";
    const MEMORY_MANAGED: u8 = 5 as "CUPTI_ACTIVITY_MEMORY_KIND_MANAGED";
    const MEMORY_DEVICE_STATIC: u8 = 6 as "CUPTI_ACTIVITY_MEMORY_KIND_DEVICE_STATIC";
    const MEMORY_MANAGED_STATIC: u8 = 7 as "CUPTI_ACTIVITY_MEMORY_KIND_MANAGED_STATIC";

    struct Record as "CUpti_Activity" {
        kind: u32 as "kind",
    }

    struct Kernel as "CUpti_ActivityKernel9" {
        kind: u32 as "kind",
        cache_config: u8 as "cacheConfig",
        shared_memory_config: u8 as "sharedMemoryConfig",
        registers_per_thread: u16 as "registersPerThread",
        cache_requested: u32 as "partitionedGlobalCacheRequested",
        cache_executed: u32 as "partitionedGlobalCacheExecuted",
        start: u64 as "start",
        end: u64 as "end",
        completed: u64 as "completed",
        device_id: u32 as "deviceId",
        context_id: u32 as "contextId",
        stream_id: u32 as "streamId",
        grid_x: u32 as "gridX",
        grid_y: u32 as "gridY",
        grid_z: u32 as "gridZ",
        block_x: u32 as "blockX",
        block_y: u32 as "blockY",
        block_z: u32 as "blockZ",
        static_shared_memory: u32 as "staticSharedMemory",
        dynamic_shared_memory: u32 as "dynamicSharedMemory",
        local_memory_per_thread: u32 as "localMemoryPerThread",
        local_memory_total: u32 as "localMemoryTotal",
        correlation_id: u32 as "correlationId",
        grid_id: i64 as "gridId",
        name: *const c_char as "name",
        reserved0: *mut c_void as "reserved0",
        queued: u64 as "queued",
        submitted: u64 as "submitted",
        launch_type: u8 as "launchType",
        has_carveout: u8 as "isSharedMemoryCarveoutRequested",
        carveout: u8 as "sharedMemoryCarveoutRequested",
        padding: u8 as "padding",
        shared_memory_executed: u32 as "sharedMemoryExecuted",
        graph_node_id: u64 as "graphNodeId",
        shmem_limit_config: u32 as "shmemLimitConfig",
        graph_id: u32 as "graphId",
    }

    struct Memcpy as "CUpti_ActivityMemcpy5" {
        kind: u32 as "kind",
        copy_kind: u8 as "copyKind",
        src_kind: u8 as "srcKind",
        dst_kind: u8 as "dstKind",
        flags: u8 as "flags",
        bytes: u64 as "bytes",
        start: u64 as "start",
        end: u64 as "end",
        device_id: u32 as "deviceId",
        context_id: u32 as "contextId",
        stream_id: u32 as "streamId",
        correlation_id: u32 as "correlationId",
        runtime_correlation_id: u32 as "runtimeCorrelationId",
        reserved0: *mut c_void as "reserved0",
        graph_node_id: u64 as "graphNodeId",
        graph_id: u32 as "graphId",
    }

    struct PeerCopy as "CUpti_ActivityMemcpyPtoP4" {
        kind: u32 as "kind",
        copy_kind: u8 as "copyKind",
        src_kind: u8 as "srcKind",
        dst_kind: u8 as "dstKind",
        flags: u8 as "flags",
        bytes: u64 as "bytes",
        start: u64 as "start",
        end: u64 as "end",
        device_id: u32 as "deviceId",
        context_id: u32 as "contextId",
        stream_id: u32 as "streamId",
        src_device_id: u32 as "srcDeviceId",
        src_context_id: u32 as "srcContextId",
        dst_device_id: u32 as "dstDeviceId",
        dst_context_id: u32 as "dstContextId",
        correlation_id: u32 as "correlationId",
        reserved0: *mut c_void as "reserved0",
        graph_node_id: u64 as "graphNodeId",
        graph_id: u32 as "graphId",
    }

    struct Memset as "CUpti_ActivityMemset4" {
        kind: u32 as "kind",
        value: u32 as "value",
        bytes: u64 as "bytes",
        start: u64 as "start",
        end: u64 as "end",
        device_id: u32 as "deviceId",
        context_id: u32 as "contextId",
        stream_id: u32 as "streamId",
        correlation_id: u32 as "correlationId",
        flags: u16 as "flags",
        memory_kind: u16 as "memoryKind",
        reserved0: *mut c_void as "reserved0",
        graph_node_id: u64 as "graphNodeId",
        graph_id: u32 as "graphId",
    }
}

/// Asks for an empty buffer: its address, its size, and the most records that it may take.
pub type BufferRequested = unsafe extern "C" fn(*mut *mut u8, *mut usize, *mut usize);
/// Returns a buffer: context, stream, address, size, and the bytes that hold records.
pub type BufferCompleted = unsafe extern "C" fn(*mut c_void, u32, *mut u8, usize, usize);
/// Gives the time that CUPTI converts the GPU's clock to.
pub type Timestamp = unsafe extern "C" fn() -> u64;
