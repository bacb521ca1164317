/* What the C workloads use of the driver API, so that they need no CUDA headers. */
#pragma once

#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

typedef void *Handle;
int cuInit(unsigned), cuDevicePrimaryCtxRetain(Handle *, int), cuCtxSetCurrent(Handle);
int cuModuleLoadData(Handle *, const void *), cuModuleGetFunction(Handle *, Handle, const char *);
int cuStreamCreate(Handle *, unsigned), cuStreamSynchronize(Handle);
int cuStreamBeginCapture_v2(Handle, int), cuStreamEndCapture(Handle, Handle *);
int cuGraphDestroy(Handle), cuGraphExecDestroy(Handle), cuModuleUnload(Handle), cuStreamDestroy_v2(Handle);
int cuGraphInstantiateWithFlags(Handle *, Handle, uint64_t), cuGraphLaunch(Handle, Handle);
int cuGraphUpload(Handle, Handle);
int cuMemAlloc_v2(uint64_t *, size_t), cuMemsetD8Async(uint64_t, unsigned char, size_t, Handle);
int cuMemcpyDtoDAsync_v2(uint64_t, uint64_t, size_t, Handle);
int cuMemcpyHtoDAsync_v2(uint64_t, const void *, size_t, Handle), cuMemAllocHost_v2(void **, size_t);
int cuMemcpyDtoHAsync_v2(void *, uint64_t, size_t, Handle), cuCtxCreate_v2(Handle *, unsigned, int);
int cuLaunchKernel(Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                   Handle, void **, void **);

#define FRAME __attribute__((noipa, optimize("no-optimize-sibling-calls")))
#define CHECK(call)                                                                                \
    do {                                                                                           \
        int result = (call);                                                                       \
        if (result) fprintf(stderr, "%s gave %d\n", #call, result), _exit(70);                     \
    } while (0)

/* The simulated driver runs no kernel, and takes a kernel's first parameter for its duration. */
void cuSimAttach(void) __attribute__((weak));
#define IS_SIMULATED (cuSimAttach != NULL)

#define PTX_HEADER ".version 7.0\n.target sm_75\n.address_size 64\n"
/* Adds one to a counter. */
#define COUNT_KERNEL                                                                               \
    ".visible .entry count(.param .u64 ns, .param .u64 counter) {\n"                               \
    "  .reg .u64 %address; ld.param.u64 %address, [counter];\n"                                    \
    "  red.global.add.u32 [%address], 1;\n"                                                        \
    "  ret;\n}\n"

enum { NON_BLOCKING = 1, THREAD_LOCAL_CAPTURE = 1, BLOCKING_SYNC = 4 };
/* A soak's round that takes this long ends in SIGALRM. */
enum { HANG_SECONDS = 60 };

/* Makes a context, and loads a module into it. */
static inline Handle start_cuda(Handle *context, unsigned flags, const char *ptx) {
    Handle module;
    CHECK(cuInit(0));
    CHECK(cuCtxCreate_v2(context, flags, 0));
    CHECK(cuModuleLoadData(&module, ptx));
    return module;
}

static inline double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}
