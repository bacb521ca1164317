/* A job that repeats itself exactly, and whose callers share a kernel: the hard case for sampling.
 *
 * Each line of input, `STEPS PAUSE_NS`, takes that many steps, with that much CPU time after each
 * launch. With the argument `sleep` it sleeps instead, and so keeps its pace on a busy machine. */
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <time.h>

#include "gpu.h"

static CUfunction shared, other;
static CUgraphExec graph;
static CUstream stream;
static long pause_ns;
static bool sleeps;

static long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

static void rest(void) {
    if (sleeps) usleep(pause_ns / 1000);
    else for (long end = now() + pause_ns; now() < end;) continue;
}

#define SITE(name, function, launches, nanoseconds)                                                \
    FRAME static void name(void) {                                                                 \
        for (int i = 0; i < (launches); i++) {                                                     \
            LAUNCH_ON(stream, function, nanoseconds);                                              \
            rest();                                                                                \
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
    sleeps = arguments[0] && !strcmp(arguments[0], "sleep");
    say("ready");
    for (int steps; scanf("%d %ld", &steps, &pause_ns) == 2; say("ok")) {
        /* Anew each time, so that it is also captured in windows and between them. */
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

/* For each line, replays a graph of many short kernels a hundred times as often as it says. */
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

static atomic_bool is_over;
static atomic_long steady_launches, brief_launches;

/* Keeps to a timetable, so a slow launch costs it no later one. */
static void wait_for_turn(long *due, long period_ns) {
    *due += period_ns;
    struct timespec until = {*due / 1000000000, *due % 1000000000};
    while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL)) continue;
}

FRAME static void *launch_steadily(void *function) {
    use_device(0);
    for (long due = now(); !is_over; steady_launches++) {
        LAUNCH(function, 1000);
        wait_for_turn(&due, 500000);
    }
    return NULL;
}

FRAME static void *launch_briefly(void *function) {
    use_device(0);
    for (int i = 0; i < 4; i++, brief_launches++) LAUNCH(function, 1000);
    return NULL;
}

static void *start_brief_threads(void *function) {
    pthread_t thread;
    for (long due = now(); !is_over; wait_for_turn(&due, 4000000))
        if (!pthread_create(&thread, NULL, launch_briefly, function)) pthread_detach(thread);
    return NULL;
}

/* From one line of input to the next, it launches at three paces, and then prints their counts. The
 * `eager` thread rests for a fixed time after each launch, so slow launches make it do fewer. */
FRAME static void paces(char **arguments) {
    pthread_t steady, starter;
    long eager_launches = 0;
    char line[16];
    say("ready");
    if (!fgets(line, sizeof line, stdin)) return;
    pthread_create(&steady, NULL, launch_steadily, kernel("steady"));
    pthread_create(&starter, NULL, start_brief_threads, kernel("brief"));
    CUfunction eager = kernel("eager");
    for (; !poll(&(struct pollfd){STDIN_FILENO, POLLIN}, 1, 0); eager_launches++) {
        LAUNCH(eager, 1000);
        usleep(60);
    }
    is_over = true;
    pthread_join(steady, NULL);
    pthread_join(starter, NULL);
    printf("%ld %ld %ld\n", eager_launches, steady_launches, brief_launches);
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

SCENARIOS(SCENARIO(serve), SCENARIO(replays), SCENARIO(paces), SCENARIO(copies))
