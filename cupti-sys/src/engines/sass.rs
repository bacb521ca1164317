//! SASS metrics.

use std::ffi::{c_char, c_void};

mirror! {
    const PER_GPU: u8 = 0 as "CUPTI_SASS_METRICS_OUTPUT_GRANULARITY_GPU";

    struct Metric as "CUpti_SassMetrics_MetricDetails" {
        id: u64 as "metricId",
        name: *const c_char as "pMetricName",
        description: *const c_char as "pMetricDescription",
    }

    struct Config as "CUpti_SassMetrics_Config" {
        metric: u64 as "metricId",
        granularity: u8 as "outputGranularity",
    }

    struct Value as "CUpti_SassMetrics_InstanceValue" {
        metric: u64 as "metricId",
        value: u64 as "value",
    }

    struct Data as "CUpti_SassMetrics_Data" {
        size: usize as "structSize",
        private: usize as "pPriv",
        cubin: u32 as "cubinCrc",
        function_index: u32 as "functionIndex",
        function: *const c_char as "functionName",
        offset: u32 as "pcOffset",
        values: *mut Value as "pInstanceValues",
    }
}

parameters! {
    FindMetric as "CUpti_SassMetrics_GetProperties_Params" + "_STRUCT_SIZE" {
        chip: *const c_char as "pChipName",
        name: *const c_char as "pMetricName",
        metric: Metric as "metric",
    }
    Configure as "CUpti_SassMetricsSetConfig_Params" + "_STRUCT_SIZE" {
        count: usize as "numOfMetricConfig",
        configs: *mut Config as "pConfigs",
        device: u32 as "deviceIndex",
    }
    Unconfigure as "CUpti_SassMetricsUnsetConfig_Params" + "_STRUCT_SIZE" {
        device: u32 as "deviceIndex",
    }
    Enable as "CUpti_SassMetricsEnable_Params" + "_STRUCT_SIZE" {
        context: *mut c_void as "ctx",
        lazily: u8 as "enableLazyPatching",
    }
    Disable as "CUpti_SassMetricsDisable_Params" + "_STRUCT_SIZE" {
        context: *mut c_void as "ctx",
        dropped: usize as "numOfDroppedRecords",
    }
    Count as "CUpti_SassMetricsGetDataProperties_Params" + "_STRUCT_SIZE" {
        context: *mut c_void as "ctx",
        instructions: usize as "numOfPatchedInstructionRecords",
        values: usize as "numOfInstances",
    }
    Flush as "CUpti_SassMetricsFlushData_Params" + "_STRUCT_SIZE" without *mut Data {
        context: *mut c_void as "ctx",
        instructions: usize as "numOfPatchedInstructionRecords",
        values: usize as "numOfInstances",
        data: *mut Data as "pMetricsData",
    }
}

functions! {
    /// The functions of SASS metrics.
    pub struct Sass;
    required {
        find_metric = "cuptiSassMetricsGetProperties"(*mut FindMetric);
        configure = "cuptiSassMetricsSetConfig"(*mut Configure);
        unconfigure = "cuptiSassMetricsUnsetConfig"(*mut Unconfigure);
        enable = "cuptiSassMetricsEnable"(*mut Enable);
        disable = "cuptiSassMetricsDisable"(*mut Disable);
        count = "cuptiSassMetricsGetDataProperties"(*mut Count);
        flush = "cuptiSassMetricsFlushData"(*mut Flush);
    }
    optional {}
}
