// Launches kernels in many configurations, and prints the driver's occupancy for each.
// The launch at index i has a grid of i + 1 blocks.
#include <dlfcn.h>

#include <initializer_list>

#include "common.cuh"

using Occupancy = int (*)(int *blocks, cudaFunction_t function, int threads, size_t shared_bytes);

// Keeps LIVE values in registers, and has SHARED floats of static shared memory.
template <int LIVE, int SHARED> __global__ void hungry(volatile float *data, int rounds) {
    __shared__ volatile float tile[SHARED];
    float values[LIVE];
#pragma unroll
    for (int i = 0; i < LIVE; i++) values[i] = data[i];
    for (int round = 0; round < rounds; round++) {
        tile[round % SHARED] = values[0];
#pragma unroll
        for (int i = 0; i < LIVE; i++) values[i] = values[i] * values[(i + 1) % LIVE] + tile[0];
    }
#pragma unroll
    for (int i = 0; i < LIVE; i++) data[i] = values[i];
}

int main() {
    float *data;
    CHECK(cudaMalloc(&data, 4096));
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    auto occupancy = (Occupancy)dlsym(driver, "cuOccupancyMaxActiveBlocksPerMultiprocessor");
    if (!occupancy) return 1;

    int launches = 0;
    std::printf("{\"blocks_per_sm\": [");
    for (auto kernel : {hungry<2, 1>, hungry<30, 1>, hungry<50, 250>, hungry<80, 1>, hungry<150, 3000>}) {
        cudaFunction_t function;
        cudaFuncAttributes attributes;
        CHECK(cudaGetFuncBySymbol(&function, (const void *)kernel));
        CHECK(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, 50000));
        CHECK(cudaFuncGetAttributes(&attributes, kernel));
        for (int threads : {1, 32, 33, 96, 128, 200, 256, 384, 640, 1024}) {
            for (int shared_bytes : {0, 1, 6273, 20000, 50000}) {
                if (threads > attributes.maxThreadsPerBlock) continue;
                int blocks;
                if (occupancy(&blocks, function, threads, shared_bytes) != 0) return 1;
                std::printf("%s%d", launches++ ? ", " : "", blocks);
                kernel<<<launches, threads, shared_bytes>>>(data, 1);
                CHECK(cudaGetLastError());
            }
        }
    }
    CHECK(cudaDeviceSynchronize());
    std::printf("]}\n");
}
