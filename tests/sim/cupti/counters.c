/* The range profiler, for one launch at a time. A launch's duration is its own, a `.sum` is a
 * thousand times that, and any other metric is 75. */
#include "inside.h"

#if HAS_ENGINES
#include <cupti_profiler_host.h>
#include <cupti_range_profiler.h>

#define COUNT(array) (sizeof array / sizeof *array)
static const char *bases[] = {
    "gpu__time_duration", "dram__bytes_read",  "dram__bytes_write",
    "dram__throughput",   "sm__throughput",    "sm__warps_active",
    "sm__cycles_active",  "lts__t_sector_hit_rate", "l1tex__t_sector_hit_rate",
    "sm__pipe_tensor_cycles_active",
};
static const char *endings[] = {".sum", ".pct", ".avg.pct_of_peak_sustained_active",
                                ".avg.pct_of_peak_sustained_elapsed"};

/* Like the real one, a host that has refused a metric refuses all. */
struct CUpti_Profiler_Host_Object {
    bool spoiled;
};

/* The counter data image. */
struct image {
    uint64_t launches, duration;
};

static bool enabled, started;
static struct image *image, taken;

bool sim_replay_kernel(const struct sim_work *work) {
    if (started) taken = (struct image){taken.launches + 1, work->duration};
    return started;
}

static bool exists(const char *name) {
    for (size_t base = 0; base < COUNT(bases); base++) {
        size_t length = strlen(bases[base]);
        for (size_t ending = 0; ending < COUNT(endings); ending++)
            if (!strncmp(name, bases[base], length) && !strcmp(name + length, endings[ending]))
                return true;
    }
    return false;
}

static CUptiResult add(CUpti_Profiler_Host_ConfigAddMetrics_Params *p) {
    for (size_t i = 0; i < p->numMetrics; i++)
        p->pHostObject->spoiled |= !exists(p->ppMetricNames[i]);
    return p->pHostObject->spoiled ? CUPTI_ERROR_INVALID_PARAMETER : CUPTI_SUCCESS;
}

static CUptiResult evaluate(CUpti_Profiler_Host_EvaluateToGpuValues_Params *p) {
    double duration = ((const struct image *)p->pCounterDataImage)->duration;
    for (size_t i = 0; i < p->numMetrics; i++) {
        const char *name = p->ppMetricNames[i];
        p->pMetricValues[i] = strstr(name, "duration") ? duration
                              : strstr(name, ".sum")   ? 1000 * duration
                                                       : 75;
    }
    return CUPTI_SUCCESS;
}

#define IF(condition, body) ((condition) ? (body) : CUPTI_ERROR_INVALID_OPERATION)
#define HOST(name, body)                                                                           \
    PROFILER_FUNCTION(cuptiProfilerHost##name, CUpti_Profiler_Host_##name##_Params, body)
#define RANGE(name, body)                                                                          \
    PROFILER_FUNCTION(cuptiRangeProfiler##name, CUpti_RangeProfiler_##name##_Params, body)

PROFILER_FUNCTION(cuptiProfilerGetCounterAvailability, CUpti_Profiler_GetCounterAvailability_Params,
                  TAKE_COUNTERS() ?: OK(p->counterAvailabilityImageSize = 8))
HOST(Initialize, OK(p->pHostObject = calloc(1, sizeof *p->pHostObject)))
HOST(Deinitialize, OK(free(p->pHostObject)))
HOST(GetBaseMetrics,
     IF(!p->pHostObject->spoiled,
        OK((p->ppMetricNames = bases, p->numMetrics = p->metricType ? 0 : COUNT(bases)))))
HOST(GetSubMetrics, OK((p->ppSubMetrics = endings, p->numOfSubmetrics = COUNT(endings))))
HOST(ConfigAddMetrics, add(p))
HOST(GetConfigImageSize, OK(p->configImageSize = 8))
HOST(GetConfigImage, OK(memset(p->pConfigImage, 1, 8)))
HOST(EvaluateToGpuValues, evaluate(p))

RANGE(Enable, IF(!enabled, OK((enabled = true, p->pRangeProfilerObject = (void *)&enabled))))
RANGE(Disable, IF(enabled, OK(enabled = started = false)))
RANGE(GetCounterDataSize, OK(p->counterDataSize = sizeof *image))
RANGE(SetConfig, IF(enabled && !started, OK(image = (struct image *)p->pCounterDataImage)))
RANGE(Start, IF(image && !started, OK((started = true, taken = (struct image){0}))))
RANGE(Stop, IF(started, OK((started = false, p->isAllPassSubmitted = 1))))
RANGE(DecodeData, IF(image && !started, OK(*image = taken)))
RANGE(GetCounterDataInfo,
      OK(p->numTotalRanges = ((const struct image *)p->pCounterDataImage)->launches))
PROFILER_FUNCTION(cuptiRangeProfilerCounterDataImageInitialize,
                  CUpti_RangeProfiler_CounterDataImage_Initialize_Params,
                  OK(memset(p->pCounterData, 0, p->counterDataSize)))
#endif
