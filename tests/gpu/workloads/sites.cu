// Launches one kernel from several functions, each in another way, and times them with CUDA events.
#include <thread>

#include "common.cuh"

// Long enough that the gaps between kernels, which events include, stay far below 1%.
constexpr u64 KERNEL_NS = 2000000;

static u64 *state;
static cudaStream_t stream;

__device__ u64 now_ns() {
    u64 time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}

// Lasts `ns`, and steps `value` so that a missing or repeated launch changes the result.
__global__ void spin(u64 ns, u64 *value) {
    u64 start = now_ns();
    while (now_ns() - start < ns) {
    }
    if (blockIdx.x == 0 && threadIdx.x == 0) {
        *value = *value * 6364136223846793005ull + 1442695040888963407ull;
    }
}

SITE void first_launch() {
    spin<<<1, 32, 0, stream>>>(KERNEL_NS, state);
    CHECK(cudaStreamSynchronize(stream));
}

SITE void launch_plain(int count) {
    for (int i = 0; i < count; i++) {
        spin<<<2, 64, 0, stream>>>(KERNEL_NS, state);
        CHECK(cudaGetLastError());
    }
}

SITE void launch_extended(int count) {
    cudaLaunchConfig_t config = {};
    config.gridDim = dim3(3);
    config.blockDim = dim3(32);
    config.stream = stream;
    for (int i = 0; i < count; i++) {
        CHECK(cudaLaunchKernelEx(&config, spin, u64{KERNEL_NS}, state));
    }
}

SITE void launch_cooperative(int count) {
    u64 ns = KERNEL_NS;
    void *arguments[] = {&ns, &state};
    for (int i = 0; i < count; i++) {
        CHECK(cudaLaunchCooperativeKernel((void *)spin, dim3(4), dim3(32), arguments, 0, stream));
    }
}

SITE void launch_in_thread(int count) {
    for (int i = 0; i < count; i++) {
        spin<<<5, 32, 0, stream>>>(KERNEL_NS, state);
        CHECK(cudaGetLastError());
    }
}

static void start_thread(int count) { std::thread(launch_in_thread, count).join(); }

constexpr int GRAPH_NODES = 4;
static cudaGraphExec_t executable;

SITE void capture_nodes() {
    cudaGraph_t graph;
    CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    for (int i = 0; i < GRAPH_NODES; i++) {
        spin<<<6, 32, 0, stream>>>(KERNEL_NS, state);
    }
    CHECK(cudaStreamEndCapture(stream, &graph));
    CHECK(cudaGraphInstantiateWithFlags(&executable, graph, 0));
    CHECK(cudaGraphDestroy(graph));
}

SITE void replay_graph(int count) {
    for (int i = 0; i < count / GRAPH_NODES; i++) {
        CHECK(cudaGraphLaunch(executable, stream));
    }
}

// Keeps the GPU busy while a site prepares its first launch, so that the events miss that delay.
__global__ void hold(u64 ns) {
    u64 start = now_ns();
    while (now_ns() - start < ns) {
    }
}

static void measure(const char *name, void (*site)(int), int count) {
    cudaEvent_t start, end;
    float ms;
    CHECK(cudaEventCreate(&start));
    CHECK(cudaEventCreate(&end));
    hold<<<1, 1, 0, stream>>>(10 * KERNEL_NS);
    CHECK(cudaEventRecord(start, stream));
    site(count);
    CHECK(cudaEventRecord(end, stream));
    CHECK(cudaEventSynchronize(end));
    CHECK(cudaEventElapsedTime(&ms, start, end));
    std::printf("{\"name\": \"%s\", \"count\": %d, \"event_ns\": %.0f}", name, count, ms * 1e6);
}

int main() {
    CHECK(cudaStreamCreate(&stream));
    CHECK(cudaMalloc(&state, sizeof *state));
    CHECK(cudaMemset(state, 0, sizeof *state));
    first_launch();
    capture_nodes();

    std::printf("{\"sites\": [");
    measure("launch_plain", launch_plain, 90);
    std::printf(", ");
    measure("launch_extended", launch_extended, 30);
    std::printf(", ");
    measure("launch_cooperative", launch_cooperative, 40);
    std::printf(", ");
    measure("launch_in_thread", start_thread, 50);
    std::printf(", ");
    measure("replay_graph", replay_graph, 15 * GRAPH_NODES);

    u64 result;
    CHECK(cudaMemcpy(&result, state, sizeof result, cudaMemcpyDeviceToHost));
    std::printf("], \"result\": %llu}\n", result);
}
