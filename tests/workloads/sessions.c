/* Jobs that make it hard for a profiler to come and go. */
#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <time.h>

#include "gpu.h"

enum { BYTES = 4096 };

static atomic_bool is_over;
static atomic_long rounds[4];
static CUfunction node;

FRAME static CUgraphExec build(CUstream stream, CUdeviceptr memory) {
    CUgraph graph;
    CUgraphExec exec;
    CHECK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
    for (int i = 0; i < 3; i++, usleep(100)) LAUNCH_ON(stream, node, 20000);
    CHECK(cuMemsetD8Async(memory, 0, BYTES, stream));
    CHECK(cuMemcpyDtoDAsync(memory + BYTES, memory, BYTES, stream));
    CHECK(cuStreamEndCapture(stream, &graph));
    CHECK(cuGraphInstantiate(&exec, graph, 0));
    CHECK(cuGraphDestroy(graph));
    return exec;
}

/* The copy back blocks behind a kernel, so the thread is mostly inside a call. */
FRAME static void copy(CUstream stream, CUdeviceptr memory, char value) {
    char sent[BYTES], received[BYTES];
    memset(sent, value, BYTES);
    CHECK(cuMemsetD8Async(memory, 0, BYTES, stream));
    CHECK(cuMemcpyHtoDAsync(memory, sent, BYTES, stream));
    LAUNCH_ON(stream, node, 500000);
    CHECK(cuMemcpyDtoHAsync(received, memory, BYTES, stream));
    if (memcmp(sent, received, BYTES)) _exit(71);
}

/* Readies a new thread, and gives it memory for `copy` and `build`. */
static CUdeviceptr start_worker(void) {
    CUdeviceptr memory;
    use_device(0);
    CHECK(cuMemAlloc(&memory, 2 * BYTES));
    return memory;
}

/* Two threads copy, one replays the same graph, and one builds a new graph for each replay. */
FRAME static void *worker(void *argument) {
    intptr_t role = (intptr_t)argument;
    CUdeviceptr memory = start_worker();
    CUstream stream = new_stream();
    for (CUgraphExec exec = NULL; !is_over; rounds[role]++) {
        if (role < 2) {
            copy(stream, memory, rounds[role]);
            continue;
        }
        if (role == 3 && exec) CHECK(cuGraphExecDestroy(exec));
        if (role == 3 || !exec) exec = build(stream, memory);
        CHECK(cuGraphLaunch(exec, stream));
        CHECK(cuStreamSynchronize(stream));
        usleep(role == 3 ? 2000 : 200);
    }
    return NULL;
}

/* Answers each line once every thread has done another round. */
FRAME static void churn(char **arguments) {
    pthread_t threads[4];
    node = kernel("node");
    for (intptr_t role = 0; role < 4; role++)
        pthread_create(&threads[role], NULL, worker, (void *)role);
    say("ready");
    for (char line[16]; fgets(line, sizeof line, stdin); say("ok"))
        for (int role = 0; role < 4; role++)
            for (long before = rounds[role]; rounds[role] == before;) usleep(1000);
    is_over = true;
    for (int role = 0; role < 4; role++) pthread_join(threads[role], NULL);
}

/* Carries out each line: `long SECONDS` starts a kernel and does not wait for it, `short COUNT` runs
 * kernels beside it, `begin NODES` starts a capture, `add NODES` adds to it, and `end REPLAYS`
 * ends it and runs the graph. `context DEVICE` goes on in a context that is not a primary one.
 * `replay COUNT` sleeps and runs the graph again, and `rest MILLISECONDS` only sleeps. The others ignore
 * their number: `leave` ends the thread, and `upload` and `destroy` act on the graph. */
FRAME static void steps(char **arguments) {
    CUstream apart = new_stream(), captured = new_stream();
    CUgraph graph;
    CUgraphExec exec = NULL;
    char step[16];
    say("ready");
    for (long count; scanf("%15s %ld", step, &count) == 2; say("ok")) {
        if (!strcmp(step, "context")) {
            CHECK(cuCtxCreate(&(CUcontext){0}, NULL, 0, count));
            apart = new_stream();
        }
        if (!strcmp(step, "leave")) pthread_exit(NULL);
        if (!strcmp(step, "rest")) usleep(count * 1000);
        if (!strcmp(step, "replay")) usleep(5000);
        if (!strcmp(step, "upload")) CHECK(cuGraphUpload(exec, NULL));
        if (!strcmp(step, "destroy")) CHECK(cuGraphExecDestroy(exec));
        if (!strcmp(step, "long")) LAUNCH_ON(apart, kernel("long"), count * 1000000000);
        while (!strcmp(step, "short") && count--) LAUNCH(kernel("short"), 1000);
        if (!strcmp(step, "begin"))
            CHECK(cuStreamBeginCapture(captured, CU_STREAM_CAPTURE_MODE_RELAXED));
        while ((!strcmp(step, "begin") || !strcmp(step, "add")) && count--)
            LAUNCH_ON(captured, kernel("node"), 1000);
        if (!strcmp(step, "end")) {
            CHECK(cuStreamEndCapture(captured, &graph));
            CHECK(cuGraphInstantiate(&exec, graph, 0));
        }
        while ((!strcmp(step, "end") || !strcmp(step, "replay")) && count--)
            CHECK(cuGraphLaunch(exec, NULL));
        CHECK(cuStreamSynchronize(NULL));
    }
    exit(0);
}

FRAME static void *copier(void *unused) {
    CUdeviceptr memory = start_worker();
    for (CUstream stream = new_stream();; usleep(1000)) copy(stream, memory, 1);
    return NULL;
}

static sem_t turns[2];
static const char *habit;
static int replayers;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

FRAME static void *replayer(void *argument) {
    intptr_t role = (intptr_t)argument;
    CUdeviceptr memory = start_worker();
    CUstream stream = new_stream();
    for (CUgraphExec exec = build(stream, memory);; rounds[role]++) {
        sem_wait(&turns[role]);
        usleep(strcmp(habit, "sleeps") ? 5000 : 100000);
        if (strcmp(habit, "sleeps")) CHECK(cuMemsetD8Async(memory, 0, BYTES, stream));
        for (double end = now() + 0.1; !strcmp(habit, "spins") && now() < end;) {}
        CHECK(cuGraphLaunch(exec, stream));
        sem_post(&turns[(role + 1) % replayers]);
    }
}

/* replays HABIT THREADS: one thread replays a graph, or two do by turns, beside one that copies. Before
 * each replay a thread `sleeps`, or it `prepares` with a memset, or it does that and then `spins`, as
 * if it had lost its CPU. Each line is answered after three more rounds. */
FRAME static void replays(char **arguments) {
    pthread_t thread;
    node = kernel("node"), habit = arguments[0], replayers = atoi(arguments[1]);
    sem_init(&turns[0], 0, 1), sem_init(&turns[1], 0, 0);
    for (intptr_t role = 0; role < replayers; role++)
        pthread_create(&thread, NULL, replayer, (void *)role);
    pthread_create(&thread, NULL, copier, NULL);
    say("ready");
    for (char line[16]; fgets(line, sizeof line, stdin); say("ok"))
        for (long before = rounds[0]; rounds[0] < before + 3;) usleep(1000);
    _exit(0);
}

SCENARIOS(SCENARIO(churn), SCENARIO(replays), SCENARIO(steps))
