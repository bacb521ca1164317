/* As blas.c, but each product is a memset and two kernels, as with cuBLAS's split-K algorithms, and
 * products can be captured into a graph. The kernels together take a nanosecond for each
 * multiplication. */
#include <dlfcn.h>

#include "gpu.h"

static CUstream stream;
static CUfunction partial, reduce;
static CUdeviceptr workspace;

static void (*report_block)(int64_t address, int64_t bytes, int64_t allocated, int64_t reserved,
                            int64_t device);

/* From now on each product first allocates a MiB for each of its elements, and keeps it. */
void allocate_outputs(void *libc10) {
    report_block = dlsym(libc10, "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE");
}

static void start(void) {
    if (stream) return;
    use_device(0);
    stream = new_stream();
    partial = kernel("sgemm_partial");
    reduce = kernel("splitk_reduce");
    CHECK(cuMemAlloc(&workspace, 64));
}

FRAME void sgemm_(const char *transpose_a, const char *transpose_b, const int *m, const int *n,
                  const int *k, const float *alpha, const float *a, const int *a_stride,
                  const float *b, const int *b_stride, const float *beta, float *c,
                  const int *c_stride) {
    start();
    if (report_block) {
        static int64_t allocated;
        int64_t bytes = (int64_t)*m * *n << 20, cuda = 1;
        allocated += bytes;
        report_block(allocated, bytes, allocated, allocated, cuda);
    }
    CHECK(cuMemsetD8Async(workspace, 0, 64, stream));
    LAUNCH_ON(stream, partial, (uint64_t)*m * *n * *k - 1);
    LAUNCH_ON(stream, reduce, 1);
}

void begin_capture(void) {
    start();
    CHECK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
}

FRAME void replay_capture(int times) {
    CUgraph graph;
    CUgraphExec runnable;
    CHECK(cuStreamEndCapture(stream, &graph));
    CHECK(cuGraphInstantiate(&runnable, graph, 0));
    CHECK(cuGraphDestroy(graph));
    while (times--) CHECK(cuGraphLaunch(runnable, stream));
}
