/* A job that repeats itself exactly, and whose callers share a kernel: the hard case for sampling.
 *
 * Each line of input, `STEPS PAUSE_NS`, takes that many steps, with that much CPU time after each
 * launch. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <time.h>

#include "gpu.h"

static CUfunction shared, other;
static CUgraphExec graph;
static CUstream stream;
static long pause_ns;

static long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

#define SITE(name, function, launches, nanoseconds)                                                \
    FRAME static void name(void) {                                                                 \
        for (int i = 0; i < (launches); i++) {                                                     \
            LAUNCH_ON(stream, function, nanoseconds);                                              \
            for (long end = now() + pause_ns; now() < end;) continue;                              \
        }                                                                                          \
    }

SITE(often, shared, 9, 1000)
SITE(seldom, shared, 3, 1000)
SITE(slow, shared, 1, 8000)
SITE(apart, other, 2, 1500)
SITE(captured, other, 4, 500)
SITE(wide, shared, 30, 8000)
SITE(narrow, shared, 10, 8000)
SITE(rare, kernel("rare"), 1, 7000)

FRAME static void capture(bool is_large) {
    CUgraph made;
    CHECK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    if (is_large) wide(), narrow();
    else captured();
    CHECK(cuStreamEndCapture(stream, &made));
    CHECK(cuGraphInstantiate(&graph, made, 0));
}

FRAME static void replay(void) { CHECK(cuGraphLaunch(graph, stream)); }

FRAME static void serve(char **arguments) {
    shared = kernel("shared"), other = kernel("other"), stream = new_stream();
    say("ready");
    for (int steps; scanf("%d %ld", &steps, &pause_ns) == 2; say("ok")) {
        /* Anew each time, so that it is also captured while calls are thinned. */
        capture(false);
        for (int step = 0; step < steps; step++) {
            often();
            seldom();
            slow();
            apart();
            replay();
        }
        rare();
    }
}

/* Keeps the GPU's queue deep: each kernel runs for longer than its launch takes. */
FRAME static void queued(char **arguments) {
    CUfunction busy = kernel("busy");
    say("ready");
    for (int rounds; scanf("%d", &rounds) == 1; say("ok")) {
        for (int round = 0; round < rounds; round++) {
            for (int i = 0; i < 1000; i++) LAUNCH(busy, 100000);
            CHECK(cuCtxSynchronize());
        }
    }
}

/* The same with a graph, whose many short kernels are costly to time. */
FRAME static void replays(char **arguments) {
    shared = kernel("shared"), stream = new_stream();
    say("ready");
    for (int rounds; scanf("%d", &rounds) == 1; say("ok")) {
        if (!graph) capture(true);
        for (int round = 0; round < rounds; round++) {
            for (int i = 0; i < 100; i++) replay();
            CHECK(cuCtxSynchronize());
        }
    }
}

static atomic_long replayed, built;

FRAME static void *keep_replaying(void *first) {
    use_device(0);
    for (CUstream own = new_stream(); built >= 0; replayed++) CHECK(cuGraphLaunch(first, own));
    return NULL;
}

/* Builds graphs while another thread replays one. */
FRAME static void rebuilds(char **arguments) {
    other = kernel("other"), stream = new_stream();
    say("ready");
    for (int graphs; scanf("%d", &graphs) == 1; say("ok")) {
        pthread_t thread;
        capture(false), built = 0;
        pthread_create(&thread, NULL, keep_replaying, graph);
        for (; built < graphs; built++) {
            for (long before = replayed; replayed == before;) continue;
            capture(false);
        }
        built = -1;
        pthread_join(thread, NULL);
    }
}

/* For each line, `STEPS NS`, spends most of each step in a copy that waits for a kernel of NS. */
FRAME static void copies(char **arguments) {
    CUfunction brief = kernel("brief"), awaited = kernel("awaited");
    CUdeviceptr on_gpu;
    CHECK(cuMemAlloc(&on_gpu, sizeof(long)));
    say("ready");
    for (long steps, ns, loss; scanf("%ld %ld", &steps, &ns) == 2; say("ok")) {
        say("busy");
        while (steps--) {
            for (int i = 0; i < 20; i++) LAUNCH(brief, 100);
            LAUNCH(awaited, ns);
            CHECK(cuMemcpyDtoH(&loss, on_gpu, sizeof loss));
        }
    }
}

SCENARIOS(SCENARIO(serve), SCENARIO(queued), SCENARIO(replays), SCENARIO(rebuilds), SCENARIO(copies))
