// Allocates, fills, copies and waits, each from its own function and with its own odd size.
#include "common.cuh"

constexpr size_t CAPACITY = (32 << 20) + 512;
constexpr int REPEATS = 5;

static char *device, *other, *pinned, *pageable;
static cudaStream_t stream;

SITE void allocate_buffers() {
    CHECK(cudaMalloc(&device, CAPACITY));
    CHECK(cudaMalloc(&other, CAPACITY));
}

SITE void upload_pinned(size_t bytes) {
    CHECK(cudaMemcpyAsync(device, pinned, bytes, cudaMemcpyHostToDevice, stream));
}

SITE void upload_pageable(size_t bytes) {
    CHECK(cudaMemcpy(device, pageable, bytes, cudaMemcpyHostToDevice));
}

SITE void download_pinned(size_t bytes) {
    CHECK(cudaMemcpyAsync(pinned, device, bytes, cudaMemcpyDeviceToHost, stream));
}

SITE void download_pageable(size_t bytes) {
    CHECK(cudaMemcpy(pageable, device, bytes, cudaMemcpyDeviceToHost));
}

SITE void copy_on_device(size_t bytes) {
    CHECK(cudaMemcpyAsync(other, device, bytes, cudaMemcpyDeviceToDevice, stream));
}

SITE void fill_device(size_t bytes) { CHECK(cudaMemsetAsync(device, 7, bytes, stream)); }

SITE void wait_for_stream() { CHECK(cudaStreamSynchronize(stream)); }

int main() {
    const struct {
        const char *name;
        void (*site)(size_t);
        size_t bytes;
    } transfers[] = {
        {"upload_pinned", upload_pinned, 30000001},
        {"upload_pageable", upload_pageable, 20000003},
        {"download_pinned", download_pinned, 10000019},
        {"download_pageable", download_pageable, 5000011},
        {"copy_on_device", copy_on_device, 25000009},
        {"fill_device", fill_device, 15000017},
    };
    CHECK(cudaStreamCreate(&stream));
    CHECK(cudaMallocHost(&pinned, CAPACITY));
    pageable = static_cast<char *>(std::calloc(CAPACITY, 1));
    allocate_buffers();

    int waits = 0;
    std::printf("{\"bytes\": {");
    for (const auto &transfer : transfers) {
        for (int i = 0; i < REPEATS; i++) {
            transfer.site(transfer.bytes);
        }
        wait_for_stream();
        std::printf("%s\"%s\": %zu", waits++ ? ", " : "", transfer.name, REPEATS * transfer.bytes);
    }
    std::printf("}, \"repeats\": %d, \"waits\": %d, \"allocated\": %zu}\n", REPEATS, waits,
                2 * CAPACITY);
    CHECK(cudaFree(device));
    CHECK(cudaFree(other));
}
