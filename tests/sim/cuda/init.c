/* cuInit, injection, and the path from a driver call to CUPTI. */
#include <dlfcn.h>
#include <stdio.h>

#include "driver.h"

pthread_mutex_t sim_lock = PTHREAD_MUTEX_INITIALIZER;
int sim_visible_count;
atomic_int sim_captures;
_Atomic uint64_t sim_idle_at;
struct sim_stay *_Atomic sim_stay = &(struct sim_stay){0};

static const struct sim_hooks *_Atomic hooks;
static int physical[MAX_DEVICES];
static atomic_bool ready, initializing;
static _Thread_local bool initializing_here;

int sim_physical_device(CUdevice device) { return physical[device]; }

/* As in the real driver, the list ends at its first entry that is not a device. */
static void find_devices(void) {
    int count = sim_device_count();
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    if (!list) {
        for (; sim_visible_count < count; sim_visible_count++)
            physical[sim_visible_count] = sim_visible_count;
        return;
    }
    for (char *end; sim_visible_count < count; list = end + (*end == ',')) {
        long index = strtol(list, &end, 10);
        if (end == list || index < 0 || index >= count) return;
        physical[sim_visible_count++] = index;
    }
}

static void inject(void) {
    const char *path = getenv("CUDA_INJECTION64_PATH");
    void *library = path && *path ? dlopen(path, RTLD_NOW) : NULL;
    int (*initialize)(void) = library ? dlsym(library, "InitializeInjection") : NULL;
    for (int times = sim_setting("CUDA_SIM_INJECTIONS", 1); initialize && times > 0; times--)
        initialize();
}

static void in_forked_child(void) { ready = false; }

static void initialize(void) {
    initializing = initializing_here = true;
    pthread_atfork(NULL, NULL, in_forked_child);
    inject();
    sim_wait_until(sim_now() + sim_setting("CUDA_SIM_INIT_NS", 0));
    find_devices();
    ready = true;
    initializing = initializing_here = false;
    sim_resource(CUPTI_CBID_RESOURCE_CU_INIT_FINISHED, (struct sim_resource){0});
}

CUresult cuInit(unsigned flags) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (flags) return CUDA_ERROR_INVALID_VALUE;
    if (initializing_here) return CUDA_SUCCESS;
    pthread_once(&once, initialize);
    if (!ready) return CUDA_ERROR_NOT_INITIALIZED;
    return sim_visible_count ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult sim_enter(struct sim_call *call) {
    if (!ready) return CUDA_ERROR_NOT_INITIALIZED;
    call->hooks = hooks;
    if (call->hooks) call->hooks->enter(call, (struct sim_handle *)sim_current);
    return CUDA_SUCCESS;
}

CUresult sim_leave(struct sim_call *call, CUresult result) {
    call->result = result;
    if (call->hooks) call->hooks->leave(call, (struct sim_handle *)sim_current);
    return result;
}

void sim_resource(uint32_t cbid, struct sim_resource resource) {
    const struct sim_hooks *cupti = hooks;
    if (!resource.context) resource.context = sim_current;
    if (cupti) cupti->resource(cbid, &resource);
}

static struct sim_handle *context_handle(void) { return (struct sim_handle *)sim_current; }

static struct sim_handle *stream_handle(void *context, void *stream, bool per_thread) {
    return (struct sim_handle *)sim_stream(context ? context : sim_current, stream, per_thread);
}

static bool initializing_elsewhere(void) { return initializing && !initializing_here; }

static bool is_capturing(void) { return sim_captures > 0; }

static uint64_t idle_at(void) { return sim_idle_at; }

static void detach(bool breaks_graphs) {
    hooks = NULL;
    sim_stay->broke_graphs = breaks_graphs;
    sim_stay = calloc(1, sizeof *sim_stay);
}

const struct sim_driver *cuSimAttach(const struct sim_hooks *cupti) {
    static const struct sim_driver driver = {stream_handle, context_handle, initializing_elsewhere,
                                             is_capturing, idle_at, detach};
    hooks = cupti;
    return &driver;
}

CUresult cuDriverGetVersion(int *version) {
    return OK(*version = sim_setting("CUDA_SIM_DRIVER_VERSION", CUDA_VERSION));
}

CUresult cuGetErrorName(CUresult error, const char **name) {
    switch (error) {
#define CASE(code)                                                                                 \
    case code:                                                                                     \
        return OK(*name = #code);
        CASE(CUDA_SUCCESS)
        CASE(CUDA_ERROR_INVALID_VALUE)
        CASE(CUDA_ERROR_OUT_OF_MEMORY)
        CASE(CUDA_ERROR_NOT_INITIALIZED)
        CASE(CUDA_ERROR_NO_DEVICE)
        CASE(CUDA_ERROR_INVALID_DEVICE)
        CASE(CUDA_ERROR_INVALID_CONTEXT)
        CASE(CUDA_ERROR_INVALID_HANDLE)
        CASE(CUDA_ERROR_ILLEGAL_STATE)
        CASE(CUDA_ERROR_NOT_FOUND)
        CASE(CUDA_ERROR_NOT_READY)
        CASE(CUDA_ERROR_LAUNCH_FAILED)
        CASE(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)
        CASE(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED)
        CASE(CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE)
    default:
        *name = NULL;
        return CUDA_ERROR_INVALID_VALUE;
    }
}

CUresult cuGetErrorString(CUresult error, const char **text) { return cuGetErrorName(error, text); }

/* Gives the newest version of a function. The address is that of the exported symbol, as in the
 * real driver, which is why probes on those symbols see a static cudart's launches. */
static void *find_function(const char *name, bool per_thread) {
    static const char *const versions[] = {"_v4", "_v3", "_v2", ""};
    static const char *const twins[] = {"_ptsz", "_ptds", ""};
    void *self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), *found = NULL;
    for (int version = 0; version < 4 && !found; version++) {
        for (int twin = per_thread ? 0 : 2; twin < 3 && !found; twin++) {
            char symbol[128];
            snprintf(symbol, sizeof symbol, "%s%s%s", name, versions[version], twins[twin]);
            found = dlsym(self, symbol);
        }
    }
    dlclose(self);
    return found;
}

CUresult cuGetProcAddress_v2(const char *name, void **function, int version, cuuint64_t flags,
                             CUdriverProcAddressQueryResult *status) {
    *function = find_function(name, flags & CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM);
    if (status)
        *status = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return *function ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

#undef cuGetProcAddress
CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags) {
    return cuGetProcAddress_v2(name, function, version, flags, NULL);
}
