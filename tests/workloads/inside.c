/* Launches the kernels of a real cubin, whose path is each scenario's argument. */
#include <fcntl.h>
#include <nvtx3/nvToolsExt.h>
#include <poll.h>
#include <sys/mman.h>

#include "gpu.h"

enum { MILLISECOND = 1000000 };
static CUfunction chase, fill;

static void load(const char *path) {
    CUmodule module;
    int file = open(path, O_RDONLY);
    void *cubin = mmap(NULL, lseek(file, 0, SEEK_END), PROT_READ, MAP_PRIVATE, file, 0);
    CHECK(cuModuleLoadData(&module, cubin));
    CHECK(cuModuleGetFunction(&chase, module, "_Z5chasePKjPjj"));
    CHECK(cuModuleGetFunction(&fill, module, "fill"));
}

/* Half a warp, and in the simulation eight times the sectors that it needs. */
#define CHASE(stream)                                                                              \
    CHECK(cuLaunchKernel(chase, 8, 1, 1, 16, 1, 1, 0, stream, (void *[]){&(uint64_t){MILLISECOND}}, NULL))

FRAME static void thrice(void) {
    nvtxRangePushA("thrice");
    for (int launch = 0; launch < 3; launch++) CHASE(NULL);
    nvtxRangePop();
}

FRAME static void in_graph(void) {
    CUstream stream = new_stream();
    CUgraph graph;
    CUgraphExec exec;
    CHECK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    CHASE(stream);
    CHECK(cuStreamEndCapture(stream, &graph));
    CHECK(cuGraphInstantiate(&exec, graph, 0));
    CHECK(cuGraphLaunch(exec, stream));
}

FRAME static void sites(char **arguments) {
    load(arguments[0]);
    thrice();
    LAUNCH(fill, 2 * MILLISECOND);
    in_graph();
    LAUNCH(kernel("ncclDevKernel_AllReduce"), MILLISECOND);
}

/* Keeps the GPU busy until its input ends. */
FRAME static void busy(char **arguments) {
    load(arguments[0]);
    say("ready");
    while (!poll(&(struct pollfd){STDIN_FILENO, POLLIN}, 1, 0)) {
        CHASE(NULL);
        CHECK(cuCtxSynchronize());
    }
}

SCENARIOS(SCENARIO(sites), SCENARIO(busy))
