/* What the parts of the simulated libcuda share. */
#pragma once

#include <cupti.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>

#include "../bridge.h"

enum { MAX_DEVICES = 16 };

/* There is no GPU thread. A stream is the time at which its last work ends. */
struct CUstream_st {
    struct sim_handle handle;
    CUcontext context;
    uint64_t idle_at;
    CUgraph capture;
    /* Its context's count of invalidations when the capture began. */
    unsigned invalidations;
    /* The stream whose capture it has joined through an event, and that capture's number. */
    CUstream origin;
    unsigned joined, captures;
};

struct CUctx_st {
    struct sim_handle handle;
    struct CUstream_st default_stream;
    uint64_t idle_at;
    /* How many of its streams are in capture, and how often all its captures were invalidated. */
    atomic_uint captures, invalidations;
};

/* The real one also has its name in its second word. */
struct CUfunc_st {
    void *module;
    const char *name;
};

/* Guards streams and allocations. It is never held during a callback. */
extern pthread_mutex_t sim_lock;
extern _Thread_local CUcontext sim_current;
extern int sim_visible_count;
/* How many streams are in capture. */
extern atomic_int sim_captures;
/* When the last work of any context ends. */
extern _Atomic uint64_t sim_idle_at;

/* The time from one cuptiFinalize to the next. None is ever freed. */
struct sim_stay {
    /* Whether its end freed buffers that the graphs traced in it still point at. */
    atomic_bool broke_graphs;
};
extern struct sim_stay *_Atomic sim_stay;

CUresult sim_enter(struct sim_call *);
CUresult sim_leave(struct sim_call *, CUresult);
void sim_resource(uint32_t cbid, struct sim_resource);
int sim_physical_device(CUdevice);

/* The stream that a handle stands for, or NULL if the thread has no context. */
CUstream sim_stream(CUcontext, CUstream, bool per_thread);
void sim_init_stream(CUstream, CUcontext);
/* Queues work, or adds it to the graph that the stream is capturing. */
CUresult sim_submit(struct sim_call *, CUstream, struct sim_work *);
/* Queues work, and returns whether CUPTI traced it. */
bool sim_run(struct sim_call *, CUstream, struct sim_work *);

struct sim_work sim_kernel(CUfunction, const unsigned dimensions[6], unsigned shared, void **params);
CUgraphNode sim_add_node(CUgraph, const struct sim_work *);
/* Takes a stream out of capture, and gives its graph, if any. */
CUgraph sim_stop_capture(CUstream);

#define UNPAREN(...) __VA_ARGS__

/* Defines an exported function that runs `body` between CUPTI's two callbacks. `arguments` fill
 * NVIDIA's parameter struct for the function. `body` sees `call` and `per_thread`. */
#define DEFINE(api, is_per_thread, signature, arguments, symbol_name, body)                        \
    CUresult api signature {                                                                       \
        const api##_params params = {UNPAREN arguments};                                           \
        const bool per_thread __attribute__((unused)) = is_per_thread;                             \
        struct sim_call call = {.cbid = CUPTI_DRIVER_TRACE_CBID_##api,                             \
                                .name = #api,                                                      \
                                .params = &params,                                                 \
                                .symbol = symbol_name};                                            \
        CUresult entered = sim_enter(&call);                                                       \
        return entered ? entered : sim_leave(&call, body);                                         \
    }

#define API(api, signature, arguments, body) DEFINE(api, false, signature, arguments, NULL, body)

/* A function, and its twin for the per-thread default stream. */
#define TWINS(api, suffix, signature, arguments, body)                                             \
    DEFINE(api, false, signature, arguments, NULL, body)                                           \
    DEFINE(api##suffix, true, signature, arguments, NULL, body)

#define STREAM(handle) sim_stream(sim_current, handle, per_thread)
#define OK(effect) ((void)(effect), CUDA_SUCCESS)
