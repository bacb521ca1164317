//! What all the engines need of CUPTI and the driver.

use std::ffi::{c_char, c_void};

mirror! {
    const MODULE_LOADED: u32 = 6 as "CUPTI_CBID_RESOURCE_MODULE_LOADED";
    const MODULE_USED: u32 = 8 as "CUPTI_CBID_RESOURCE_MODULE_PROFILED";
    const LAUNCH: u32 = 307 as "CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel";
    const LAUNCH_PTSZ: u32 = 442 as "CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel_ptsz";
    const COOPERATIVE: u32 = 477 as "CUPTI_DRIVER_TRACE_CBID_cuLaunchCooperativeKernel";
    const COOPERATIVE_PTSZ: u32 = 478 as "CUPTI_DRIVER_TRACE_CBID_cuLaunchCooperativeKernel_ptsz";
    const LAUNCH_EX: u32 = 652 as "CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx";
    const LAUNCH_EX_PTSZ: u32 = 653 as "CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx_ptsz";
    const GRAPH_LAUNCH: u32 = 514 as "CUPTI_DRIVER_TRACE_CBID_cuGraphLaunch";
    const GRAPH_LAUNCH_PTSZ: u32 = 515 as "CUPTI_DRIVER_TRACE_CBID_cuGraphLaunch_ptsz";
    const INVALID_OPERATION: u32 = 7 as "CUPTI_ERROR_INVALID_OPERATION";
    const OUT_OF_MEMORY: u32 = 8 as "CUPTI_ERROR_OUT_OF_MEMORY";
    const HARDWARE_BUSY: u32 = 26 as "CUPTI_ERROR_HARDWARE_BUSY";
    const NOT_SUPPORTED: u32 = 27 as "CUPTI_ERROR_NOT_SUPPORTED";
    const VIRTUAL_GPU: u32 = 33 as "CUPTI_ERROR_VIRTUALIZED_DEVICE_NOT_SUPPORTED";
    const VIRTUAL_GPU_PRIVILEGES: u32 = 40 as "CUPTI_ERROR_VIRTUALIZED_DEVICE_INSUFFICIENT_PRIVILEGES";
    const UNKNOWN_CHIP: u32 = 46 as "CUPTI_ERROR_INVALID_CHIP_NAME";

    struct Module as "CUpti_ModuleResourceData" {
        id: u32 as "moduleId",
        size: usize as "cubinSize",
        cubin: *const u8 as "pCubin",
    }

    struct Checksum as "CUpti_GetCubinCrcParams" {
        size: usize as "size",
        cubin_size: usize as "cubinSize",
        cubin: *const u8 as "cubin",
        checksum: u64 as "cubinCrc",
    }

    struct LaunchParams as "cuLaunchKernel_params" {
        function: *mut c_void as "f",
    }

    struct LaunchExParams as "cuLaunchKernelEx_params" {
        config: *const c_void as "config",
        function: *mut c_void as "f",
    }
}

parameters! {
    Initialize as "CUpti_Profiler_Initialize_Params" + "_STRUCT_SIZE" {}
    ChipName as "CUpti_Device_GetChipName_Params" + "_STRUCT_SIZE" {
        device: usize as "deviceIndex",
        name: *const c_char as "pChipName",
    }
}

functions! {
    /// Functions of CUPTI that every engine uses.
    pub struct Common;
    required {
        device_id = "cuptiGetDeviceId"(*mut c_void, *mut u32);
        checksum = "cuptiGetCubinCrc"(*mut Checksum);
        initialize = "cuptiProfilerInitialize"(*mut Initialize);
        chip_name = "cuptiDeviceGetChipName"(*mut ChipName);
    }
    optional {}
}

functions! {
    /// Functions of `libcuda` that engines use.
    pub struct Contexts;
    required {
        push = "cuCtxPushCurrent_v2"(*mut c_void);
        pop = "cuCtxPopCurrent_v2"(*mut *mut c_void);
        synchronize = "cuCtxSynchronize"();
    }
    optional {
        function_name = "cuFuncGetName"(*mut *const c_char, *mut c_void);
        kernel_name = "cuKernelGetName"(*mut *const c_char, *mut c_void);
    }
}
