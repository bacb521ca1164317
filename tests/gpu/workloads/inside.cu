// Kernels whose behaviour inside is known. Build it with -lineinfo.
#include <vector>

#include "common.cuh"

constexpr int BLOCK = 256, THREADS = 1 << 20, STRIDE = 8, ROUNDS = 2000;
constexpr unsigned LINKS = 1 << 26, HOPS = 100000;
constexpr size_t COPY_BYTES = 1ull << 30;

__device__ int thread_index() { return blockIdx.x * blockDim.x + threadIdx.x; }

constexpr int CHASE_LINE = __LINE__ + 4;
__global__ void chase(const unsigned *links, unsigned *out) {
    unsigned at = blockIdx.x * 7919;
#pragma unroll 1
    for (unsigned hop = 0; hop < HOPS; hop++) at = links[at];
    out[blockIdx.x] = at;
}

// The lanes that `mask` selects do all the work.
__device__ void iterate(float *out, int mask) {
    if (threadIdx.x & mask) return;
    float value = threadIdx.x;
#pragma unroll 1
    for (int round = 0; round < ROUNDS; round++) value = value * 0.5f + 1.0f;
    out[thread_index()] = value;
}

__global__ void divergent(float *out, int mask) { iterate(out, mask); }
__global__ void uniform(float *out, int mask) { iterate(out, mask); }

constexpr int STRIDED_LINE = __LINE__ + 2;
__global__ void strided(const float *in, float *out) {
    out[thread_index()] = in[thread_index() * STRIDE];
}

__global__ void coalesced(const float *in, float *out) { out[thread_index()] = in[thread_index()]; }
__global__ void big_copy(const uint4 *in, uint4 *out) { out[thread_index()] = in[thread_index()]; }

__global__ void link_up(unsigned *links) {
    links[thread_index()] = (thread_index() * 1664525u + 1013904223u) % LINKS;
}

SITE void chase_directly(const unsigned *links, unsigned *out) {
    for (int launch = 0; launch < 6; launch++) chase<<<128, 1>>>(links, out);
    CHECK(cudaDeviceSynchronize());
}

SITE void chase_in_graph(const unsigned *links, unsigned *out) {
    cudaStream_t stream;
    cudaGraph_t graph;
    cudaGraphExec_t exec;
    CHECK(cudaStreamCreate(&stream));
    CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    chase<<<128, 1, 0, stream>>>(links, out);
    CHECK(cudaStreamEndCapture(stream, &graph));
    CHECK(cudaGraphInstantiate(&exec, graph));
    for (int replay = 0; replay < 2; replay++) CHECK(cudaGraphLaunch(exec, stream));
    CHECK(cudaDeviceSynchronize());
}

int main() {
    unsigned *links, *ends;
    float *in, *out;
    CHECK(cudaMalloc(&links, LINKS * sizeof *links));
    CHECK(cudaMalloc(&ends, 128 * sizeof *ends));
    CHECK(cudaMalloc(&in, COPY_BYTES));
    CHECK(cudaMalloc(&out, COPY_BYTES));
    CHECK(cudaMemset(in, 1, COPY_BYTES));
    link_up<<<LINKS / BLOCK, BLOCK>>>(links);
    big_copy<<<COPY_BYTES / sizeof(uint4) / BLOCK, BLOCK>>>((uint4 *)in, (uint4 *)out);
    strided<<<THREADS / BLOCK, BLOCK>>>(in, out);
    coalesced<<<THREADS / BLOCK, BLOCK>>>(in, out);
    uniform<<<THREADS / BLOCK, BLOCK>>>(out, 0);
    divergent<<<THREADS / BLOCK, BLOCK>>>(out, 1);
    chase_directly(links, ends);
    chase_in_graph(links, ends);

    std::vector<unsigned> results(256);
    CHECK(cudaMemcpy(&results[0], ends, 128 * sizeof *ends, cudaMemcpyDeviceToHost));
    CHECK(cudaMemcpy(&results[128], out, 128 * sizeof *out, cudaMemcpyDeviceToHost));
    u64 result = 0;
    for (unsigned value : results) result = result * 31 + value;
    std::printf("{\"result\": %llu, \"chase_line\": %d, \"strided_line\": %d, \"copy_bytes\": %zu}\n",
                result, CHASE_LINE, STRIDED_LINE, COPY_BYTES);
}
