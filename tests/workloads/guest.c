/* A program that profiles itself again and again. For the line `profile` it traces 100 launches and
 * says what it saw. `build`, `replay` and `upload` act on a graph, and `trace_replay` and `trace_kernel`
 * trace one launch. For any other line it launches 10 kernels of that name.
 *
 * Like PyTorch, it sets CUPTI up once and keeps its subscription. Built with LIKE_XLA, it finds
 * CUPTI's functions in a handle of its own, sets CUPTI up each time, and finalizes it. */
#include <cupti.h>
#include <dlfcn.h>
#include <stdbool.h>

#include "gpu.h"

/* Only the simulated CUPTI has this. */
uint32_t cuptiSimFlushPeriod(void);

#ifdef LIKE_XLA
static const bool finalizes = true;
#define CUPTI(name) ((__typeof__(cupti##name) *)dlsym(dlopen("libcupti.so.13", RTLD_NOW), "cupti" #name))
#else
static const bool finalizes = false;
#define CUPTI(name) cupti##name
#endif

static CUpti_SubscriberHandle subscriber;
static _Atomic int records, on_own_clock, launches, waits, streams;

static void on_request(uint8_t **buffer, size_t *size, size_t *max_records) {
    *buffer = malloc(*size = 1 << 20);
    *max_records = 0;
}

/* It is centuries ahead of the wall clock. */
static uint64_t own_clock(void) { return 1ull << 63; }

static void on_complete(CUcontext context, uint32_t stream, uint8_t *buffer, size_t size,
                        size_t valid) {
    for (CUpti_Activity *record = NULL; !CUPTI(ActivityGetNextRecord)(buffer, valid, &record);) {
        records++;
        on_own_clock += ((CUpti_ActivityKernel10 *)record)->start >= own_clock();
    }
    free(buffer);
}

static void on_call(void *data, CUpti_CallbackDomain domain, CUpti_CallbackId id, const void *call) {
    if (data != &subscriber) _exit(71);
    if (domain == CUPTI_CB_DOMAIN_RESOURCE) streams++;
    else if (((const CUpti_CallbackData *)call)->callbackSite == CUPTI_API_EXIT) return;
    else if (id == CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel) launches++;
    else waits++;
}

FRAME static void launch(const char *name, int count) {
    for (CUfunction function = kernel(name); count > 0; count--) LAUNCH(function, 1000);
    CHECK(cuCtxSynchronize());
}

#define MUST(call) CHECK((CUresult)(call))

static void set_up(void) {
    MUST(CUPTI(Subscribe)(&subscriber, on_call, &subscriber));
    MUST(CUPTI(EnableCallback)(1, subscriber, CUPTI_CB_DOMAIN_DRIVER_API,
                               CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel));
    MUST(CUPTI(EnableDomain)(1, subscriber, CUPTI_CB_DOMAIN_RESOURCE));
    MUST(CUPTI(ActivitySetAttribute)(CUPTI_ACTIVITY_ATTR_DEVICE_BUFFER_SIZE, &(size_t){8},
                                     &(size_t){4096}));
    MUST(CUPTI(SetThreadIdType)(CUPTI_ACTIVITY_THREAD_ID_TYPE_SYSTEM));
    MUST(CUPTI(ActivityFlushPeriod)(7));
    MUST(CUPTI(ActivityRegisterTimestampCallback)(own_clock));
    MUST(CUPTI(ActivityRegisterCallbacks)(on_request, on_complete));
}

static void tear_down(void) {
    if (!finalizes) return;
    MUST(CUPTI(Unsubscribe)(subscriber));
    MUST(CUPTI(Finalize)());
    subscriber = NULL;
}

static void follow_waits(bool on) {
    MUST(CUPTI(EnableCallback)(on, subscriber, CUPTI_CB_DOMAIN_DRIVER_API,
                               CUPTI_DRIVER_TRACE_CBID_cuCtxSynchronize));
}

FRAME static void profile(void) {
    CUpti_ActivityThreadIdType ids;
    size_t size;
    if (!subscriber) set_up();
    follow_waits(true);
    MUST(CUPTI(ActivityEnable)(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL));
    records = on_own_clock = launches = waits = streams = 0;
    new_stream();
    launch("profiled", 100);
    MUST(CUPTI(ActivityGetAttribute)(CUPTI_ACTIVITY_ATTR_DEVICE_BUFFER_SIZE, &(size_t){8}, &size));
    MUST(CUPTI(GetThreadIdType)(&ids));
    follow_waits(false);
    MUST(CUPTI(ActivityDisable)(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL));
    MUST(CUPTI(ActivityFlushAll)(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED));
    printf("records %d, on own clock %d, launches %d, waits %d, streams %d, size %zu, ids %d, "
           "period %u\n",
           records, on_own_clock, launches, waits, streams, size, ids, CUPTI(SimFlushPeriod)());
    tear_down();
}

static CUgraphExec exec;

static void build(void) {
    CUgraph graph;
    CUstream stream = new_stream();
    CHECK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED));
    LAUNCH_ON(stream, kernel("node"), 1000);
    CHECK(cuStreamEndCapture(stream, &graph));
    CHECK(cuGraphInstantiate(&exec, graph, 0));
}

static void replay(void) {
    CHECK(cuGraphLaunch(exec, NULL));
    CHECK(cuCtxSynchronize());
}

static void launch_one(void) { launch("one", 1); }

/* The work comes once with records on, and once after them. */
static void trace(void (*work)(void)) {
    if (!subscriber) set_up();
    MUST(CUPTI(ActivityEnable)(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL));
    work();
    MUST(CUPTI(ActivityDisable)(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL));
    MUST(CUPTI(ActivityFlushAll)(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED));
    work();
    tear_down();
}

FRAME static void serve(char **arguments) {
    say("ready");
    for (char line[32]; scanf("%31s", line) == 1; say("ok")) {
        if (!strcmp(line, "profile")) profile();
        else if (!strcmp(line, "build")) build();
        else if (!strcmp(line, "replay")) replay();
        else if (!strcmp(line, "upload")) CHECK(cuGraphUpload(exec, NULL));
        else if (!strcmp(line, "trace_replay")) trace(replay);
        else if (!strcmp(line, "trace_kernel")) trace(launch_one);
        else launch(line, 10);
    }
    if (subscriber) MUST(CUPTI(Unsubscribe)(subscriber));
}

SCENARIOS(SCENARIO(serve))
