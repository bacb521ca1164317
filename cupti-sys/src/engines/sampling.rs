//! PC sampling, as it is from CUDA 12.4.

use std::ffi::{c_char, c_void};

mirror! {
    const PERIOD: u32 = 1 as "CUPTI_PC_SAMPLING_CONFIGURATION_ATTR_TYPE_SAMPLING_PERIOD";
    const SCRATCH_BYTES: u32 = 3 as "CUPTI_PC_SAMPLING_CONFIGURATION_ATTR_TYPE_SCRATCH_BUFFER_SIZE";
    const HARDWARE_BYTES: u32 = 4 as "CUPTI_PC_SAMPLING_CONFIGURATION_ATTR_TYPE_HARDWARE_BUFFER_SIZE";
    const MODE: u32 = 5 as "CUPTI_PC_SAMPLING_CONFIGURATION_ATTR_TYPE_COLLECTION_MODE";
    const START_STOP: u32 = 6 as "CUPTI_PC_SAMPLING_CONFIGURATION_ATTR_TYPE_ENABLE_START_STOP_CONTROL";
    const BUFFER: u32 = 8 as "CUPTI_PC_SAMPLING_CONFIGURATION_ATTR_TYPE_SAMPLING_DATA_BUFFER";
    const CONTINUOUS: u64 = 1 as "CUPTI_PC_SAMPLING_COLLECTION_MODE_CONTINUOUS";
    const NAME_BYTES: usize = 128 as "CUPTI_STALL_REASON_STRING_SIZE";

    struct Stall as "CUpti_PCSamplingStallReason" {
        reason: u32 as "pcSamplingStallReasonIndex",
        samples: u32 as "samples",
    }

    struct Pc as "CUpti_PCSamplingPCData" {
        size: usize as "size",
        cubin: u64 as "cubinCrc",
        offset: u64 as "pcOffset",
        function_index: u32 as "functionIndex",
        function: *const c_char as "functionName",
        stall_count: usize as "stallReasonCount",
        stalls: *mut Stall as "stallReason",
        correlation: u32 as "correlationId",
    }

    struct Data as "CUpti_PCSamplingData" {
        size: usize as "size",
        capacity: usize as "collectNumPcs",
        total_samples: u64 as "totalSamples",
        dropped_samples: u64 as "droppedSamples",
        count: usize as "totalNumPcs",
        remaining: usize as "remainingNumPcs",
        range: u64 as "rangeId",
        pcs: *mut Pc as "pPcData",
        driver_samples: u64 as "nonUsrKernelsTotalSamples",
        overflowed: u8 as "hardwareBufferFull",
    }

    struct Attribute as "CUpti_PCSamplingConfigurationInfo" {
        kind: u32 as "attributeType",
        status: u32 as "attributeStatus",
        value: [u64; 3] as "attributeData",
    }
}

parameters! {
    Enable as "CUpti_PCSamplingEnableParams" + "Size" { context: *mut c_void as "ctx", }
    Disable as "CUpti_PCSamplingDisableParams" + "Size" { context: *mut c_void as "ctx", }
    Start as "CUpti_PCSamplingStartParams" + "Size" { context: *mut c_void as "ctx", }
    Stop as "CUpti_PCSamplingStopParams" + "Size" { context: *mut c_void as "ctx", }
    Configure as "CUpti_PCSamplingConfigurationInfoParams" + "Size" {
        context: *mut c_void as "ctx",
        count: usize as "numAttributes",
        attributes: *mut Attribute as "pPCSamplingConfigurationInfo",
    }
    GetData as "CUpti_PCSamplingGetDataParams" + "Size" {
        context: *mut c_void as "ctx",
        data: *mut Data as "pcSamplingData",
    }
    CountReasons as "CUpti_PCSamplingGetNumStallReasonsParams" + "Size" {
        context: *mut c_void as "ctx",
        count: *mut usize as "numStallReasons",
    }
    GetReasons as "CUpti_PCSamplingGetStallReasonsParams" + "Size" {
        context: *mut c_void as "ctx",
        count: usize as "numStallReasons",
        indices: *mut u32 as "stallReasonIndex",
        names: *mut *mut c_char as "stallReasons",
    }
}

functions! {
    /// The functions of PC sampling.
    pub struct Sampling;
    required {
        enable = "cuptiPCSamplingEnable"(*mut Enable);
        disable = "cuptiPCSamplingDisable"(*mut Disable);
        start = "cuptiPCSamplingStart"(*mut Start);
        stop = "cuptiPCSamplingStop"(*mut Stop);
        configure = "cuptiPCSamplingSetConfigurationAttribute"(*mut Configure);
        get_data = "cuptiPCSamplingGetData"(*mut GetData);
        count_reasons = "cuptiPCSamplingGetNumStallReasons"(*mut CountReasons);
        get_reasons = "cuptiPCSamplingGetStallReasons"(*mut GetReasons);
    }
    optional {}
}
