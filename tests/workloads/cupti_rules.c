/* Shows the hazards that the simulated CUPTI shares with the real one, by running into them. */
#include <cupti.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/wait.h>
#include <time.h>

#include "gpu.h"

/* Only the simulated CUPTI has this. */
uint32_t cuptiSimFlushPeriod(void);

static int records, without_end, out_of_order;
static CUpti_SubscriberHandle subscriber;

static void on_request(uint8_t **buffer, size_t *size, size_t *max_records) {
    *buffer = malloc(*size = 1 << 20);
}

static void on_complete(CUcontext context, uint32_t stream, uint8_t *buffer, size_t size,
                        size_t valid) {
    CUpti_Activity *record = NULL;
    for (uint32_t last = 0; !cuptiActivityGetNextRecord(buffer, valid, &record); records++) {
        CUpti_ActivityKernel10 *execution = (void *)record;
        without_end += !execution->end;
        out_of_order |= execution->correlationId < last;
        last = execution->correlationId;
    }
    free(buffer);
}

static void trace(void) {
    cuptiActivityRegisterCallbacks(on_request, on_complete);
    cuptiActivityEnable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
}

static void flush(const char *name, uint32_t flags) {
    records = without_end = 0;
    cuptiActivityFlushAll(flags);
    printf("%s: %d records, %d with no end\n", name, records, without_end);
}

static void flushes(char **arguments) {
    trace();
    for (int i = 0; i < 20; i++) LAUNCH(kernel("short"), 1000);
    CHECK(cuCtxSynchronize());
    LAUNCH(kernel("endless"), 3600 * 1000000000ull);
    flush("plain", 0);
    flush("forced", CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
    flush("again", CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
    printf("%s\n", out_of_order ? "unordered" : "ordered");
    exit(0);
}

static void forked_flush(char **arguments) {
    int status;
    trace();
    if (!fork()) {
        ualarm(200000, 0);
        _exit(cuptiActivityFlushAll(0));
    }
    wait(&status);
    say(WIFSIGNALED(status) && WTERMSIG(status) == SIGALRM ? "hung" : "returned");
}

static CUgraphExec captured(CUstream stream) {
    CUgraph graph;
    CUgraphExec exec;
    CHECK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    LAUNCH_ON(stream, kernel("node"), 1000);
    CHECK(cuStreamEndCapture(stream, &graph));
    CHECK(cuGraphInstantiate(&exec, graph, 0));
    return exec;
}

static void subscribe(CUpti_CallbackFunc callback, void *data) {
    if (cuptiSubscribe(&subscriber, callback, data)) exit(1);
    cuptiEnableDomain(1, subscriber, CUPTI_CB_DOMAIN_DRIVER_API);
}

static void *count_devices(void *unused) {
    CHECK(cuDeviceGetCount(&(int){0}));
    return NULL;
}

static CUpti_ApiCallbackSite site_of(const void *call) {
    return ((const CUpti_CallbackData *)call)->callbackSite;
}

static void finalize_at(void *site, CUpti_CallbackDomain domain, uint32_t id, const void *call) {
    if (site_of(call) == *(CUpti_ApiCallbackSite *)site) cuptiFinalize();
}

/* finalized PLACE: replays a graph that was traced, and one that was not, after a cuptiFinalize at
 * an `entry` callback, at an `exit` callback, or `outside`. */
static void finalized(char **arguments) {
    CUstream stream = new_stream();
    CUgraphExec traced = captured(stream), untraced = captured(stream);
    CUpti_ApiCallbackSite site = strcmp(arguments[0], "exit") ? CUPTI_API_ENTER : CUPTI_API_EXIT;
    trace();
    CHECK(cuGraphLaunch(traced, stream));
    if (!strcmp(arguments[0], "outside")) cuptiFinalize();
    else subscribe(finalize_at, &site), count_devices(NULL);
    printf("%d %d\n", cuGraphLaunch(traced, stream), cuGraphLaunch(untraced, stream));
}

static void print_entry(void *data, CUpti_CallbackDomain domain, uint32_t id, const void *call) {
    if (site_of(call) == CUPTI_API_ENTER)
        printf("callback %u, correlation %u\n", id, ((const CUpti_CallbackData *)call)->correlationId);
}

static uint64_t other_clock(void) { return 1; }

static void print_settings(void) {
    CUpti_ActivityThreadIdType type;
    size_t bytes;
    uint64_t now;
    cuptiActivityGetAttribute(CUPTI_ACTIVITY_ATTR_DEVICE_BUFFER_SIZE, &(size_t){8}, &bytes);
    cuptiGetThreadIdType(&type);
    cuptiGetTimestamp(&now);
    printf("size %zu, ids %d, period %u, %s clock, flush gives %d\n", bytes, type,
           cuptiSimFlushPeriod(), now < time(NULL) * 500000000ull ? "other" : "wall",
           cuptiActivityFlushAll(0));
}

/* Shows what is left after a cuptiFinalize, and that CUPTI starts again. */
static void restarted(char **arguments) {
    CUfunction function = kernel("short");
    subscribe(print_entry, NULL);
    trace();
    cuptiActivitySetAttribute(CUPTI_ACTIVITY_ATTR_DEVICE_BUFFER_SIZE, &(size_t){8}, &(size_t){4096});
    cuptiSetThreadIdType(CUPTI_ACTIVITY_THREAD_ID_TYPE_SYSTEM);
    cuptiActivityFlushPeriod(7);
    cuptiActivityRegisterTimestampCallback(other_clock);
    print_settings();
    LAUNCH(function, 1000);
    cuptiFinalize();

    LAUNCH(function, 1000);
    print_settings();
    printf("the old handle gives %d\n", cuptiUnsubscribe(subscriber));
    subscribe(print_entry, NULL);
    cuptiActivityRegisterCallbacks(on_request, on_complete);
    LAUNCH(function, 1000);
    cuptiUnsubscribe(subscriber);
    for (int is_enabled = 0; is_enabled < 2; is_enabled++) {
        if (is_enabled) trace();
        LAUNCH(function, 1000);
        CHECK(cuCtxSynchronize());
        flush(is_enabled ? "enabled" : "not enabled", 0);
    }
}

static pthread_barrier_t barrier;
static atomic_int successes;

static void finalize_together(void *data, CUpti_CallbackDomain domain, uint32_t id, const void *call) {
    if (site_of(call) == CUPTI_API_ENTER) return;
    pthread_barrier_wait(&barrier);
    successes += !cuptiFinalize();
}

/* Four threads finalize at once, a hundred times, and a graph is traced in between. */
static void together(char **arguments) {
    CUstream stream = new_stream();
    CUgraphExec exec = captured(stream);
    pthread_t threads[4];
    pthread_barrier_init(&barrier, NULL, 4);
    for (int round = 0; round < 100; round++) {
        trace();
        CHECK(cuGraphLaunch(exec, stream));
        subscribe(finalize_together, NULL);
        for (int i = 0; i < 4; i++) pthread_create(&threads[i], NULL, count_devices, NULL);
        for (int i = 0; i < 4; i++) pthread_join(threads[i], NULL);
    }
    printf("%d\n", successes);
}

/* Finalizes beside a long kernel that is older than CUPTI's start. */
static void unfinished(char **arguments) {
    LAUNCH(kernel("long"), 500000000);
    trace();
    cuptiFinalize();
    printf("%d\n", cuStreamQuery(NULL));
}

/* Records the whole context in an event: during a capture, and then beside an endless kernel. */
static void context_event(char **arguments) {
    CUcontext context = use_device(0);
    CUstream stream = new_stream();
    CUevent event;
    CHECK(cuEventCreate(&event, 0));
    CHECK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED));
    printf("%d\n", cuCtxRecordEvent(context, event));
    printf("%d\n", cuStreamEndCapture(stream, &(CUgraph){0}));
    LAUNCH_ON(stream, kernel("endless"), 3600 * 1000000000ull);
    CHECK(cuCtxRecordEvent(context, event));
    printf("%d\n", cuEventQuery(event));
    exit(0);
}

static void capturing(char **arguments) {
    CUstream stream = new_stream();
    CUgraph graph;
    subscribe(print_entry, NULL);
    count_devices(NULL);
    CHECK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    CHECK(cuStreamEndCapture(stream, &graph));
    CHECK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    fflush(stdout);
    cuptiFinalize();
}

static CUpti_ActivityKind kind_to_disable;

static void *disable(void *unused) {
    kind_to_disable ? cuptiActivityDisable(kind_to_disable) : cuptiActivityFlushAll(0);
    return NULL;
}

/* CUPTI asks for its first buffer in the middle of a call, so that call waits here. */
static void disable_meanwhile(uint8_t **buffer, size_t *size, size_t *max_records) {
    pthread_t thread;
    pthread_create(&thread, NULL, disable, NULL);
    pthread_join(thread, NULL);
    on_request(buffer, size, max_records);
}

/* disabled CALL KIND: another thread disables a kind, given by its number, during a call.
 * For kind 0 it flushes. */
static void disabled(char **arguments) {
    CUstream stream = new_stream();
    CUgraphExec exec = captured(stream);
    CUdeviceptr memory;
    CHECK(cuMemAlloc(&memory, 16));
    kind_to_disable = atoi(arguments[1]);
    cuptiActivityRegisterCallbacks(disable_meanwhile, on_complete);
    cuptiActivityEnable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
    cuptiActivityEnable(CUPTI_ACTIVITY_KIND_MEMCPY);
    cuptiActivityEnable(CUPTI_ACTIVITY_KIND_MEMSET);
    if (!strcmp(arguments[0], "kernel")) LAUNCH(kernel("short"), 1000);
    if (!strcmp(arguments[0], "copy")) CHECK(cuMemcpyDtoD(memory, memory + 8, 8));
    if (!strcmp(arguments[0], "memset")) CHECK(cuMemsetD8(memory, 0, 8));
    if (!strcmp(arguments[0], "graph")) CHECK(cuGraphLaunch(exec, stream));
}

static void two_subscribers(char **arguments) {
    CUpti_SubscriberHandle handle;
    for (int i = 0; i < 2; i++) printf("%d\n", cuptiSubscribe(&handle, NULL, NULL));
}

SCENARIOS(SCENARIO(flushes), SCENARIO(forked_flush), SCENARIO(finalized), SCENARIO(restarted),
          SCENARIO(together), SCENARIO(unfinished), SCENARIO(capturing), SCENARIO(disabled),
          SCENARIO(context_event), SCENARIO(two_subscribers))
