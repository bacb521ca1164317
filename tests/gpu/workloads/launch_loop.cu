// Launches an empty kernel as fast as one thread can.
#include <chrono>

#include "common.cuh"

constexpr int LAUNCHES = 500000;

__global__ void empty() {}

SITE void launch_loop(cudaStream_t stream) {
    for (int i = 0; i < LAUNCHES; i++) {
        empty<<<1, 1, 0, stream>>>();
    }
    CHECK(cudaGetLastError());
    CHECK(cudaStreamSynchronize(stream));
}

int main() {
    cudaStream_t stream;
    CHECK(cudaStreamCreate(&stream));
    auto start = std::chrono::steady_clock::now();
    launch_loop(stream);
    std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    std::printf("{\"launches\": %d, \"seconds\": %f}\n", LAUNCHES, elapsed.count());
}
