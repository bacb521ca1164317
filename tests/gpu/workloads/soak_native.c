/* Launches, copies, and builds and replays graphs, each on a thread of its own: soak_native SECONDS
 *
 * It repeats that for some seconds, or until its folder has a file called `stop`. Early on, it also loads
 * modules between rounds, as a job does when it starts. A wrong result ends it with an error, and a round
 * that hangs ends in SIGALRM. It loads no CUPTI of its own. */
#include <string.h>

#include "driver_api.h"

enum { LAUNCHES = 50, NODES = 20, REPLAYS = 10, BURSTS = 10, WORDS = 4096 };
enum { THREADS = 3, REST_MICROSECONDS = 2000, STRAGGLE_MICROSECONDS = 60000 };

static const double LOADING_SECONDS = 15, LOAD_SECONDS = 0.1;

static const char PTX[] = PTX_HEADER COUNT_KERNEL;

struct lane {
    void (*burst)(struct lane *);
    Handle stream;
    uint64_t device;
    uint32_t *host;
};

static Handle context, count;
static _Atomic int is_over;

static void expect(const char *what, uint32_t found, uint32_t expected) {
    if (found == expected || IS_SIMULATED) return;
    fprintf(stderr, "%s gave %u, not %u\n", what, found, expected);
    _exit(1);
}

FRAME static void launch(struct lane *lane, int kernels) {
    uint64_t ns = 300;
    void *parameters[] = {&ns, &lane->device};
    while (kernels--) CHECK(cuLaunchKernel(count, 1, 1, 1, 1, 1, 1, 0, lane->stream, parameters, NULL));
}

/* Reads the counter, and clears it. */
static uint32_t take_count(struct lane *lane) {
    CHECK(cuMemcpyDtoHAsync_v2(lane->host, lane->device, 4, lane->stream));
    CHECK(cuMemsetD8Async(lane->device, 0, 4, lane->stream));
    CHECK(cuStreamSynchronize(lane->stream));
    return *lane->host;
}

FRAME static void launches(struct lane *lane) {
    launch(lane, LAUNCHES);
    expect("the launches", take_count(lane), LAUNCHES);
}

static Handle build(struct lane *lane) {
    Handle graph, executable;
    CHECK(cuStreamBeginCapture_v2(lane->stream, THREAD_LOCAL_CAPTURE));
    launch(lane, NODES);
    CHECK(cuStreamEndCapture(lane->stream, &graph));
    CHECK(cuGraphInstantiateWithFlags(&executable, graph, 0));
    CHECK(cuGraphDestroy(graph));
    return executable;
}

FRAME static void replays(struct lane *lane) {
    Handle executable = build(lane);
    for (int burst = 0; burst < BURSTS; burst++) {
        for (int i = 0; i < REPLAYS; i++) CHECK(cuGraphLaunch(executable, lane->stream));
        expect("the replays", take_count(lane), NODES * REPLAYS);
        usleep(REST_MICROSECONDS);
    }
    CHECK(cuGraphExecDestroy(executable));
}

/* It replays as it wakes, often after a session's end has waited for the other threads. */
FRAME static void *straggle(void *argument) {
    struct lane *lane = argument;
    CHECK(cuCtxSetCurrent(context));
    Handle executable = build(lane);
    while (!is_over) {
        usleep(rand() % (rand() % 100 ? STRAGGLE_MICROSECONDS : 20 * STRAGGLE_MICROSECONDS));
        CHECK(cuGraphLaunch(executable, lane->stream));
        expect("the late replay", take_count(lane), NODES);
    }
    return NULL;
}

FRAME static void copies(struct lane *lane) {
    uint32_t pageable[WORDS / 2], sent = ++lane->host[WORDS / 2 - 1];
    uint64_t second = lane->device + sizeof pageable;
    CHECK(cuMemcpyHtoDAsync_v2(lane->device, lane->host, sizeof pageable, lane->stream));
    CHECK(cuMemsetD8Async(second, 0, sizeof pageable, lane->stream));
    CHECK(cuMemcpyDtoDAsync_v2(second, lane->device, sizeof pageable, lane->stream));
    CHECK(cuMemcpyDtoHAsync_v2(pageable, second, sizeof pageable, lane->stream));
    CHECK(cuStreamSynchronize(lane->stream));
    expect("the copies", pageable[WORDS / 2 - 1], sent);
}

static void *work(void *argument) {
    struct lane *lane = argument;
    CHECK(cuCtxSetCurrent(context));
    for (int left = lane->burst == replays ? 1 : BURSTS; left--; usleep(REST_MICROSECONDS))
        lane->burst(lane);
    return NULL;
}

/* Meanwhile the job launches nothing, so it can seem idle. */
static void load_modules(void) {
    for (double end = now() + LOAD_SECONDS; now() < end;) {
        Handle module, function, stream;
        CHECK(cuModuleLoadData(&module, PTX));
        CHECK(cuModuleGetFunction(&function, module, "count"));
        CHECK(cuStreamCreate(&stream, NON_BLOCKING));
        CHECK(cuStreamDestroy_v2(stream));
        CHECK(cuModuleUnload(module));
    }
}

int main(int argc, char **argv) {
    if (argc != 2) return fprintf(stderr, "usage: %s SECONDS\n", argv[0]), 64;
    alarm(HANG_SECONDS);
    Handle module = start_cuda(&context, BLOCKING_SYNC, PTX);
    CHECK(cuModuleGetFunction(&count, module, "count"));
    struct lane lanes[THREADS + 1] = {{launches}, {replays}, {copies}};
    for (struct lane *lane = lanes; lane <= lanes + THREADS; lane++) {
        CHECK(cuStreamCreate(&lane->stream, NON_BLOCKING));
        CHECK(cuMemAlloc_v2(&lane->device, 4 * WORDS));
        CHECK(cuMemAllocHost_v2((void **)&lane->host, 4 * WORDS));
        memset(lane->host, 0, 4 * WORDS);
        take_count(lane);
    }
    pthread_t straggler;
    srand(getpid());
    pthread_create(&straggler, NULL, straggle, &lanes[THREADS]);
    double start = now(), end = start + atof(argv[1]);
    do {
        pthread_t threads[THREADS];
        for (int i = 0; i < THREADS; i++) pthread_create(&threads[i], NULL, work, &lanes[i]);
        for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
        if (now() < start + LOADING_SECONDS) load_modules();
        alarm(HANG_SECONDS);
    } while (now() < end && access("stop", F_OK));
    is_over = 1;
    pthread_join(straggler, NULL);
    puts("{\"result\": 1}");
}
