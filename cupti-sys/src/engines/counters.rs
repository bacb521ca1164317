//! The range profiler, and the host functions that know its metrics.

use std::ffi::{c_char, c_void};

mirror! {
    const RANGE_PROFILER: u32 = 0 as "CUPTI_PROFILER_TYPE_RANGE_PROFILER";
    const METRIC_TYPES: u32 = 3 as "CUPTI_METRIC_TYPE__COUNT";
    const RANGE_PER_KERNEL: u32 = 1 as "CUPTI_AutoRange";
    const KERNEL_REPLAY: u32 = 2 as "CUPTI_KernelReplay";
}

parameters! {
    Availability as "CUpti_Profiler_GetCounterAvailability_Params" + "_STRUCT_SIZE" {
        context: *mut c_void as "ctx",
        size: usize as "counterAvailabilityImageSize",
        image: *mut u8 as "pCounterAvailabilityImage",
    }
    OpenHost as "CUpti_Profiler_Host_Initialize_Params" + "_STRUCT_SIZE" {
        kind: u32 as "profilerType",
        chip: *const c_char as "pChipName",
        availability: *const u8 as "pCounterAvailabilityImage",
        host: *mut c_void as "pHostObject",
    }
    CloseHost as "CUpti_Profiler_Host_Deinitialize_Params" + "_STRUCT_SIZE" {
        host: *mut c_void as "pHostObject",
    }
    BaseMetrics as "CUpti_Profiler_Host_GetBaseMetrics_Params" + "_STRUCT_SIZE" {
        host: *mut c_void as "pHostObject",
        kind: u32 as "metricType",
        names: *const *const c_char as "ppMetricNames",
        count: usize as "numMetrics",
    }
    SubMetrics as "CUpti_Profiler_Host_GetSubMetrics_Params" + "_STRUCT_SIZE" {
        host: *mut c_void as "pHostObject",
        kind: u32 as "metricType",
        base: *const c_char as "pMetricName",
        count: usize as "numOfSubmetrics",
        names: *const *const c_char as "ppSubMetrics",
    }
    AddMetrics as "CUpti_Profiler_Host_ConfigAddMetrics_Params" + "_STRUCT_SIZE" {
        host: *mut c_void as "pHostObject",
        names: *const *const c_char as "ppMetricNames",
        count: usize as "numMetrics",
    }
    ConfigSize as "CUpti_Profiler_Host_GetConfigImageSize_Params" + "_STRUCT_SIZE" {
        host: *mut c_void as "pHostObject",
        size: usize as "configImageSize",
    }
    GetConfig as "CUpti_Profiler_Host_GetConfigImage_Params" + "_STRUCT_SIZE" {
        host: *mut c_void as "pHostObject",
        size: usize as "configImageSize",
        config: *mut u8 as "pConfigImage",
    }
    Evaluate as "CUpti_Profiler_Host_EvaluateToGpuValues_Params" + "_STRUCT_SIZE" {
        host: *mut c_void as "pHostObject",
        data: *const u8 as "pCounterDataImage",
        size: usize as "counterDataImageSize",
        range: usize as "rangeIndex",
        names: *const *const c_char as "ppMetricNames",
        count: usize as "numMetrics",
        values: *mut f64 as "pMetricValues",
    }
    Enable as "CUpti_RangeProfiler_Enable_Params" + "_STRUCT_SIZE" {
        context: *mut c_void as "ctx",
        profiler: *mut c_void as "pRangeProfilerObject",
    }
    Disable as "CUpti_RangeProfiler_Disable_Params" + "_STRUCT_SIZE" {
        profiler: *mut c_void as "pRangeProfilerObject",
    }
    DataSize as "CUpti_RangeProfiler_GetCounterDataSize_Params" + "_STRUCT_SIZE" {
        profiler: *mut c_void as "pRangeProfilerObject",
        names: *const *const c_char as "pMetricNames",
        count: usize as "numMetrics",
        ranges: usize as "maxNumOfRanges",
        nodes: u32 as "maxNumRangeTreeNodes",
        size: usize as "counterDataSize",
    }
    ClearData as "CUpti_RangeProfiler_CounterDataImage_Initialize_Params" + "_STRUCT_SIZE" {
        profiler: *mut c_void as "pRangeProfilerObject",
        size: usize as "counterDataSize",
        data: *mut u8 as "pCounterData",
    }
    Configure as "CUpti_RangeProfiler_SetConfig_Params" + "_STRUCT_SIZE" {
        profiler: *mut c_void as "pRangeProfilerObject",
        config_size: usize as "configSize",
        config: *const u8 as "pConfig",
        data_size: usize as "counterDataImageSize",
        data: *mut u8 as "pCounterDataImage",
        range: u32 as "range",
        replay: u32 as "replayMode",
        ranges: usize as "maxRangesPerPass",
        levels: u16 as "numNestingLevels",
        first_level: u16 as "minNestingLevel",
        pass: usize as "passIndex",
        target_level: u16 as "targetNestingLevel",
    }
    Start as "CUpti_RangeProfiler_Start_Params" + "_STRUCT_SIZE" {
        profiler: *mut c_void as "pRangeProfilerObject",
    }
    Stop as "CUpti_RangeProfiler_Stop_Params" + "_STRUCT_SIZE" {
        profiler: *mut c_void as "pRangeProfilerObject",
        pass: usize as "passIndex",
        target_level: usize as "targetNestingLevel",
        is_complete: u8 as "isAllPassSubmitted",
    }
    Decode as "CUpti_RangeProfiler_DecodeData_Params" + "_STRUCT_SIZE" {
        profiler: *mut c_void as "pRangeProfilerObject",
        dropped: usize as "numOfRangeDropped",
    }
    CountRanges as "CUpti_RangeProfiler_GetCounterDataInfo_Params" + "_STRUCT_SIZE" {
        data: *const u8 as "pCounterDataImage",
        size: usize as "counterDataImageSize",
        count: usize as "numTotalRanges",
    }
}

functions! {
    /// The functions of the range profiler.
    pub struct Counters;
    required {
        availability = "cuptiProfilerGetCounterAvailability"(*mut Availability);
        open_host = "cuptiProfilerHostInitialize"(*mut OpenHost);
        close_host = "cuptiProfilerHostDeinitialize"(*mut CloseHost);
        base_metrics = "cuptiProfilerHostGetBaseMetrics"(*mut BaseMetrics);
        sub_metrics = "cuptiProfilerHostGetSubMetrics"(*mut SubMetrics);
        add_metrics = "cuptiProfilerHostConfigAddMetrics"(*mut AddMetrics);
        config_size = "cuptiProfilerHostGetConfigImageSize"(*mut ConfigSize);
        get_config = "cuptiProfilerHostGetConfigImage"(*mut GetConfig);
        evaluate = "cuptiProfilerHostEvaluateToGpuValues"(*mut Evaluate);
        enable = "cuptiRangeProfilerEnable"(*mut Enable);
        disable = "cuptiRangeProfilerDisable"(*mut Disable);
        data_size = "cuptiRangeProfilerGetCounterDataSize"(*mut DataSize);
        clear_data = "cuptiRangeProfilerCounterDataImageInitialize"(*mut ClearData);
        configure = "cuptiRangeProfilerSetConfig"(*mut Configure);
        start = "cuptiRangeProfilerStart"(*mut Start);
        stop = "cuptiRangeProfilerStop"(*mut Stop);
        decode = "cuptiRangeProfilerDecodeData"(*mut Decode);
        count_ranges = "cuptiRangeProfilerGetCounterDataInfo"(*mut CountRanges);
    }
    optional {}
}
