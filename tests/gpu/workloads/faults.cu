// One small program for each finding: `faults KIND planted` or `faults KIND mended`.
#include <chrono>
#include <cstring>
#include <thread>
#include <vector>

#include "common.cuh"

using namespace std::chrono;

constexpr u64 US = 1000, MS = 1000 * US;
constexpr size_t BATCH_BYTES = 32 << 20;

// Runs the statement that the report should blame.
#define BLAMED(...) (blamed_line = __LINE__, __VA_ARGS__)

static int blamed_line, full_grid;
static char *on_device, *pinned;

__global__ void work(u64 ns) {
    u64 began, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(began));
    do {
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    } while (now - began < ns);
}

static void host_work(u64 ns) {
    for (auto end = steady_clock::now() + nanoseconds(ns); steady_clock::now() < end;) {
    }
}

static void upload(const char *from, size_t bytes) {
    CHECK(BLAMED(cudaMemcpyAsync(on_device, from, bytes, cudaMemcpyHostToDevice)));
}

SITE void launch_bound(bool planted) {
    for (int step = 0; step < (planted ? 20000 : 1000); step++) {
        host_work(10 * US);
        BLAMED(work<<<full_grid, 128>>>(planted ? 0 : 300 * US));
    }
}

SITE void wait_in_loop(bool planted) {
    for (int step = 0; step < 500; step++) {
        host_work(200 * US);
        work<<<full_grid, 128>>>(500 * US);
        float loss;
        if (planted) {
            CHECK(BLAMED(cudaMemcpy(&loss, on_device, sizeof loss, cudaMemcpyDeviceToHost)));
        }
    }
}

SITE void pageable_copies(bool planted) {
    std::vector<char> pageable(BATCH_BYTES, 1);
    for (int step = 0; step < 60; step++) {
        upload(planted ? pageable.data() : pinned, BATCH_BYTES);
        work<<<full_grid, 128>>>(3 * MS);
    }
}

SITE void starved_input(bool planted) {
    for (int step = 0; step < 30; step++) {
        std::this_thread::sleep_for(milliseconds(planted ? 20 : 2));
        upload(pinned, 1 << 20);
        work<<<full_grid, 128>>>(10 * MS);
    }
}

SITE void slow_host_code(bool planted) {
    for (int step = 0; step < 30; step++) {
        host_work((planted ? 20 : 2) * MS);
        BLAMED(work<<<full_grid, 128>>>(10 * MS));
    }
}

SITE void small_grid(bool planted) {
    for (int step = 0; step < 100; step++) {
        BLAMED(work<<<planted ? 2 : full_grid, 128>>>(3 * MS));
    }
}

int main(int argc, char **argv) {
    const struct {
        const char *name;
        void (*run)(bool planted);
    } programs[] = {
        {"launch_bound", launch_bound},       {"wait_in_loop", wait_in_loop},
        {"pageable_copies", pageable_copies}, {"starved_input", starved_input},
        {"slow_host_code", slow_host_code},   {"small_grid", small_grid},
    };
    for (const auto &program : programs) {
        if (argc == 3 && std::strcmp(argv[1], program.name) == 0) {
            CHECK(cudaDeviceGetAttribute(&full_grid, cudaDevAttrMultiProcessorCount, 0));
            CHECK(cudaMalloc(&on_device, BATCH_BYTES));
            CHECK(cudaMallocHost(&pinned, BATCH_BYTES));
            program.run(std::strcmp(argv[2], "planted") == 0);
            CHECK(cudaDeviceSynchronize());
            std::printf("{\"line\": %d}\n", blamed_line);
            return 0;
        }
    }
    std::fprintf(stderr, "usage: faults KIND planted|mended\n");
    return 2;
}
