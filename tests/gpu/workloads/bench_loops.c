/* Loops of empty kernels through the driver API, for the benchmark and the checks of endurance. It
 * needs no CUDA headers, and runs on the simulated driver too. Build it as a program or a library. */
#include <string.h>

#include "driver_api.h"

enum { GRAPH_KERNELS = 200, BURST = 1000, MAX_THREADS = 16 };

static const char PTX[] = PTX_HEADER ".visible .entry empty(.param .u64 ns) { ret; }\n";
static Handle context, empty;
static _Thread_local Handle stream;

void prepare(void) {
    if (!context) {
        Handle module;
        CHECK(cuInit(0));
        CHECK(cuDevicePrimaryCtxRetain(&context, 0));
        CHECK(cuCtxSetCurrent(context));
        CHECK(cuModuleLoadData(&module, PTX));
        CHECK(cuModuleGetFunction(&empty, module, "empty"));
    }
    CHECK(cuCtxSetCurrent(context));
    CHECK(cuStreamCreate(&stream, NON_BLOCKING));
}

FRAME static void launch(void) {
    /* The simulated driver takes this for the kernel's duration. */
    uint64_t ns = 300;
    CHECK(cuLaunchKernel(empty, 1, 1, 1, 1, 1, 1, 0, stream, (void *[]){&ns}, NULL));
}

FRAME void launch_loop(int launches) {
    for (int i = 0; i < launches; i++) launch();
    CHECK(cuStreamSynchronize(stream));
}

/* Launches from a stack that spells `path`. */
FRAME static void descend(unsigned path, int depth) {
    if (!depth) {
        launch();
    } else if (path & 1) {
        descend(path >> 1, depth - 1);
        __asm__ volatile("nop");
    } else {
        descend(path >> 1, depth - 1);
    }
}

FRAME static Handle capture(void) {
    Handle graph, executable;
    CHECK(cuStreamBeginCapture_v2(stream, THREAD_LOCAL_CAPTURE));
    for (int i = 0; i < GRAPH_KERNELS; i++) launch();
    CHECK(cuStreamEndCapture(stream, &graph));
    CHECK(cuGraphInstantiateWithFlags(&executable, graph, 0));
    CHECK(cuGraphDestroy(graph));
    return executable;
}

FRAME static void transfer(uint64_t memory) {
    CHECK(cuMemsetD8Async(memory, 0, 512, stream));
    CHECK(cuMemcpyDtoDAsync_v2(memory + 512, memory, 512, stream));
}

static long kernels, stacks;
static double rate;

/* Runs this thread's kernels in bursts: from a graph, or else from `stacks` different stacks. */
FRAME static void *work(void *letter) {
    char kind = *(char *)letter;
    prepare();
    Handle graph = kind == 'g' || kind == 'b' ? capture() : NULL;
    uint64_t memory = 0;
    if (kind == 't') CHECK(cuMemAlloc_v2(&memory, 1024));
    double start = now();
    for (long done = 0; done < kernels; done += BURST) {
        if (graph)
            for (int i = 0; i < BURST / GRAPH_KERNELS; i++) CHECK(cuGraphLaunch(graph, stream));
        else
            for (int i = 0; i < BURST; i++) {
                descend((done + i) % stacks, 12);
                if (memory) transfer(memory);
            }
        CHECK(cuStreamSynchronize(stream));
        if (kind == 'b') {
            CHECK(cuGraphExecDestroy(graph));
            graph = capture();
        }
        double ahead = (done + BURST) / rate - (now() - start);
        if (ahead > 0) usleep(ahead * 1e6);
    }
    return NULL;
}

/* For each line of input, starts a thread for each letter of THREADS: l for launches, t for launches
 * with copies and memsets, g for a graph, and b for a graph that is built anew after each burst. */
int main(int argc, char **argv) {
    if (argc != 5 || strlen(argv[1]) > MAX_THREADS) {
        fprintf(stderr, "usage: %s THREADS KERNELS_EACH KERNELS_A_SECOND STACKS\n", argv[0]);
        return 64;
    }
    size_t count = strlen(argv[1]);
    kernels = atol(argv[2]) / BURST * BURST, rate = atof(argv[3]), stacks = atol(argv[4]);
    prepare();
    setlinebuf(stdout);
    printf("{\"pid\": %d}\n", getpid());
    for (char line[64]; fgets(line, sizeof line, stdin);) {
        pthread_t threads[MAX_THREADS];
        double start = now();
        for (size_t i = 0; i < count; i++)
            pthread_create(&threads[i], NULL, work, &argv[1][i]);
        for (size_t i = 0; i < count; i++) pthread_join(threads[i], NULL);
        printf("{\"kernels\": %ld, \"seconds\": %f}\n", kernels * count, now() - start);
    }
}
