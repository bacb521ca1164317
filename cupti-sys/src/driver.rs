//! The few driver functions that a CUPTI client needs, and the arguments that callbacks show.

use std::ffi::{c_char, c_void};

mirror! {
    const WARP_SIZE: u32 = 10 as "CU_DEVICE_ATTRIBUTE_WARP_SIZE";
    const SM_COUNT: u32 = 16 as "CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT";
    const THREADS_PER_SM: u32 = 39 as "CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR";
    const COMPUTE_MAJOR: u32 = 75 as "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR";
    const COMPUTE_MINOR: u32 = 76 as "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR";
    const SHARED_PER_SM: u32 = 81 as "CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR";
    const REGISTERS_PER_SM: u32 = 82 as "CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR";
    const BLOCKS_PER_SM: u32 = 106 as "CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR";
    const RESERVED_SHARED: u32 = 111 as "CU_DEVICE_ATTRIBUTE_RESERVED_SHARED_MEMORY_PER_BLOCK";
    const SUCCESS: u32 = 0 as "CUDA_SUCCESS";
    const NOT_READY: u32 = 600 as "CUDA_ERROR_NOT_READY";
    const INVALID_VALUE: u32 = 1 as "CUDA_ERROR_INVALID_VALUE";
    const ILLEGAL_STATE: u32 = 401 as "CUDA_ERROR_ILLEGAL_STATE";
    const CAPTURE_UNMATCHED: u32 = 903 as "CUDA_ERROR_STREAM_CAPTURE_UNMATCHED";
    const CAPTURE_WRONG_THREAD: u32 = 908 as "CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD";
    const EVENT_DISABLE_TIMING: u32 = 2 as "CU_EVENT_DISABLE_TIMING";
    const POINTER_MEMORY_TYPE: u32 = 2 as "CU_POINTER_ATTRIBUTE_MEMORY_TYPE";
    const NODE_TYPE_GRAPH: u32 = 4 as "CU_GRAPH_NODE_TYPE_GRAPH";

    struct AllocParams as "cuMemAlloc_v2_params" {
        address: *const u64 as "dptr",
        bytes: u64 as "bytesize",
    }

    struct PitchParams as "cuMemAllocPitch_v2_params" {
        address: *const u64 as "dptr",
        pitch: *const u64 as "pPitch",
        width: u64 as "WidthInBytes",
        height: u64 as "Height",
    }

    struct FreeParams as "cuMemFree_v2_params" {
        address: u64 as "dptr",
    }

    struct CopyParams as "cuMemcpy_params" {
        destination: u64 as "dst",
        source: u64 as "src",
        bytes: u64 as "ByteCount",
    }

    struct InstantiateParams as "cuGraphInstantiateWithFlags_params" {
        exec: *const usize as "phGraphExec",
    }

    struct UpdateParams as "cuGraphExecUpdate_v2_params" {
        exec: usize as "hGraphExec",
        graph: *mut c_void as "hGraph",
    }

    struct ChildParams as "cuGraphExecChildGraphNodeSetParams_params" {
        exec: usize as "hGraphExec",
        node: *mut c_void as "hNode",
        graph: *mut c_void as "childGraph",
    }

    struct NodeParams as "cuGraphExecNodeSetParams_params" {
        exec: usize as "hGraphExec",
        node: *mut c_void as "hNode",
        contents: *const NodeContents as "nodeParams",
    }

    struct NodeContents as "CUgraphNodeParams" {
        node_type: u32 as "type",
        reserved: [u32; 3] as "reserved0",
        child: *mut c_void as "graph.graph",
    }

    struct ExecParams as "cuGraphExecDestroy_params" {
        exec: usize as "hGraphExec",
    }
}

functions! {
    /// Functions of `libcuda`. None of them makes a context.
    pub struct Driver;
    required {
        get_version = "cuDriverGetVersion"(*mut u32);
        device_count = "cuDeviceGetCount"(*mut i32);
    }
    optional {
        device = "cuDeviceGet"(*mut i32, i32);
        device_uuid = "cuDeviceGetUuid"(*mut [u8; 16], i32);
        device_uuid_v2 = "cuDeviceGetUuid_v2"(*mut [u8; 16], i32);
        device_name = "cuDeviceGetName"(*mut c_char, i32, i32);
        device_memory = "cuDeviceTotalMem_v2"(*mut u64, i32);
        device_attribute = "cuDeviceGetAttribute"(*mut u32, u32, i32);
        pointer_attributes = "cuPointerGetAttributes"(u32, *const u32, *const *mut c_void, u64);
        graph_nodes = "cuGraphGetNodes"(*mut c_void, *mut *mut c_void, *mut usize);
        node_type = "cuGraphNodeGetType"(*mut c_void, *mut u32);
        child_graph = "cuGraphChildGraphNodeGetGraph"(*mut c_void, *mut *mut c_void);
    }
}

functions! {
    /// Functions of `libcuda` that tell whether a context has work, without waiting for it. The last
    /// came with CUDA 12.5.
    pub struct Events;
    required {
        device = "cuDeviceGet"(*mut i32, i32);
        primary_state = "cuDevicePrimaryCtxGetState"(i32, *mut u32, *mut i32);
        retain_primary = "cuDevicePrimaryCtxRetain"(*mut *mut c_void, i32);
        release_primary = "cuDevicePrimaryCtxRelease_v2"(i32);
        push = "cuCtxPushCurrent_v2"(*mut c_void);
        pop = "cuCtxPopCurrent_v2"(*mut *mut c_void);
        create = "cuEventCreate"(*mut *mut c_void, u32);
        query = "cuEventQuery"(*mut c_void);
        destroy = "cuEventDestroy_v2"(*mut c_void);
        record_context = "cuCtxRecordEvent"(*mut c_void, *mut c_void);
    }
    optional {}
}
