/* Many threads or processes that start to launch at the same moment. */
#include <pthread.h>

#include "gpu.h"

enum { MAX_THREADS = 1000, DEPTH = 8, STACK_BYTES = 32 << 10 };

static pthread_barrier_t start;
static int launches, stacks;

static void descend(CUfunction function, unsigned path, int depth);
FRAME static void left(CUfunction f, unsigned path, int depth) { descend(f, path, depth); }
FRAME static void right(CUfunction f, unsigned path, int depth) { descend(f, path, depth); }

/* Launches from a stack that spells `path`. */
FRAME static void descend(CUfunction function, unsigned path, int depth) {
    if (depth)
        (path & 1 ? left : right)(function, path >> 1, depth - 1);
    else
        LAUNCH(function, 100);
}

FRAME static void *worker(void *function) {
    /* As much stack as PyTorch has in use at a launch. */
    volatile char frames[STACK_BYTES];
    for (int i = 0; i < STACK_BYTES; i += 1024) frames[i] = 1;
    use_device(0);
    pthread_barrier_wait(&start);
    for (int i = 0; i < launches; i++) descend(function, i % stacks, DEPTH);
    return (void *)(long)frames[0];
}

/* Reads lines of `THREADS LAUNCHES STACKS`. Each thread makes that many launches, from that many
 * stacks in turn. */
FRAME static void serve(char **arguments) {
    CUfunction function = kernel("crowded");
    pthread_t threads[MAX_THREADS];
    int count;
    for (say("ready"); scanf("%d %d %d", &count, &launches, &stacks) == 3; say("ok")) {
        pthread_barrier_init(&start, NULL, count);
        for (int i = 0; i < count; i++) pthread_create(&threads[i], NULL, worker, function);
        for (int i = 0; i < count; i++) pthread_join(threads[i], NULL);
        CHECK(cuCtxSynchronize());
    }
}

/* Launches ten kernels when its input ends. */
FRAME static void once(char **arguments) {
    CUfunction function = kernel("once");
    say("ready");
    getchar();
    for (int i = 0; i < 10; i++) LAUNCH(function, 100);
}

SCENARIOS(SCENARIO(serve), SCENARIO(once))
