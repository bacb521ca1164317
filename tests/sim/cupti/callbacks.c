/* Attaching to the driver and leaving it, the one subscriber, and its callbacks. */
#include <dlfcn.h>
#include <stdio.h>

#include "profiler.h"

/* More than any header's count of callbacks in a domain. */
enum { MAX_CBID = 2048 };
/* The API version of CUDA 12.6, the first whose cuptiFinalize can leave traced graphs working. */
enum { KEEPS_GRAPHS_FROM = 24 };

const struct sim_driver *sim_driver;
_Thread_local int sim_no_flush;
atomic_int sim_launching;
atomic_uint sim_generation;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
/* A subscriber is never freed, since another thread may be about to call it. */
struct CUpti_Subscriber_st {
    CUpti_CallbackFunc callback;
    void *user_data;
    atomic_bool enabled[CUPTI_CB_DOMAIN_SIZE][MAX_CBID];
};
static _Atomic CUpti_SubscriberHandle subscriber;
static atomic_uint next_correlation;
static _Thread_local bool in_callback, in_exit_callback;
static atomic_bool is_attached;
/* No driver call begins before this time, since cuptiFinalize is waiting for the GPU. */
static _Atomic uint64_t stopped_until;

static CUpti_SubscriberHandle listener(CUpti_CallbackDomain domain, uint32_t cbid) {
    CUpti_SubscriberHandle now = subscriber;
    /* Driver calls made by a callback cause no callbacks. */
    return now && !in_callback && now->enabled[domain][cbid] ? now : NULL;
}

static void call_back(CUpti_SubscriberHandle to, CUpti_CallbackDomain domain, uint32_t cbid,
                      const void *data) {
    in_callback = true;
    to->callback(to->user_data, domain, cbid, data);
    in_callback = false;
}

static void api_callback(struct sim_call *call, struct sim_handle *context,
                         CUpti_ApiCallbackSite site) {
    CUpti_SubscriberHandle to = listener(CUPTI_CB_DOMAIN_DRIVER_API, call->cbid);
    if (!to) return;
    CUpti_CallbackData data = {
        .callbackSite = site,
        .functionName = call->name,
        .functionParams = call->params,
        .functionReturnValue = &call->result,
        .symbolName = sim_faults.bad_symbol_name ? (const char *)8 : call->symbol,
        .context = (CUcontext)context,
        .contextUid = context ? context->id : 0,
        .correlationData = &call->correlation_data,
        .correlationId = call->correlation,
    };
    in_exit_callback = site == CUPTI_API_EXIT;
    call_back(to, CUPTI_CB_DOMAIN_DRIVER_API, call->cbid, &data);
    in_exit_callback = false;
}

static atomic_int loading;

static void prepare_module(uint64_t ns) {
    if (!ns) return;
    loading++;
    fputs("CUPTI is preparing a module\n", stderr);
    sim_wait_until(sim_now() + ns);
    loading--;
}

static atomic_bool is_detaching;

static void enter(struct sim_call *call, struct sim_handle *context) {
    if (is_detaching && call->cbid == CUPTI_DRIVER_TRACE_CBID_cuGraphLaunch)
        sim_misuse("a graph's launch during cuptiFinalize");
    if (stopped_until) sim_wait_until(stopped_until);
    call->generation = sim_generation;
    call->correlation = next_correlation++;
    api_callback(call, context, CUPTI_API_ENTER);
    if (call->cbid == CUPTI_DRIVER_TRACE_CBID_cuModuleLoadData)
        prepare_module(sim_setting("CUDA_SIM_MODULE_NS", 0));
    sim_launching += !!call->symbol;
    sim_begin_records(call);
}

/* A subscriber that arrives during a call gets its exit with no entry. A call that outlasts a
 * cuptiFinalize has no exit. */
static void leave(struct sim_call *call, struct sim_handle *context) {
    sim_launching -= !!call->symbol;
    sim_end_records(call);
    if (call->generation == sim_generation) api_callback(call, context, CUPTI_API_EXIT);
}

static void resource(uint32_t cbid, const struct sim_resource *subject) {
    CUpti_SubscriberHandle to = listener(CUPTI_CB_DOMAIN_RESOURCE, cbid);
    if (!to || cbid >= CUPTI_CBID_RESOURCE_SIZE) return;
    /* The real one leaves nodeType at zero too. */
    CUpti_GraphData graph = {.graph = subject->graph,
                             .originalGraph = subject->original_graph,
                             .node = subject->node,
                             .originalNode = subject->original_node,
                             .graphExec = subject->exec};
    CUpti_ResourceData data = {
        .context = subject->context,
        .resourceHandle.stream = subject->stream,
        .resourceDescriptor = cbid >= CUPTI_CBID_RESOURCE_GRAPH_CREATED ? &graph : NULL,
    };
    CUpti_ModuleResourceData module = {subject->cubin_size, subject->cubin_size, subject->cubin};
    if (subject->cubin) sim_cubin_loaded(subject->cubin_size), data.resourceDescriptor = &module;
    sim_no_flush++;
    call_back(to, CUPTI_CB_DOMAIN_RESOURCE, cbid, &data);
    sim_no_flush--;
}

static void attach(void) {
    static const struct sim_hooks hooks = {enter, leave, resource, sim_trace};
    void *cuda = dlopen("libcuda.so.1", RTLD_NOW);
    sim_attach_fn *attach_to = cuda ? dlsym(cuda, "cuSimAttach") : NULL;
    void *nvml = sim_generation ? NULL : dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_NOLOAD);
    if (nvml && *(atomic_int *)dlsym(nvml, "nvmlSimIsOpening"))
        sim_misuse("the first start during nvmlInit, which then keeps the lock of cuInit");
    next_correlation = sim_generation ? 1 : sim_setting("CUDA_SIM_FIRST_CORRELATION", 1);
    if (attach_to) sim_driver = attach_to(&hooks), is_attached = true;
}

CUptiResult sim_attach(void) {
    if (sim_faults.too_old) return CUPTI_ERROR_INVALID_DEVICE;
    if (is_attached) return CUPTI_SUCCESS;
    pthread_mutex_lock(&lock);
    if (!is_attached) attach();
    pthread_mutex_unlock(&lock);
    return sim_driver ? CUPTI_SUCCESS : CUPTI_ERROR_NOT_INITIALIZED;
}

static void detach(void) {
    if (loading) sim_misuse("cuptiFinalize while a module is being loaded");
    if (sim_driver->is_capturing()) sim_misuse("cuptiFinalize during a stream capture");
    sim_wait_until(stopped_until = sim_driver->idle_at());
    stopped_until = 0;
    uint64_t slow_ns = sim_setting("CUDA_SIM_FINALIZE_NS", 0);
    is_detaching = slow_ns;
    sim_wait_until(sim_now() + slow_ns);
    is_detaching = false;
    subscriber = NULL;
    sim_generation++;
    bool is_old = sim_version() < KEEPS_GRAPHS_FROM;
    sim_driver->detach(!in_exit_callback || is_old || sim_has_doubled_copies);
    sim_reset_records();
    sim_reset_buffers();
    is_attached = false;
}

/* Of several threads that call it at once, one does the work and the others wait for it. */
CUptiResult cuptiFinalize(void) {
    static pthread_mutex_t finalizing = PTHREAD_MUTEX_INITIALIZER;
    CALLED();
    if (sim_no_flush) sim_misuse("cuptiFinalize from a buffer or resource callback");
    pthread_mutex_lock(&finalizing);
    if (is_attached) detach();
    sim_reset_settings();
    return OK(pthread_mutex_unlock(&finalizing));
}

CUptiResult cuptiSubscribe(CUpti_SubscriberHandle *out, CUpti_CallbackFunc callback, void *data) {
    CALLED();
    TRY(sim_attach());
    pthread_mutex_lock(&lock);
    bool taken = subscriber;
    if (!taken) {
        /* The real one leaks a few small allocations too. */
        *(void *volatile *)out = malloc(24);
        *out = calloc(1, sizeof **out);
        (*out)->callback = callback;
        (*out)->user_data = data;
        subscriber = *out;
    }
    pthread_mutex_unlock(&lock);
    return taken ? CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED : CUPTI_SUCCESS;
}

CUptiResult cuptiUnsubscribe(CUpti_SubscriberHandle handle) {
    CALLED();
    return handle && atomic_compare_exchange_strong(&subscriber, &handle, NULL)
               ? CUPTI_SUCCESS
               : CUPTI_ERROR_INVALID_PARAMETER;
}

static CUptiResult check(CUpti_SubscriberHandle handle, CUpti_CallbackDomain domain) {
    bool valid = handle && handle == subscriber && domain > 0 && domain < CUPTI_CB_DOMAIN_SIZE;
    return valid ? CUPTI_SUCCESS : CUPTI_ERROR_INVALID_PARAMETER;
}

CUptiResult cuptiEnableCallback(uint32_t enable, CUpti_SubscriberHandle handle,
                                CUpti_CallbackDomain domain, CUpti_CallbackId cbid) {
    CALLED_OFTEN();
    TRY(check(handle, domain));
    /* A CUPTI refuses the callbacks that came after it. */
    uint32_t count = domain == CUPTI_CB_DOMAIN_DRIVER_API ? CUPTI_DRIVER_TRACE_CBID_SIZE
                     : domain == CUPTI_CB_DOMAIN_RESOURCE ? CUPTI_CBID_RESOURCE_SIZE
                                                          : MAX_CBID;
    return cbid < count ? OK(handle->enabled[domain][cbid] = enable) : CUPTI_ERROR_INVALID_PARAMETER;
}

CUptiResult cuptiEnableDomain(uint32_t enable, CUpti_SubscriberHandle handle,
                              CUpti_CallbackDomain domain) {
    CALLED();
    TRY(check(handle, domain));
    for (int cbid = 0; cbid < MAX_CBID; cbid++) handle->enabled[domain][cbid] = enable;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiGetCallbackState(uint32_t *enable, CUpti_SubscriberHandle handle,
                                  CUpti_CallbackDomain domain, CUpti_CallbackId cbid) {
    CALLED_OFTEN();
    TRY(check(handle, domain));
    return cbid < MAX_CBID ? OK(*enable = handle->enabled[domain][cbid])
                           : CUPTI_ERROR_INVALID_PARAMETER;
}

CUptiResult cuptiEnableAllDomains(uint32_t enable, CUpti_SubscriberHandle handle) {
    CALLED();
    TRY(check(handle, CUPTI_CB_DOMAIN_DRIVER_API));
    for (int domain = 0; domain < CUPTI_CB_DOMAIN_SIZE; domain++)
        for (int cbid = 0; cbid < MAX_CBID; cbid++) handle->enabled[domain][cbid] = enable;
    return CUPTI_SUCCESS;
}
