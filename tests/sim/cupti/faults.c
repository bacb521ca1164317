/* The call log, injected failures, and the functions that only answer a question. */
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <unistd.h>

#include "profiler.h"

struct sim_faults sim_faults;

static const char *log_path, *stuck;
static char failing[128];
static long fail_from = 1;

static const char *text_setting(const char *variable) {
    const char *text = getenv(variable);
    return text ? strdup(text) : NULL;
}

static void log_line(const char *text) {
    int file = log_path ? open(log_path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666) : -1;
    if (file < 0) return;
    dprintf(file, "%d %s\n", getpid(), text);
    close(file);
}

__attribute__((constructor)) static void read_settings(void) {
    sim_faults = (struct sim_faults){
        .too_old = sim_setting("CUDA_SIM_CUPTI_TOO_OLD", 0),
        .records_first = sim_setting("CUDA_SIM_RECORDS_FIRST", 0),
        .bad_symbol_name = sim_setting("CUDA_SIM_BAD_SYMBOL_NAME", 0),
        .tracing_ns = sim_setting("CUDA_SIM_TRACING_NS", 0),
        .zero_times = text_setting("CUDA_SIM_ZERO_TIMES"),
        .reversed_times = text_setting("CUDA_SIM_REVERSED_TIMES"),
        .early_start = text_setting("CUDA_SIM_EARLY_START"),
        .drop = text_setting("CUDA_SIM_DROP"),
    };
    log_path = text_setting("CUDA_SIM_LOG");
    stuck = text_setting("CUDA_SIM_STUCK");
    const char *fail = getenv("CUDA_SIM_FAIL");
    if (fail) sscanf(fail, "%127[^:]:%ld", failing, &fail_from);
    log_line("loaded");
}

void sim_misuse(const char *what) {
    fprintf(stderr, "simulated CUPTI: %s\n", what);
    abort();
}

CUptiResult sim_called(const char *function, bool log) {
    static atomic_long calls;
    if (log) log_line(function);
    while (stuck && !strcmp(function, stuck)) sched_yield();
    if (sim_driver && sim_driver->initializing_elsewhere())
        sim_misuse("called while another thread runs cuInit");
    bool fails = *failing && !strcmp(function, failing) && ++calls >= fail_from;
    return fails ? CUPTI_ERROR_UNKNOWN : CUPTI_SUCCESS;
}

uint32_t sim_version(void) { return sim_setting("CUDA_SIM_CUPTI_VERSION", CUPTI_API_VERSION); }

CUptiResult cuptiGetVersion(uint32_t *version) {
    CALLED();
    return OK(*version = sim_version());
}

CUptiResult cuptiGetResultString(CUptiResult result, const char **text) {
    CALLED();
    switch (result) {
#define CASE(code)                                                                                 \
    case code:                                                                                     \
        return OK(*text = #code);
        CASE(CUPTI_SUCCESS)
        CASE(CUPTI_ERROR_INVALID_PARAMETER)
        CASE(CUPTI_ERROR_INVALID_DEVICE)
        CASE(CUPTI_ERROR_INVALID_KIND)
        CASE(CUPTI_ERROR_INVALID_OPERATION)
        CASE(CUPTI_ERROR_MAX_LIMIT_REACHED)
        CASE(CUPTI_ERROR_NOT_INITIALIZED)
        CASE(CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED)
        CASE(CUPTI_ERROR_UNKNOWN)
    default:
        return CUPTI_ERROR_INVALID_PARAMETER;
    }
}

#define ID_OF(handle, out)                                                                         \
    ((handle) ? OK(*(out) = ((struct sim_handle *)(handle))->id) : CUPTI_ERROR_INVALID_PARAMETER)

CUptiResult cuptiGetGraphNodeId(CUgraphNode node, uint64_t *id) {
    CALLED_OFTEN();
    return ID_OF(node, id);
}

CUptiResult cuptiGetGraphId(CUgraph graph, uint32_t *id) {
    CALLED_OFTEN();
    return ID_OF(graph, id);
}

CUptiResult cuptiGetGraphExecId(CUgraphExec exec, uint32_t *id) {
    CALLED_OFTEN();
    return ID_OF(exec, id);
}

CUptiResult cuptiGetContextId(CUcontext context, uint32_t *id) {
    CALLED_OFTEN();
    return ID_OF(context, id);
}

static CUptiResult stream_id(CUcontext context, CUstream stream, bool per_thread, uint32_t *id) {
    TRY(sim_attach());
    struct sim_handle *handle = sim_driver->stream(context, stream, per_thread);
    return ID_OF(handle, id);
}

CUptiResult cuptiGetStreamIdEx(CUcontext context, CUstream stream, uint8_t per_thread,
                               uint32_t *id) {
    CALLED_OFTEN();
    return stream_id(context, stream, per_thread, id);
}

CUptiResult cuptiGetStreamId(CUcontext context, CUstream stream, uint32_t *id) {
    CALLED_OFTEN();
    return stream_id(context, stream, false, id);
}

CUptiResult cuptiGetDeviceId(CUcontext context, uint32_t *id) {
    CALLED_OFTEN();
    TRY(sim_attach());
    struct sim_handle *handle = context ? (struct sim_handle *)context : sim_driver->context();
    return handle ? OK(*id = handle->device) : CUPTI_ERROR_INVALID_PARAMETER;
}
