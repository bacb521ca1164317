/* Copies, memsets, waits and allocations. */
#include "gpu.h"

enum { KIB = 1024, WAIT_NS = 200000000 };

static char pageable[64 * KIB];

FRAME static void upload(CUdeviceptr to, void *pinned, CUstream stream) {
    CHECK(cuMemcpyHtoD(to, pageable, 16 * KIB));
    CHECK(cuMemcpyHtoDAsync(to, pinned, 32 * KIB, stream));
}

FRAME static void shuffle(CUdeviceptr to, CUdeviceptr from) {
    CHECK(cuMemsetD32(from, 0x07070707, 2 * KIB));
    CHECK(cuMemcpyDtoDAsync(to, from, 4 * KIB, NULL));
}

FRAME static void to_peer(CUdeviceptr from, CUcontext here) {
    CUdeviceptr there;
    CUcontext peer = use_device(1);
    CHECK(cuMemAlloc(&there, 64 * KIB));
    CHECK(cuCtxSetCurrent(here));
    CHECK(cuMemcpyPeerAsync(there, peer, from, here, 2 * KIB, NULL));
}

FRAME static void download(CUdeviceptr from) { CHECK(cuMemcpyDtoH(pageable, from, KIB)); }

FRAME static void copies(char **arguments) {
    CUdeviceptr first, second;
    void *pinned;
    CHECK(cuMemAlloc(&first, 64 * KIB));
    CHECK(cuMemAlloc(&second, 64 * KIB));
    CHECK(cuMemHostAlloc(&pinned, 64 * KIB, 0));
    upload(first, pinned, new_stream());
    shuffle(second, first);
    to_peer(second, use_device(0));
    download(second);
    /* An empty copy leaves no record, and none is lost. */
    CHECK(cuMemcpyHtoDAsync(first, pinned, 0, NULL));
    printf("%d\n", pageable[KIB - 1]);
}

FRAME static void on_stream(CUstream stream) { CHECK(cuStreamSynchronize(stream)); }
FRAME static void on_event(CUevent event) { CHECK(cuEventSynchronize(event)); }
FRAME static void on_device(void) { CHECK(cuCtxSynchronize()); }

/* Each kind of wait, behind a kernel of its own. */
FRAME static void waits(char **arguments) {
    CUstream stream = new_stream();
    CUdeviceptr memory;
    CUevent event;
    CHECK(cuMemAlloc(&memory, KIB));
    CHECK(cuEventCreate(&event, 0));
    LAUNCH_ON(stream, kernel("cuStreamSynchronize"), WAIT_NS);
    /* Asking is not waiting. */
    cuStreamQuery(stream);
    on_stream(stream);
    LAUNCH_ON(stream, kernel("cuEventSynchronize"), WAIT_NS);
    CHECK(cuEventRecord(event, stream));
    on_event(event);
    LAUNCH(kernel("cuMemcpyDtoH"), WAIT_NS);
    download(memory);
    LAUNCH_ON(stream, kernel("cuCtxSynchronize"), WAIT_NS);
    on_device();
    say("done");
    exit(0);
}

FRAME static void weights(void) {
    CUdeviceptr memory;
    for (int i = 0; i < 3; i++) CHECK(cuMemAlloc(&memory, 1024 * KIB));
    CHECK(cuMemFree(memory));
    /* An allocation that fails is not one. */
    if (!cuMemAlloc(&memory, 1ull << 50)) exit(1);
}

FRAME static void scratch(void) {
    CUdeviceptr memory;
    CHECK(cuMemAllocAsync(&memory, 4 * KIB, NULL));
    CHECK(cuMemFreeAsync(memory, NULL));
    CHECK(cuMemAllocManaged(&memory, 8 * KIB, CU_MEM_ATTACH_GLOBAL));
}

FRAME static void staging(void) {
    void *memory;
    CHECK(cuMemHostAlloc(&memory, 2 * KIB, 0));
    CHECK(cuMemFreeHost(memory));
}

FRAME static void allocations(char **arguments) {
    weights();
    scratch();
    staging();
    LAUNCH(kernel("use"), 1000);
}

SCENARIOS(SCENARIO(copies), SCENARIO(waits), SCENARIO(allocations))
