// What the CUDA C++ workloads share. Each ends by printing its facts as one line of JSON.
#pragma once

#include <cstdio>
#include <cstdlib>

#include <cuda_runtime.h>

using u64 = unsigned long long;

// A call site keeps its own frame and its plain name, whatever the optimizer would like.
#define SITE extern "C" __attribute__((noinline, noclone))

#define CHECK(call)                                                                                \
    do {                                                                                           \
        cudaError_t status = (call);                                                               \
        if (status != cudaSuccess) {                                                               \
            std::fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, cudaGetErrorString(status));   \
            std::exit(1);                                                                          \
        }                                                                                          \
    } while (0)
