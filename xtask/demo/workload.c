/* The demo's workload: a pretend training loop on the CUDA driver API.
 *
 * It needs no CUDA toolkit: the driver is loaded by name, and compiles the kernels from PTX.
 * With --device it only prints the driver's CUDA version and the GPU's name, or fails. */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A kernel that spins for as many nanoseconds as its parameter says. */
#define KERNEL(name)                                                                               \
    ".visible .entry " name "(.param .u64 duration_ns)\n"                                          \
    "{\n"                                                                                          \
    "    .reg .u64 now, end;\n"                                                                    \
    "    .reg .pred early;\n"                                                                      \
    "    ld.param.u64 end, [duration_ns];\n"                                                       \
    "    mov.u64 now, %globaltimer;\n"                                                             \
    "    add.u64 end, end, now;\n"                                                                 \
    "spin:\n"                                                                                      \
    "    mov.u64 now, %globaltimer;\n"                                                             \
    "    setp.lt.u64 early, now, end;\n"                                                           \
    "    @early bra spin;\n"                                                                       \
    "    ret;\n"                                                                                   \
    "}\n"

static const char PTX[] = ".version 7.0\n.target sm_50\n.address_size 64\n" KERNEL("matmul")
    KERNEL("softmax") KERNEL("layer_norm") KERNEL("adam_update");

enum { STEPS = 40, LAYERS = 4, EVALUATE_EVERY = 4, BATCH_BYTES = 8 << 20 };

static void *driver, *module, *stream, *evaluation;
static uint64_t device_batch;
static char batch[BATCH_BYTES];

static void *symbol(const char *name) {
    void *found = dlsym(driver, name);
    if (!found) {
        fprintf(stderr, "the CUDA driver has no %s\n", name);
        exit(1);
    }
    return found;
}

static void check(const char *name, int status) {
    if (status != 0) {
        fprintf(stderr, "%s failed with CUDA error %d\n", name, status);
        exit(1);
    }
}

/* Calls a driver function, given its parameters' types. */
#define CU(name, types, ...) check(#name, ((int(*) types)symbol(#name))(__VA_ARGS__))

static void *function(const char *kernel) {
    void *found;
    CU(cuModuleGetFunction, (void **, void *, const char *), &found, module, kernel);
    return found;
}

/* A macro, so that the report's source lines are those of its callers. */
#define LAUNCH(kernel, microseconds)                                                               \
    CU(cuLaunchKernel, (void *, int, int, int, int, int, int, int, void *, void **, void **),      \
       function(kernel), 8, 1, 1, 128, 1, 1, 0, stream,                                            \
       (void *[]){&(uint64_t){1000 * (microseconds)}}, NULL)

static void linear(uint64_t width) { LAUNCH("matmul", 100 * width); }

static void attention(void) {
    LAUNCH("layer_norm", 30);
    linear(3);
    LAUNCH("softmax", 120);
    linear(1);
}

static void feed_forward(void) {
    LAUNCH("layer_norm", 30);
    linear(4);
    linear(4);
}

static void forward(void) {
    for (int layer = 0; layer < LAYERS; layer++) {
        attention();
        feed_forward();
    }
}

static void backward(void) {
    for (int layer = 0; layer < LAYERS; layer++) {
        linear(16);
        LAUNCH("softmax", 200);
        LAUNCH("layer_norm", 90);
    }
}

static void optimizer_step(void) { LAUNCH("adam_update", 1500); }

static void load_batch(void) {
    CU(cuMemcpyHtoDAsync_v2, (uint64_t, const void *, size_t, void *), device_batch, batch,
       sizeof batch, stream);
}

static void read_loss(void) {
    float loss;
    CU(cuStreamSynchronize, (void *), stream);
    CU(cuMemcpyDtoH_v2, (void *, uint64_t, size_t), &loss, device_batch, sizeof loss);
}

static void train_step(void) {
    load_batch();
    forward();
    backward();
    optimizer_step();
    read_loss();
}

static void capture_evaluation(void) {
    void *graph;
    CU(cuStreamBeginCapture_v2, (void *, int), stream, 0);
    forward();
    CU(cuStreamEndCapture, (void *, void **), stream, &graph);
    CU(cuGraphInstantiateWithFlags, (void **, void *, uint64_t), &evaluation, graph, 0);
}

static void evaluate(void) {
    CU(cuGraphLaunch, (void *, void *), evaluation, stream);
    read_loss();
}

static int find_device(void) {
    int device;
    driver = dlopen("libcuda.so.1", RTLD_NOW);
    if (!driver) {
        fprintf(stderr, "%s\n", dlerror());
        exit(1);
    }
    CU(cuInit, (int), 0);
    CU(cuDeviceGet, (int *, int), &device, 0);
    return device;
}

static void prepare(int device) {
    void *context;
    CU(cuDevicePrimaryCtxRetain, (void **, int), &context, device);
    CU(cuCtxSetCurrent, (void *), context);
    CU(cuModuleLoadData, (void **, const void *), &module, PTX);
    CU(cuStreamCreate, (void **, int), &stream, 0);
    CU(cuMemAlloc_v2, (uint64_t *, size_t), &device_batch, sizeof batch);
}

int main(int argc, char **argv) {
    int device = find_device();
    if (argc > 1 && strcmp(argv[1], "--device") == 0) {
        char name[256];
        int version;
        CU(cuDriverGetVersion, (int *), &version);
        CU(cuDeviceGetName, (char *, int, int), name, sizeof name, device);
        printf("%d %s\n", version / 1000, name);
        return 0;
    }
    prepare(device);
    capture_evaluation();
    for (int step = 1; step <= STEPS; step++) {
        train_step();
        if (step % EVALUATE_EVERY == 0) {
            evaluate();
        }
    }
    CU(cuMemFree_v2, (uint64_t), device_batch);
    return 0;
}
