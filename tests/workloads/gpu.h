/* What the workloads share. Each links to libcuda alone, and knows nothing of gpufl. */
#pragma once

#include <cuda.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* A function that keeps its own frame and its own name, however the rest is optimized. */
#define FRAME __attribute__((noipa, optimize("no-optimize-sibling-calls")))

#define CHECK(call)                                                                                \
    do {                                                                                           \
        CUresult result = (call);                                                                  \
        if (result != CUDA_SUCCESS) {                                                               \
            fprintf(stderr, "%s:%d: %s gave %d\n", __FILE__, __LINE__, #call, result);             \
            _exit(70);                                                                             \
        }                                                                                          \
    } while (0)

/* These are macros so that the function that uses one is the driver's direct caller. */
#define LAUNCH_ON(stream, function, nanoseconds)                                                   \
    do {                                                                                           \
        uint64_t duration = (nanoseconds);                                                         \
        void *params[] = {&duration};                                                              \
        CHECK(cuLaunchKernel(function, 1, 1, 1, 32, 1, 1, 0, stream, params, NULL));               \
    } while (0)
#define LAUNCH(function, nanoseconds) LAUNCH_ON(NULL, function, nanoseconds)

/* Makes a device's primary context current on this thread. */
static inline CUcontext use_device(int ordinal) {
    CUcontext context;
    CHECK(cuInit(0));
    CHECK(cuDevicePrimaryCtxRetain(&context, ordinal));
    CHECK(cuCtxSetCurrent(context));
    return context;
}

static inline CUfunction kernel(const char *name) {
    CUmodule module;
    CUfunction function;
    CHECK(cuModuleLoadData(&module, ""));
    CHECK(cuModuleGetFunction(&function, module, name));
    return function;
}

static inline CUstream new_stream(void) {
    CUstream stream;
    CHECK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    return stream;
}

/* Tells the test that a point was reached. */
static inline void say(const char *line) {
    puts(line);
    fflush(stdout);
}

struct scenario {
    const char *name;
    void (*run)(char **arguments);
};

/* Defines `main`, which runs the scenario that its first argument names, then waits for the GPU. */
#define SCENARIOS(...)                                                                             \
    FRAME int main(int argc, char **argv) {                                                        \
        static const struct scenario all[] = {__VA_ARGS__};                                        \
        for (size_t i = 0; argc > 1 && i < sizeof all / sizeof *all; i++) {                        \
            if (strcmp(argv[1], all[i].name)) continue;                                            \
            use_device(0);                                                                         \
            all[i].run(argv + 2);                                                                  \
            CHECK(cuCtxSynchronize());                                                             \
            say("done");                                                                           \
            return 0;                                                                              \
        }                                                                                          \
        fprintf(stderr, "usage: %s SCENARIO [ARGUMENT]...\n", argv[0]);                            \
        return 64;                                                                                 \
    }
#define SCENARIO(function) {#function, function}
