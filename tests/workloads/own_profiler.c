/* A program that uses CUPTI itself, as torch.profiler does. It prints how many kernels it saw.
 *
 * With `first` it subscribes before CUDA starts. With `later` it launches 10 kernels before that,
 * and with `asked` it also waits for a line of input, and afterwards launches 10 for each line. */
#include <cupti.h>
#include <time.h>

#include "gpu.h"

#ifdef HIDDEN
/* It copies the functions' addresses before the shim is loaded, so no wrapper sees its calls. */
#define CUPTI(function) copy_of_##function
#define COPY(function)                                                                             \
    static __typeof__(function) *volatile CUPTI(function);                                         \
    __attribute__((constructor)) static void copy_##function(void) { CUPTI(function) = function; }
COPY(cuptiSubscribe)
COPY(cuptiActivityRegisterTimestampCallback)
COPY(cuptiActivityRegisterCallbacks)
COPY(cuptiActivityEnable)
COPY(cuptiActivityDisable)
COPY(cuptiActivityFlushAll)
#else
#define CUPTI(function) function
#endif

static _Atomic int seen;

static void on_request(uint8_t **buffer, size_t *size, size_t *max_records) {
    *buffer = malloc(*size = 1 << 20);
    *max_records = 0;
}

static void on_complete(CUcontext context, uint32_t stream, uint8_t *buffer, size_t size,
                        size_t valid) {
    CUpti_Activity *record = NULL;
    while (!cuptiActivityGetNextRecord(buffer, valid, &record)) seen++;
    free(buffer);
}

static void on_call(void *data, CUpti_CallbackDomain domain, CUpti_CallbackId id, const void *call) {}

FRAME static void launch(const char *name, int count) {
    use_device(0);
    while (count-- > 0) LAUNCH(kernel(name), 1000);
    CHECK(cuCtxSynchronize());
}

/* A clock of its own, which stays registered afterwards. */
static uint64_t other_clock(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (now.tv_sec + 1000000ull) * 1000000000 + now.tv_nsec;
}

FRAME static void profile(void) {
    CUPTI(cuptiActivityRegisterTimestampCallback)(other_clock);
    CUPTI(cuptiActivityRegisterCallbacks)(on_request, on_complete);
    CUPTI(cuptiActivityEnable)(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
    launch("profiled", 50);
    /* Long enough for another client's periodic work to interfere. */
    usleep(300000);
    launch("profiled", 50);
    CUPTI(cuptiActivityDisable)(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
    CUPTI(cuptiActivityFlushAll)(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
}

int main(int argc, char **argv) {
    CUpti_SubscriberHandle subscriber;
    if (strcmp(argv[1], "first")) launch("before", 10);
    if (!strcmp(argv[1], "asked")) {
        say("ready");
        getchar();
    }
    /* PyTorch gives up on the GPU when it cannot subscribe, and never unsubscribes. */
    if (!CUPTI(cuptiSubscribe)(&subscriber, on_call, NULL)) profile();
    printf("%d\n", seen);
    fflush(stdout);
    for (char line[16]; !strcmp(argv[1], "asked") && fgets(line, sizeof line, stdin); say("ok"))
        launch("after", 10);
    return 0;
}
