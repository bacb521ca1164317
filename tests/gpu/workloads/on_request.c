/* Does what each line of input asks, and answers with the number of kernels that have counted.
 *
 *   begin    begins a capture, and captures half of the graph
 *   end      captures the other half, and instantiates the graph
 *   replay   replays the graph
 *   upload   uploads the graph
 *   profile  launches under a profiler that looks CUPTI up and finalizes it, as XLA's does
 *   launch   launches as many kernels as the graph has
 *   spin     starts a kernel that runs until it is released
 *   release  launches, and only then releases that kernel, as a collective's peer would */
#include <dlfcn.h>
#include <string.h>

#include "driver_api.h"

enum { HALF = 10, REPLAYS = 100 };

/* The spinning kernel gives up after `ns`, so that a job that hangs does not keep the GPU. */
static const char PTX[] = PTX_HEADER COUNT_KERNEL
    ".visible .entry spin(.param .u64 ns, .param .u64 flag) {\n"
    "  .reg .u64 %address, %end, %now; .reg .u32 %released; .reg .pred %again;\n"
    "  ld.param.u64 %address, [flag]; ld.param.u64 %end, [ns];\n"
    "  mov.u64 %now, %globaltimer; add.u64 %end, %end, %now;\n"
    "again:\n"
    "  ld.volatile.u32 %released, [%address]; mov.u64 %now, %globaltimer;\n"
    "  setp.eq.u32 %again, %released, 0; setp.lt.and.u64 %again, %now, %end, %again;\n"
    "  @%again bra again;\n"
    "  ret;\n}\n";

static Handle count, spin, stream, side, executable;
static uint64_t counter;
static volatile struct { uint32_t counted, released; } *host;

FRAME static void start(Handle kernel, Handle on, uint64_t ns, uint64_t address) {
    CHECK(cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, on, (void *[]){&ns, &address}, NULL));
}

FRAME static void launch(int kernels) {
    while (kernels--) start(count, stream, 300, counter);
}

FRAME static void begin_capture(void) {
    CHECK(cuStreamBeginCapture_v2(stream, THREAD_LOCAL_CAPTURE));
    launch(HALF);
}

FRAME static void end_capture(void) {
    Handle graph;
    launch(HALF);
    CHECK(cuStreamEndCapture(stream, &graph));
    CHECK(cuGraphInstantiateWithFlags(&executable, graph, 0));
    CHECK(cuGraphDestroy(graph));
}

FRAME static void replay(void) {
    for (int i = 0; i < REPLAYS; i++) CHECK(cuGraphLaunch(executable, stream));
}

/* Reads the counter, and clears it. */
static uint32_t take_count(void) {
    CHECK(cuMemcpyDtoHAsync_v2((void *)&host->counted, counter, 4, stream));
    CHECK(cuMemsetD8Async(counter, 0, 4, stream));
    CHECK(cuStreamSynchronize(stream));
    return host->counted;
}

static void lend_buffer(void **buffer, size_t *bytes, size_t *most_records) {
    *buffer = malloc(*bytes = 1 << 20), *most_records = 0;
}

static void take_buffer(Handle context, uint32_t stream_id, void *buffer) { free(buffer); }

#define CUPTI(name, ...) CHECK(((int (*)(size_t, size_t))dlsym(cupti, name))(__VA_ARGS__))

static uint32_t profile(void) {
    enum { CONCURRENT_KERNEL = 10 };
    void *cupti = dlopen("libcupti.so.13", RTLD_NOW | RTLD_NOLOAD);
    if (!cupti) cupti = dlopen("libcupti.so.12", RTLD_NOW | RTLD_NOLOAD);
    CUPTI("cuptiActivityRegisterCallbacks", (size_t)lend_buffer, (size_t)take_buffer);
    CUPTI("cuptiActivityEnable", CONCURRENT_KERNEL, 0);
    launch(2 * HALF);
    uint32_t counted = take_count();
    CUPTI("cuptiActivityFlushAll", 0, 0);
    CUPTI("cuptiFinalize", 0, 0);
    return counted;
}

static uint32_t serve(const char *line) {
    if (!strcmp(line, "profile\n")) return profile();
    if (!strcmp(line, "upload\n")) CHECK(cuGraphUpload(executable, stream));
    if (!strcmp(line, "begin\n")) return begin_capture(), 0;
    if (!strcmp(line, "end\n")) end_capture();
    if (!strcmp(line, "replay\n")) replay();
    if (!strcmp(line, "spin\n")) {
        host->released = 0;
        start(spin, side, (IS_SIMULATED ? 3 : 30) * 1000000000ull, (uint64_t)&host->released);
    }
    int is_release = !strcmp(line, "release\n");
    if (is_release || !strcmp(line, "launch\n")) launch(2 * HALF);
    uint32_t counted = take_count();
    if (is_release) {
        host->released = 1;
        CHECK(cuStreamSynchronize(side));
    }
    return counted;
}

int main(void) {
    Handle context, module = start_cuda(&context, 0, PTX);
    CHECK(cuModuleGetFunction(&count, module, "count"));
    CHECK(cuModuleGetFunction(&spin, module, "spin"));
    CHECK(cuStreamCreate(&stream, NON_BLOCKING));
    CHECK(cuStreamCreate(&side, NON_BLOCKING));
    CHECK(cuMemAlloc_v2(&counter, 4));
    CHECK(cuMemAllocHost_v2((void **)&host, sizeof *host));
    /* A kernel's first launch can wait for the whole GPU, so it must not come beside the spin. */
    serve("launch\n");
    setlinebuf(stdout);
    printf("{\"simulated\": %d}\n", IS_SIMULATED);
    for (char line[64]; fgets(line, sizeof line, stdin);) printf("{\"counted\": %u}\n", serve(line));
}
