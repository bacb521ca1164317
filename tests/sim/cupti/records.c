/* Which work is traced, and its records in NVIDIA's layouts. */
#include "profiler.h"

#if CUPTI_API_VERSION >= 130000
typedef CUpti_ActivityKernel10 Kernel;
typedef CUpti_ActivityGraphTrace2 GraphTrace;
#else
typedef CUpti_ActivityKernel9 Kernel;
typedef CUpti_ActivityGraphTrace GraphTrace;
#endif
#if CUPTI_API_VERSION >= 26
typedef CUpti_ActivityMemcpy6 Memcpy;
#else
typedef CUpti_ActivityMemcpy5 Memcpy;
#endif

enum { EARLY_NS = 1000000000 };

atomic_size_t sim_dropped;
static atomic_bool enabled[CUPTI_ACTIVITY_KIND_COUNT];

/* How far the client's clock is ahead of CLOCK_REALTIME. */
static _Atomic int64_t clock_offset;

CUptiResult cuptiActivityRegisterTimestampCallback(CUpti_TimestampCallbackFunc now) {
    CALLED();
    if (!now) return CUPTI_ERROR_INVALID_PARAMETER;
    /* The quickest of several readings, in case this thread is preempted in one. */
    for (uint64_t tries = 0, best = UINT64_MAX; tries < 10; tries++) {
        uint64_t before = sim_now(), theirs = now(), took = sim_now() - before;
        if (took < best) best = took, clock_offset = theirs - before;
    }
    return CUPTI_SUCCESS;
}

CUptiResult cuptiGetTimestamp(uint64_t *timestamp) {
    CALLED_OFTEN();
    return OK(*timestamp = sim_now() + clock_offset);
}

static CUptiResult set_enabled(CUpti_ActivityKind kind, bool on) {
    TRY(sim_attach());
    if (kind <= 0 || kind >= CUPTI_ACTIVITY_KIND_COUNT) return CUPTI_ERROR_INVALID_KIND;
    if (kind == CUPTI_ACTIVITY_KIND_GRAPH_TRACE && sim_replaying > 0)
        sim_misuse("whole graphs were switched during a graph's launch");
    bool is_transfer = kind == CUPTI_ACTIVITY_KIND_MEMCPY || kind == CUPTI_ACTIVITY_KIND_MEMSET;
    if (is_transfer && !on && sim_transferring > 0)
        sim_misuse("transfers were disabled during a copy or a memset");
    bool times_kernels =
        kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL || kind == CUPTI_ACTIVITY_KIND_GRAPH_TRACE;
    if (times_kernels && on && !enabled[kind] && sim_has_sampler())
        return CUPTI_ERROR_NOT_COMPATIBLE;
    return OK(enabled[kind] = on);
}

CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind) {
    CALLED();
    return set_enabled(kind, true);
}

CUptiResult cuptiActivityDisable(CUpti_ActivityKind kind) {
    CALLED();
    return set_enabled(kind, false);
}

bool sim_graphs_whole(void) { return enabled[CUPTI_ACTIVITY_KIND_GRAPH_TRACE]; }

bool sim_traces_transfers(void) { return enabled[CUPTI_ACTIVITY_KIND_MEMCPY]; }

bool sim_serializes(void) {
    return enabled[CUPTI_ACTIVITY_KIND_KERNEL] && !enabled[CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL];
}

CUpti_ActivityKind sim_kind_of(const struct sim_work *work) {
    if (work->kind == SIM_REPLAY) return CUPTI_ACTIVITY_KIND_GRAPH_TRACE;
    if (work->kind == SIM_KERNEL) return CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL;
    if (work->kind == SIM_MEMSET) return CUPTI_ACTIVITY_KIND_MEMSET;
    return work->direction == CUPTI_ACTIVITY_MEMCPY_KIND_PTOP ? CUPTI_ACTIVITY_KIND_MEMCPY2
                                                              : CUPTI_ACTIVITY_KIND_MEMCPY;
}

static bool suffers(const struct sim_work *work, const char *kernel) {
    return kernel && work->kind == SIM_KERNEL && !strcmp(work->name, kernel);
}

/* As in the real one, a graph that is no longer traced writes its end times over those of its last
 * traced replay. */
static struct last_replay {
    _Atomic uint64_t node, correlation, end;
} last_replays[4096];

static struct last_replay *last_replay(const struct sim_work *work) {
    return &last_replays[(work->node ^ work->node >> 24) % 4096];
}

static void note_replay(const struct sim_work *work, bool is_traced) {
    struct last_replay *last = last_replay(work);
    if (is_traced) {
        last->end = 0;
        last->node = work->node;
        last->correlation = work->correlation;
    } else if (last->node == work->node) {
        last->end = work->end;
    }
}

/* A graph that is traced whole moves all the times of its last replay by node, but the first start. */
static struct graph_times {
    _Atomic uint64_t graph, correlation, first_start, whole_start;
} graph_times[256];

static void note_graph(const struct sim_work *work) {
    struct graph_times *times = &graph_times[work->graph % 256];
    if (work->kind == SIM_REPLAY) {
        if (times->graph == work->graph) times->whole_start = work->start;
    } else if (times->graph != work->graph || times->correlation != work->correlation) {
        times->whole_start = 0;
        times->graph = work->graph;
        times->correlation = work->correlation;
        times->first_start = work->start;
    }
}

static void move_to_whole(const struct sim_work *work, uint64_t *start, uint64_t *end) {
    struct graph_times *times = &graph_times[work->graph % 256];
    uint64_t first_start = times->first_start, whole_start = times->whole_start;
    if (times->graph != work->graph || times->correlation != work->correlation || !whole_start) return;
    if (*start != first_start) *start += whole_start - first_start;
    *end += whole_start - first_start;
}

/* A switch does not take effect between the kernels of one replay. */
static bool is_enabled_for(const struct sim_work *work) {
    static _Thread_local uint64_t replay;
    static _Thread_local bool was_enabled;
    bool is_enabled = enabled[sim_kind_of(work)];
    if (!work->node || work->kind != SIM_KERNEL || !work->correlation) return is_enabled;
    if (replay != work->correlation) replay = work->correlation, was_enabled = is_enabled;
    return was_enabled;
}

bool sim_trace(const struct sim_work *work) {
    /* The record of a kernel that was replayed has no times. */
    struct sim_work untimed;
    if (sim_inside(work)) untimed = *work, untimed.end = 0, work = &untimed;
    /* Asking for both kinds of kernel record gives each kernel twice. */
    int copies = work->kind == SIM_REPLAY || is_enabled_for(work);
    if (work->kind == SIM_KERNEL) copies += enabled[CUPTI_ACTIVITY_KIND_KERNEL];
    if (work->node) note_replay(work, copies);
    if (work->graph && copies) note_graph(work);
    for (int copy = 0; copy < copies; copy++) {
        if (suffers(work, sim_faults.drop)) sim_dropped++;
        else sim_buffer(work);
    }
    return copies;
}

size_t sim_record_size(CUpti_ActivityKind kind) {
    switch (kind) {
    case CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL: return sizeof(Kernel);
    case CUPTI_ACTIVITY_KIND_MEMCPY: return sizeof(Memcpy);
    case CUPTI_ACTIVITY_KIND_MEMCPY2: return sizeof(CUpti_ActivityMemcpyPtoP4);
    case CUPTI_ACTIVITY_KIND_MEMSET: return sizeof(CUpti_ActivityMemset4);
    case CUPTI_ACTIVITY_KIND_GRAPH_TRACE: return sizeof(GraphTrace);
    default: return 0;
    }
}

#define EXECUTION                                                                                  \
    .kind = kind, .start = start, .end = end, .deviceId = work->device,                            \
    .contextId = work->context, .streamId = work->stream, .correlationId = work->correlation,      \
    .graphId = work->graph
#define NODE EXECUTION, .graphNodeId = work->node

#define COPY                                                                                       \
    .copyKind = work->direction, .srcKind = work->from_kind, .dstKind = work->to_kind,             \
    .bytes = work->bytes, .flags = work->async

void sim_write_record(const struct sim_work *work, void *record) {
    CUpti_ActivityKind kind = sim_kind_of(work);
    uint64_t start = work->start, end = work->end;
    struct last_replay *last = last_replay(work);
    if (work->node && last->node == work->node && last->correlation == work->correlation)
        end = last->end ?: end;
    if (work->node) move_to_whole(work, &start, &end);
    if (suffers(work, sim_faults.reversed_times)) start = work->end, end = work->start;
    if (suffers(work, sim_faults.early_start)) start -= EARLY_NS, end -= EARLY_NS;
    start += clock_offset;
    end += clock_offset;
    if (!work->end || suffers(work, sim_faults.zero_times)) start = end = 0;

    if (kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL)
        *(Kernel *)record = (Kernel){
            NODE,
            .name = work->name,
            .gridX = work->grid[0], .gridY = work->grid[1], .gridZ = work->grid[2],
            .blockX = work->block[0], .blockY = work->block[1], .blockZ = work->block[2],
            .registersPerThread = SIM_REGISTERS,
            .staticSharedMemory = SIM_STATIC_SHARED,
            .dynamicSharedMemory = work->dynamic_shared,
            .localMemoryPerThread = SIM_LOCAL,
            .sharedMemoryExecuted = 32768,
        };
    else if (kind == CUPTI_ACTIVITY_KIND_MEMCPY)
        *(Memcpy *)record = (Memcpy){NODE, COPY};
    else if (kind == CUPTI_ACTIVITY_KIND_MEMCPY2)
        *(CUpti_ActivityMemcpyPtoP4 *)record = (CUpti_ActivityMemcpyPtoP4){
            NODE, COPY, .srcDeviceId = work->device, .dstDeviceId = work->peer_device};
    else if (kind == CUPTI_ACTIVITY_KIND_GRAPH_TRACE)
        *(GraphTrace *)record = (GraphTrace){EXECUTION};
    else
        *(CUpti_ActivityMemset4 *)record = (CUpti_ActivityMemset4){
            NODE, .value = work->value, .bytes = work->bytes, .flags = work->async,
            .memoryKind = work->to_kind};
}

CUptiResult cuptiActivityGetNextRecord(uint8_t *buffer, size_t valid, CUpti_Activity **record) {
    CALLED_OFTEN();
    uint8_t *next = *record ? (uint8_t *)*record + sim_record_size((*record)->kind) : buffer;
    if (next >= buffer + valid) return CUPTI_ERROR_MAX_LIMIT_REACHED;
    return OK(*record = (CUpti_Activity *)next);
}

CUptiResult cuptiActivityGetNumDroppedRecords(CUcontext context, uint32_t stream, size_t *dropped) {
    CALLED_OFTEN();
    return OK(*dropped = atomic_exchange(&sim_dropped, 0));
}

CUptiResult cuptiActivitySetAttribute(CUpti_ActivityAttribute attribute, size_t *size, void *value) {
    CALLED();
    return size && value ? CUPTI_SUCCESS : CUPTI_ERROR_INVALID_PARAMETER;
}
