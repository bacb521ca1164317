/* The simulated libnvidia-ml. Every reading is a constant, plus the GPU's index where it says so. */
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <nvml.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "bridge.h"

#define GIB (1ull << 30)
#define MIG sim_setting("CUDA_SIM_MIG", 0)
#define MPS sim_setting("CUDA_SIM_MPS", 0)
enum { MPS_SERVER = 4999999, MIG_DEVICES = 3, MIG_SLOTS = 7, MOST_PROCESSES = 16 };

/* A handle is an index plus one. A MIG device's index counts from SIM_FIRST_MIG_INDEX. */
#define HANDLE(index) ((nvmlDevice_t)(uintptr_t)((index) + 1))
#define INDEX ((unsigned)(uintptr_t)device - 1)
#define IS_MIG_DEVICE (INDEX >= SIM_FIRST_MIG_INDEX)
#define IS_SPLIT (MIG && INDEX == 0)
#define MEMORY (IS_MIG_DEVICE ? SIM_MEMORY_BYTES / 2 : SIM_MEMORY_BYTES)
#define USED (IS_MIG_DEVICE ? GIB : 2 * GIB)

/* CUDA_SIM_NVML_REFUSE lists parts of function names, separated by commas. */
static bool refused(const char *function) {
    char list[256], *rest;
    snprintf(list, sizeof list, "%s", getenv("CUDA_SIM_NVML_REFUSE") ?: "");
    for (char *part = strtok_r(list, ",", &rest); part; part = strtok_r(NULL, ",", &rest))
        if (strstr(function, part)) return true;
    return false;
}

#define QUERY(name, signature, ...)                                                                \
    nvmlReturn_t name signature {                                                                  \
        if (refused(#name)) return NVML_ERROR_NOT_SUPPORTED;                                       \
        __VA_ARGS__;                                                                               \
        return NVML_SUCCESS;                                                                       \
    }

/* A query that a MIG device does not answer. */
#define METER(name, signature, ...)                                                                \
    QUERY(name, signature, if (IS_MIG_DEVICE) return NVML_ERROR_INVALID_ARGUMENT; __VA_ARGS__)

atomic_int nvmlSimUsers, nvmlSimIsOpening;

/* Only the first user's call is slow, and the others wait for it. */
nvmlReturn_t nvmlInit_v2(void) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    if (!sim_device_count()) return NVML_ERROR_DRIVER_NOT_LOADED;
    pthread_mutex_lock(&lock);
    if (nvmlSimUsers++ == 0) {
        nvmlSimIsOpening = true;
        sim_wait_until(sim_now() + sim_setting("CUDA_SIM_NVML_INIT_NS", 0));
        nvmlSimIsOpening = false;
    }
    pthread_mutex_unlock(&lock);
    return NVML_SUCCESS;
}
nvmlReturn_t nvmlInitWithFlags(unsigned flags) { return nvmlInit_v2(); }
nvmlReturn_t nvmlShutdown(void) {
    nvmlSimUsers--;
    return NVML_SUCCESS;
}
const char *nvmlErrorString(nvmlReturn_t error) {
    return error == NVML_ERROR_NOT_SUPPORTED ? "Not Supported" : "Error";
}

QUERY(nvmlSystemGetDriverVersion, (char *out, unsigned size), snprintf(out, size, "580.00.00"))
QUERY(nvmlSystemGetCudaDriverVersion, (int *out), *out = 13000)
QUERY(nvmlSystemGetCudaDriverVersion_v2, (int *out), *out = 13000)
QUERY(nvmlSystemGetProcessName, (unsigned pid, char *out, unsigned size),
      snprintf(out, size, pid == MPS_SERVER ? "/usr/bin/nvidia-cuda-mps-server" : "job"))
QUERY(nvmlDeviceGetCount_v2, (unsigned *out), *out = sim_device_count())
QUERY(nvmlDeviceGetHandleByIndex_v2, (unsigned index, nvmlDevice_t *out),
      if (index >= sim_device_count()) return NVML_ERROR_INVALID_ARGUMENT;
      *out = HANDLE(index))

QUERY(nvmlDeviceGetUUID, (nvmlDevice_t device, char *out, unsigned size),
      snprintf(out, size, "%s-51510000-0000-4000-8000-%012x", IS_MIG_DEVICE ? "MIG" : "GPU", INDEX))
QUERY(nvmlDeviceGetName, (nvmlDevice_t device, char *out, unsigned size),
      snprintf(out, size, IS_MIG_DEVICE ? SIM_MIG_MODEL : SIM_MODEL))
METER(nvmlDeviceGetCudaComputeCapability, (nvmlDevice_t device, int *major, int *minor), *major = 9,
      *minor = 0)
QUERY(nvmlDeviceGetMemoryInfo, (nvmlDevice_t device, nvmlMemory_t *out),
      *out = (nvmlMemory_t){MEMORY, MEMORY - USED, USED})
QUERY(nvmlDeviceGetMemoryInfo_v2, (nvmlDevice_t device, nvmlMemory_v2_t *out),
      *out = (nvmlMemory_v2_t){out->version, MEMORY, 0, MEMORY - USED, USED})

METER(nvmlDeviceGetUtilizationRates, (nvmlDevice_t device, nvmlUtilization_t *out),
      if (IS_SPLIT) return NVML_ERROR_NOT_SUPPORTED;
      *out = (nvmlUtilization_t){70 + INDEX, 30})
METER(nvmlDeviceGetPowerUsage, (nvmlDevice_t device, unsigned *milliwatts), *milliwatts = 250500)
METER(nvmlDeviceGetEnforcedPowerLimit, (nvmlDevice_t device, unsigned *milliwatts),
      *milliwatts = 700000)
METER(nvmlDeviceGetTotalEnergyConsumption, (nvmlDevice_t device, unsigned long long *millijoules),
      *millijoules = 9000500)
METER(nvmlDeviceGetTemperature, (nvmlDevice_t device, nvmlTemperatureSensors_t sensor, unsigned *out),
      *out = 61)
METER(nvmlDeviceGetClockInfo, (nvmlDevice_t device, nvmlClockType_t clock, unsigned *out),
      *out = clock == NVML_CLOCK_MEM ? 2600 : 1400)
METER(nvmlDeviceGetMaxClockInfo, (nvmlDevice_t device, nvmlClockType_t clock, unsigned *out),
      *out = clock == NVML_CLOCK_MEM ? 3200 : 1980)
METER(nvmlDeviceGetCurrentClocksEventReasons, (nvmlDevice_t device, unsigned long long *out),
      *out = sim_setting("CUDA_SIM_NVML_POLICY_LIMITS", 0)
                 ? nvmlClocksEventReasonBoardLimit | nvmlClocksEventReasonReliability
                 : nvmlClocksEventReasonSwPowerCap)
METER(nvmlDeviceGetTotalEccErrors,
      (nvmlDevice_t device, nvmlMemoryErrorType_t type, nvmlEccCounterType_t counter,
       unsigned long long *out),
      *out = type == NVML_MEMORY_ERROR_TYPE_UNCORRECTED ? 1 : 5)
METER(nvmlDeviceGetPcieThroughput,
      (nvmlDevice_t device, nvmlPcieUtilCounter_t counter, unsigned *kilobytes),
      *kilobytes = counter == NVML_PCIE_UTIL_RX_BYTES ? 2000 : 1000)

static void read_field(nvmlFieldValue_t *field) {
    bool sent = field->fieldId == NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX;
    bool known = sent || field->fieldId == NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX;
    field->nvmlReturn = known ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
    field->timestamp = sim_now() / 1000;
    field->valueType = NVML_VALUE_TYPE_UNSIGNED_LONG_LONG;
    field->value.ullVal = sent ? 3 : 4;
}

METER(nvmlDeviceGetFieldValues, (nvmlDevice_t device, int count, nvmlFieldValue_t *fields),
      while (count-- > 0) read_field(fields++))

/* MIG devices 0 and 1 are compute instances of GPU instance 1, and device 2 is GPU instance 2.
 * They are in every other slot. */
METER(nvmlDeviceGetMigMode, (nvmlDevice_t device, unsigned *current, unsigned *pending),
      *current = *pending = IS_SPLIT ? NVML_DEVICE_MIG_ENABLE : NVML_DEVICE_MIG_DISABLE)
METER(nvmlDeviceGetMaxMigDeviceCount, (nvmlDevice_t device, unsigned *out), *out = MIG_SLOTS)
METER(nvmlDeviceGetMigDeviceHandleByIndex, (nvmlDevice_t device, unsigned slot, nvmlDevice_t *out),
      if (!IS_SPLIT || slot % 2 || slot / 2 >= MIG_DEVICES) return NVML_ERROR_NOT_FOUND;
      *out = HANDLE(SIM_FIRST_MIG_INDEX + slot / 2))
QUERY(nvmlDeviceGetGpuInstanceId, (nvmlDevice_t device, unsigned *out),
      if (!IS_MIG_DEVICE) return NVML_ERROR_NOT_SUPPORTED;
      *out = 1 + (INDEX - SIM_FIRST_MIG_INDEX) / 2)

/* CUDA_SIM_NVML_PID lists the processes of the first GPU. PID@N is on its MIG device N. */
static unsigned listed(nvmlDevice_t device, unsigned pids[MOST_PROCESSES]) {
    char *list = getenv("CUDA_SIM_NVML_PID") ?: "";
    unsigned count = 0, pid;
    while (count < MOST_PROCESSES && (pid = strtoul(list, &list, 10))) {
        unsigned part = *list == '@' ? strtoul(list + 1, &list, 10) : 0;
        if (INDEX == 0 || INDEX == SIM_FIRST_MIG_INDEX + part) pids[count++] = pid;
    }
    return count;
}

/* Under MPS the listed processes are clients, for which their server stands in the other lists. */
static unsigned contexts(nvmlDevice_t device, unsigned pids[MOST_PROCESSES]) {
    unsigned count = listed(device, pids);
    if (!MPS || !count) return count;
    pids[0] = MPS_SERVER;
    return 1;
}

/* Each process is busy, but CUDA_SIM_NVML_IDLE_PID only in the past. */
METER(nvmlDeviceGetProcessUtilization,
      (nvmlDevice_t device, nvmlProcessUtilizationSample_t *out, unsigned *count,
       unsigned long long since),
      if (IS_SPLIT) return NVML_ERROR_NOT_SUPPORTED;
      unsigned pids[MOST_PROCESSES], room = *count, idle = sim_setting("CUDA_SIM_NVML_IDLE_PID", 0);
      if (!(*count = contexts(device, pids))) return NVML_ERROR_NOT_FOUND;
      if (*count > room) return NVML_ERROR_INSUFFICIENT_SIZE;
      for (unsigned i = 0; i < *count; i++) out[i] = (nvmlProcessUtilizationSample_t){
          pids[i], sim_now() / 1000, pids[i] == idle && since ? 0 : 35})

/* Each process holds a gibibyte. */
static nvmlReturn_t describe(unsigned *pids, unsigned found, unsigned *count, nvmlProcessInfo_t *out) {
    unsigned room = *count;
    if ((*count = found) > room) return NVML_ERROR_INSUFFICIENT_SIZE;
    for (unsigned i = 0; i < found; i++) out[i] = (nvmlProcessInfo_t){pids[i], GIB, -1, -1};
    return NVML_SUCCESS;
}

QUERY(nvmlDeviceGetComputeRunningProcesses_v3,
      (nvmlDevice_t device, unsigned *count, nvmlProcessInfo_t *out), unsigned pids[MOST_PROCESSES];
      return describe(pids, contexts(device, pids), count, out))
QUERY(nvmlDeviceGetMPSComputeRunningProcesses_v3,
      (nvmlDevice_t device, unsigned *count, nvmlProcessInfo_t *out), unsigned pids[MOST_PROCESSES];
      return describe(pids, MPS ? listed(device, pids) : 0, count, out))

/* GPM. A sample only remembers whose it is and when it was taken. */
struct nvmlGpmSample_st {
    unsigned gpu, gpu_instance;
    uint64_t time;
};

QUERY(nvmlGpmQueryDeviceSupport, (nvmlDevice_t device, nvmlGpmSupport_t *out),
      out->isSupportedDevice = 1)

/* A test may step the wall clock between two samples. */
static uint64_t steady_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ull + now.tv_nsec;
}

QUERY(nvmlGpmSampleAlloc, (nvmlGpmSample_t *out), *out = calloc(1, sizeof **out))
QUERY(nvmlGpmSampleFree, (nvmlGpmSample_t sample), free(sample))
METER(nvmlGpmSampleGet, (nvmlDevice_t device, nvmlGpmSample_t out),
      *out = (struct nvmlGpmSample_st){INDEX, 0, steady_now()})
METER(nvmlGpmMigSampleGet, (nvmlDevice_t device, unsigned instance, nvmlGpmSample_t out),
      if (!IS_SPLIT || instance < 1 || instance > 2) return NVML_ERROR_INVALID_ARGUMENT;
      *out = (struct nvmlGpmSample_st){INDEX, instance, steady_now()})

static double activity(unsigned metric, nvmlGpmSample_t sample) {
    switch (metric) {
    case NVML_GPM_METRIC_SM_UTIL: return 75 + sample->gpu;
    case NVML_GPM_METRIC_SM_OCCUPANCY: return 37.5;
    case NVML_GPM_METRIC_ANY_TENSOR_UTIL: return 50.0 / (1 << sample->gpu_instance);
    case NVML_GPM_METRIC_DRAM_BW_UTIL: return 25;
    default: return -1;
    }
}

nvmlReturn_t nvmlGpmMetricsGet(nvmlGpmMetricsGet_t *request) {
    nvmlGpmSample_t first = request->sample1, second = request->sample2;
    if (request->version != NVML_GPM_METRICS_GET_VERSION) return NVML_ERROR_INVALID_ARGUMENT;
    /* The real one may give wrong numbers for these. */
    if (first->gpu != second->gpu || first->gpu_instance != second->gpu_instance) abort();
    if (second->time <= first->time + 100000000) abort();
    for (unsigned i = 0; i < request->numMetrics; i++) {
        nvmlGpmMetric_t *metric = &request->metrics[i];
        metric->value = activity(metric->metricId, second);
        metric->nvmlReturn = metric->value < 0 ? NVML_ERROR_NOT_SUPPORTED : NVML_SUCCESS;
    }
    return NVML_SUCCESS;
}
