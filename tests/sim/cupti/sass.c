/* SASS metrics. Each launch executes one load, with as many lanes as its block has threads. The
 * load could do with four sectors, and takes four for each block of the grid. */
#include "inside.h"

#if HAS_ENGINES
#include <cupti_sass_metrics.h>

enum { METRICS = 4, MAX_LAUNCHES = 4096 };
static const char *const metrics[METRICS] = {
    "smsp__sass_inst_executed",
    "smsp__sass_thread_inst_executed",
    "smsp__sass_sectors_mem_global",
    "smsp__sass_sectors_mem_global_ideal",
};

/* Once it was read, nothing is counted until it is enabled anew. */
static bool configured, enabled, was_read;
static struct {
    const char *name;
    uint64_t values[METRICS];
} launches[MAX_LAUNCHES];
static size_t launch_count;

void sim_patch(const struct sim_work *work) {
    if (enabled && !was_read && sim_serializes() && launch_count < MAX_LAUNCHES)
        launches[launch_count++] =
            (typeof(*launches)){work->name, {1, work->block[0], 4 * work->grid[0], 4}};
}

static CUptiResult find(const char *name, CUpti_SassMetrics_MetricDetails *details) {
    for (int id = 0; id < METRICS; id++)
        if (!strcmp(name, metrics[id])) return OK(details->metricId = 100 + id);
    return CUPTI_ERROR_INVALID_PARAMETER;
}

static CUptiResult flush(CUpti_SassMetricsFlushData_Params *p) {
    for (size_t i = 0; i < p->numOfPatchedInstructionRecords; i++) {
        CUpti_SassMetrics_Data *data = &p->pMetricsData[i];
        data->cubinCrc = sim_cubin;
        data->functionName = strdup(launches[i / METRICS].name);
        data->pcOffset = SIM_LOAD_PC;
        data->pInstanceValues->metricId = 100 + i % METRICS;
        data->pInstanceValues->value = launches[i / METRICS].values[i % METRICS];
    }
    return OK((launch_count = 0, was_read = true));
}

#define IF(condition, body) ((condition) ? (body) : CUPTI_ERROR_INVALID_OPERATION)

PROFILER_FUNCTION(cuptiSassMetricsGetProperties, CUpti_SassMetrics_GetProperties_Params,
                  find(p->pMetricName, &p->metric))
PROFILER_FUNCTION(cuptiSassMetricsSetConfig, CUpti_SassMetricsSetConfig_Params,
                  TAKE_COUNTERS() ?: IF(!configured, OK(configured = true)))
PROFILER_FUNCTION(cuptiSassMetricsUnsetConfig, CUpti_SassMetricsUnsetConfig_Params,
                  IF(configured && !enabled, OK(configured = false)))
PROFILER_FUNCTION(cuptiSassMetricsEnable, CUpti_SassMetricsEnable_Params,
                  IF(configured && !enabled, OK((enabled = true, was_read = false))))
PROFILER_FUNCTION(cuptiSassMetricsDisable, CUpti_SassMetricsDisable_Params,
                  IF(enabled, OK((enabled = false, launch_count = 0))))
PROFILER_FUNCTION(cuptiSassMetricsGetDataProperties, CUpti_SassMetricsGetDataProperties_Params,
                  IF(enabled, OK((p->numOfPatchedInstructionRecords = launch_count * METRICS,
                                  p->numOfInstances = 1))))
PROFILER_FUNCTION(cuptiSassMetricsFlushData, CUpti_SassMetricsFlushData_Params,
                  IF(enabled, flush(p)))
#endif
