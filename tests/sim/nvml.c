/* The simulated libnvidia-ml. Every reading is a constant, plus the GPU's index where it says so.
 *
 * NVML's types are spelt out here, because its header does not come with the runtime's. */
#include <stdio.h>
#include <string.h>

#include "bridge.h"

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6 };
enum { INSUFFICIENT_SIZE = 7, NO_DRIVER = 9 };
enum { CLOCK_MEMORY = 2, THROTTLE_POWER_CAP = 4, VALUE_U64 = 3 };
enum { FIELD_NVLINK_TX_KIB = 138, FIELD_NVLINK_RX_KIB = 139 };

/* A handle is the GPU's index plus one. */
typedef uintptr_t Device;
#define INDEX (device - 1)
#define GIB (1ull << 30)

struct utilization {
    unsigned gpu, memory;
};
struct memory {
    uint64_t total, free, used;
};
struct memory_v2 {
    unsigned version;
    uint64_t total, reserved, free, used;
};
struct process {
    unsigned pid;
    uint64_t used;
    unsigned gpu_instance, compute_instance;
};
struct sample {
    unsigned pid;
    uint64_t time;
    unsigned sm, memory, encoder, decoder;
};
struct field {
    unsigned id, scope;
    int64_t timestamp, latency;
    int type, status;
    uint64_t value;
};

/* CUDA_SIM_NVML_REFUSE lists parts of function names, separated by commas. */
static bool refused(const char *function) {
    char list[256], *rest;
    snprintf(list, sizeof list, "%s", getenv("CUDA_SIM_NVML_REFUSE") ?: "");
    for (char *part = strtok_r(list, ",", &rest); part; part = strtok_r(NULL, ",", &rest))
        if (strstr(function, part)) return true;
    return false;
}

#define QUERY(name, signature, ...)                                                                \
    int name signature {                                                                           \
        if (refused(#name)) return NOT_SUPPORTED;                                                  \
        __VA_ARGS__;                                                                               \
        return SUCCESS;                                                                            \
    }

int nvmlInit_v2(void) { return sim_device_count() ? SUCCESS : NO_DRIVER; }
int nvmlInitWithFlags(unsigned flags) { return nvmlInit_v2(); }
int nvmlShutdown(void) { return SUCCESS; }
const char *nvmlErrorString(int error) { return error == NOT_SUPPORTED ? "Not Supported" : "Error"; }

QUERY(nvmlSystemGetDriverVersion, (char *out, unsigned size), snprintf(out, size, "580.00.00"))
QUERY(nvmlSystemGetCudaDriverVersion, (int *out), *out = 13000)
QUERY(nvmlSystemGetCudaDriverVersion_v2, (int *out), *out = 13000)
QUERY(nvmlDeviceGetCount_v2, (unsigned *out), *out = sim_device_count())
QUERY(nvmlDeviceGetHandleByIndex_v2, (unsigned index, Device *out),
      if (index >= sim_device_count()) return INVALID_ARGUMENT;
      *out = index + 1)

QUERY(nvmlDeviceGetUUID, (Device device, char *out, unsigned size),
      snprintf(out, size, "GPU-51510000-0000-4000-8000-%012x", (unsigned)INDEX))
QUERY(nvmlDeviceGetName, (Device device, char *out, unsigned size), snprintf(out, size, SIM_MODEL))
QUERY(nvmlDeviceGetCudaComputeCapability, (Device device, int *major, int *minor), *major = 9,
      *minor = 0)

QUERY(nvmlDeviceGetUtilizationRates, (Device device, struct utilization *out),
      *out = (struct utilization){70 + INDEX, 30})
QUERY(nvmlDeviceGetMemoryInfo, (Device device, struct memory *out),
      *out = (struct memory){SIM_MEMORY_BYTES, SIM_MEMORY_BYTES - 2 * GIB, 2 * GIB})
QUERY(nvmlDeviceGetMemoryInfo_v2, (Device device, struct memory_v2 *out),
      *out = (struct memory_v2){out->version, SIM_MEMORY_BYTES, 0, SIM_MEMORY_BYTES - 2 * GIB, 2 * GIB})
QUERY(nvmlDeviceGetPowerUsage, (Device device, unsigned *milliwatts), *milliwatts = 250500)
QUERY(nvmlDeviceGetEnforcedPowerLimit, (Device device, unsigned *milliwatts), *milliwatts = 700000)
QUERY(nvmlDeviceGetTotalEnergyConsumption, (Device device, uint64_t *millijoules),
      *millijoules = 9000500)
QUERY(nvmlDeviceGetTemperature, (Device device, int sensor, unsigned *out), *out = 61)
QUERY(nvmlDeviceGetClockInfo, (Device device, int clock, unsigned *out),
      *out = clock == CLOCK_MEMORY ? 2600 : 1400)
QUERY(nvmlDeviceGetMaxClockInfo, (Device device, int clock, unsigned *out),
      *out = clock == CLOCK_MEMORY ? 3200 : 1980)
QUERY(nvmlDeviceGetCurrentClocksThrottleReasons, (Device device, uint64_t *out),
      *out = THROTTLE_POWER_CAP)
QUERY(nvmlDeviceGetCurrentClocksEventReasons, (Device device, uint64_t *out),
      *out = THROTTLE_POWER_CAP)
QUERY(nvmlDeviceGetTotalEccErrors, (Device device, int uncorrected, int counter, uint64_t *out),
      *out = uncorrected ? 1 : 5)
QUERY(nvmlDeviceGetPcieThroughput, (Device device, int received, unsigned *kilobytes),
      *kilobytes = received ? 2000 : 1000)

static void read_field(struct field *field) {
    bool known = field->id == FIELD_NVLINK_TX_KIB || field->id == FIELD_NVLINK_RX_KIB;
    field->status = known ? SUCCESS : NOT_SUPPORTED;
    field->timestamp = sim_now() / 1000;
    field->type = VALUE_U64;
    field->value = field->id == FIELD_NVLINK_TX_KIB ? 3 : 4;
}

QUERY(nvmlDeviceGetFieldValues, (Device device, int count, struct field *fields),
      while (count-- > 0) read_field(fields++))

/* Each process that CUDA_SIM_NVML_PID lists is busy, but CUDA_SIM_NVML_IDLE_PID only in the past. */
int nvmlDeviceGetProcessUtilization(Device device, struct sample *out, unsigned *count, uint64_t since) {
    if (refused(__func__)) return NOT_SUPPORTED;
    char *list = INDEX ? "" : getenv("CUDA_SIM_NVML_PID") ?: "";
    unsigned room = *count, idle = atoi(getenv("CUDA_SIM_NVML_IDLE_PID") ?: "0"), pid;
    for (*count = 0; (pid = strtoul(list, &list, 10)); ++*count)
        if (*count < room)
            out[*count] = (struct sample){pid, sim_now() / 1000, pid == idle && since ? 0 : 35};
    return !*count ? NOT_FOUND : *count > room ? INSUFFICIENT_SIZE : SUCCESS;
}

/* Each process that CUDA_SIM_NVML_PID lists holds a gibibyte on the first GPU. */
int nvmlDeviceGetComputeRunningProcesses_v3(Device device, unsigned *count, struct process *out) {
    if (refused(__func__)) return NOT_SUPPORTED;
    char *list = INDEX ? "" : getenv("CUDA_SIM_NVML_PID") ?: "";
    unsigned room = *count, pid;
    for (*count = 0; (pid = strtoul(list, &list, 10)); ++*count)
        if (*count < room) out[*count] = (struct process){pid, GIB, -1, -1};
    return *count > room ? INSUFFICIENT_SIZE : SUCCESS;
}
