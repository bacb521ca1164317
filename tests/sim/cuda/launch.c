/* Kernel launches. A kernel runs for as many nanoseconds as its first parameter, a u64, says. */

/* The real entry points begin with `push rbp`, which the kernel emulates cheaply under a uprobe. */
#pragma GCC optimize("no-omit-frame-pointer", "no-shrink-wrap")

#include "driver.h"

enum { DEFAULT_DURATION_NS = 1000 };

struct sim_work sim_kernel(CUfunction function, const unsigned dimensions[6], unsigned shared,
                           void **params) {
    struct sim_work work = {.kind = SIM_KERNEL,
                            .name = function->name,
                            .duration = params ? *(uint64_t *)params[0] : DEFAULT_DURATION_NS,
                            .dynamic_shared = shared};
    memcpy(work.grid, dimensions, sizeof work.grid);
    memcpy(work.block, dimensions + 3, sizeof work.block);
    return work;
}

static CUresult launch(struct sim_call *call, CUfunction function, const unsigned dimensions[6],
                       unsigned shared, CUstream stream, void **params) {
    if (!function) return CUDA_ERROR_INVALID_HANDLE;
    for (int i = 0; i < 6; i++)
        if (!dimensions[i]) return CUDA_ERROR_INVALID_VALUE;
    struct sim_work work = sim_kernel(function, dimensions, shared, params);
    return sim_submit(call, stream, &work);
}

#define LAUNCH(api, signature, arguments, body)                                                    \
    DEFINE(api, false, signature, arguments, f ? f->name : NULL, body)                             \
    DEFINE(api##_ptsz, true, signature, arguments, f ? f->name : NULL, body)

#define SHAPE unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz
#define DIMENSIONS ((unsigned[]){gx, gy, gz, bx, by, bz})

LAUNCH(cuLaunchKernel,
       (CUfunction f, SHAPE, unsigned shared, CUstream stream, void **args, void **extra),
       (f, gx, gy, gz, bx, by, bz, shared, stream, args, extra),
       launch(&call, f, DIMENSIONS, shared, STREAM(stream), args))

LAUNCH(cuLaunchCooperativeKernel,
       (CUfunction f, SHAPE, unsigned shared, CUstream stream, void **args),
       (f, gx, gy, gz, bx, by, bz, shared, stream, args),
       launch(&call, f, DIMENSIONS, shared, STREAM(stream), args))

LAUNCH(cuLaunchKernelEx, (const CUlaunchConfig *c, CUfunction f, void **args, void **extra),
       (c, f, args, extra),
       launch(&call, f,
              ((unsigned[]){c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY,
                            c->blockDimZ}),
              c->sharedMemBytes, STREAM(c->hStream), args))

CUresult sim_replay(struct sim_call *, CUgraphExec, CUstream);
TWINS(cuGraphLaunch, _ptsz, (CUgraphExec exec, CUstream stream), (exec, stream),
      sim_replay(&call, exec, STREAM(stream)))
