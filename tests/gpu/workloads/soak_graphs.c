/* Builds, uploads and replays graphs in a random order, between kernels and copies: soak_graphs SECONDS
 *
 * It ends as soak_native does. It keeps to one graph for a while, so some sessions meet only that one. */
#include "driver_api.h"

enum { GRAPHS = 3, NODES = 4, STEPS = 12, BYTES = 16384 };
enum { REST_MICROSECONDS = 8000, ROUNDS_A_GRAPH = 5 };

static const char PTX[] = PTX_HEADER COUNT_KERNEL;

static Handle count, stream, graphs[GRAPHS];
static uint64_t counter, scratch;

static void launch(void) {
    uint64_t ns = 300;
    void *parameters[] = {&ns, &counter};
    CHECK(cuLaunchKernel(count, 1, 1, 1, 1, 1, 1, 0, stream, parameters, NULL));
}

static void copy(void) { CHECK(cuMemcpyDtoDAsync_v2(scratch + BYTES, scratch, BYTES, stream)); }

static void clear(void) { CHECK(cuMemsetD8Async(scratch, 0, BYTES, stream)); }

static void build(Handle *executable) {
    Handle graph;
    int shape = rand() % 4;
    if (*executable) CHECK(cuGraphExecDestroy(*executable));
    CHECK(cuStreamBeginCapture_v2(stream, THREAD_LOCAL_CAPTURE));
    for (int node = 0; node < NODES; node++) {
        launch();
        if (shape == 0) copy();
        if (shape == 1) clear();
    }
    CHECK(cuStreamEndCapture(stream, &graph));
    CHECK(cuGraphInstantiateWithFlags(executable, graph, 0));
    CHECK(cuGraphDestroy(graph));
}

/* Returns what it adds to the counter. */
static uint32_t step(Handle *executable) {
    int choice = rand() % 100;
    if (choice < 2) build(executable);
    else if (choice < 3) CHECK(cuGraphUpload(*executable, stream));
    else if (choice < 40) copy();
    else if (choice < 50) clear();
    else if (choice < 60) return launch(), 1;
    else {
        CHECK(cuGraphLaunch(*executable, stream));
        return NODES;
    }
    return 0;
}

static void run_round(Handle *executable) {
    uint32_t expected = 0, found;
    CHECK(cuMemsetD8Async(counter, 0, sizeof found, stream));
    for (int i = 0; i < STEPS; i++) expected += step(executable);
    CHECK(cuMemcpyDtoHAsync_v2(&found, counter, sizeof found, stream));
    CHECK(cuStreamSynchronize(stream));
    if (found == expected || IS_SIMULATED) return;
    fprintf(stderr, "a round counted %u, not %u\n", found, expected);
    _exit(1);
}

int main(int argc, char **argv) {
    if (argc != 2) return fprintf(stderr, "usage: %s SECONDS\n", argv[0]), 64;
    alarm(HANG_SECONDS);
    srand(getpid());
    Handle context, module = start_cuda(&context, BLOCKING_SYNC, PTX);
    CHECK(cuModuleGetFunction(&count, module, "count"));
    CHECK(cuStreamCreate(&stream, NON_BLOCKING));
    CHECK(cuMemAlloc_v2(&counter, 4));
    CHECK(cuMemAlloc_v2(&scratch, 2 * BYTES));
    for (int i = 0; i < GRAPHS; i++) build(&graphs[i]);
    double end = now() + atof(argv[1]);
    for (int graph = 0; now() < end && access("stop", F_OK); alarm(HANG_SECONDS)) {
        if (rand() % ROUNDS_A_GRAPH == 0) graph = rand() % GRAPHS;
        run_round(&graphs[graph]);
        usleep(rand() % REST_MICROSECONDS);
    }
    puts("{\"result\": 1}");
}
