// Kernels of one stream that overlap, since each lets the next begin at once.
#include "common.cuh"

constexpr int LAUNCHES = 200;
constexpr long long CYCLES = 400000;

__global__ void early() {
    cudaTriggerProgrammaticLaunchCompletion();
    for (long long start = clock64(); clock64() - start < CYCLES;) continue;
    cudaGridDependencySynchronize();
}

int main() {
    cudaLaunchAttribute attribute = {cudaLaunchAttributeProgrammaticStreamSerialization};
    attribute.val.programmaticStreamSerializationAllowed = 1;
    cudaLaunchConfig_t config = {dim3(1), dim3(32), 0, nullptr, &attribute, 1};
    CHECK(cudaStreamCreate(&config.stream));
    for (int i = 0; i < LAUNCHES; i++) CHECK(cudaLaunchKernelEx(&config, early));
    CHECK(cudaStreamSynchronize(config.stream));
    std::printf("{\"launches\": %d}\n", LAUNCHES);
}
