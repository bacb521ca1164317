/* Which work is traced, and its records in NVIDIA's layouts. */
#include "profiler.h"

#if CUPTI_API_VERSION >= 130000
typedef CUpti_ActivityKernel10 Kernel;
#else
typedef CUpti_ActivityKernel9 Kernel;
#endif
#if CUPTI_API_VERSION >= 26
typedef CUpti_ActivityMemcpy6 Memcpy;
#else
typedef CUpti_ActivityMemcpy5 Memcpy;
#endif

enum { EARLY_NS = 1000000000 };

atomic_size_t sim_dropped;
static atomic_bool enabled[CUPTI_ACTIVITY_KIND_COUNT];
/* How many threads are in a call that makes records of each kind. */
static atomic_int busy[CUPTI_ACTIVITY_KIND_COUNT];
atomic_bool sim_has_doubled_copies;

#define KIND(name) (1ull << CUPTI_ACTIVITY_KIND_##name)
#define FOR_EACH_KIND(kind, kinds)                                                                 \
    for (uint64_t left = (kinds), kind; left && (kind = __builtin_ctzll(left), 1); left &= left - 1)

/* How far the client's clock is ahead of CLOCK_REALTIME. */
static _Atomic int64_t clock_offset;

CUptiResult cuptiActivityRegisterTimestampCallback(CUpti_TimestampCallbackFunc now) {
    CALLED();
    if (!now) return CUPTI_ERROR_INVALID_PARAMETER;
    TRY(sim_attach());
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

bool sim_is_recording(void) {
    for (int kind = 0; kind < CUPTI_ACTIVITY_KIND_COUNT; kind++)
        if (enabled[kind] && busy[kind] > 0) return true;
    return false;
}

static CUptiResult set_enabled(CUpti_ActivityKind kind, bool on) {
    TRY(sim_attach());
    if (kind <= 0 || kind >= CUPTI_ACTIVITY_KIND_COUNT) return CUPTI_ERROR_INVALID_KIND;
    if (!on && enabled[kind] && busy[kind] > 0)
        sim_misuse("double free or corruption: a kind was disabled during one of its calls");
    if (kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL && on && !enabled[kind] && sim_has_sampler())
        return CUPTI_ERROR_NOT_COMPATIBLE;
    sim_has_doubled_copies |= kind == CUPTI_ACTIVITY_KIND_MEMCPY2 && on && enabled[kind];
    if (kind == CUPTI_ACTIVITY_KIND_MEMCPY) enabled[CUPTI_ACTIVITY_KIND_MEMCPY2] = on;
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

void sim_reset_records(void) {
    for (int kind = 0; kind < CUPTI_ACTIVITY_KIND_COUNT; kind++) enabled[kind] = false;
    clock_offset = sim_dropped = sim_has_doubled_copies = 0;
}

static uint64_t kinds_of(const struct sim_call *call) {
    uint64_t kernels = KIND(KERNEL) | KIND(CONCURRENT_KERNEL), copies = KIND(MEMCPY) | KIND(MEMCPY2);
    if (call->symbol) return kernels;
    if (!strncmp(call->name, "cuMemcpy", 8)) return copies;
    if (!strncmp(call->name, "cuMemset", 8)) return KIND(MEMSET);
    return strncmp(call->name, "cuGraphLaunch", 13) ? 0 : kernels | copies | KIND(MEMSET);
}

/* A kind that is enabled during a call takes effect from the next one. */
void sim_begin_records(struct sim_call *call) {
    FOR_EACH_KIND(kind, kinds_of(call)) {
        if (enabled[kind]) call->kinds |= 1ull << kind, busy[kind]++;
    }
    if (call->kinds && sim_faults.tracing_ns) sim_wait_until(sim_now() + sim_faults.tracing_ns);
}

void sim_end_records(const struct sim_call *call) { FOR_EACH_KIND(kind, call->kinds) busy[kind]--; }

bool sim_serializes(void) {
    return enabled[CUPTI_ACTIVITY_KIND_KERNEL] && !enabled[CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL];
}

CUpti_ActivityKind sim_kind_of(const struct sim_work *work) {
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

bool sim_trace(const struct sim_call *call, const struct sim_work *work) {
    if (call->generation != sim_generation) return false;
    /* The record of a kernel that was replayed has no times. */
    struct sim_work untimed;
    if (sim_inside(work)) untimed = *work, untimed.end = 0, work = &untimed;
    /* Asking for both kinds of kernel record gives each kernel twice. */
    int copies = call->kinds >> sim_kind_of(work) & 1;
    if (work->kind == SIM_KERNEL) copies += !!(call->kinds & KIND(KERNEL));
    if (work->node) note_replay(work, copies);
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
    default: return 0;
    }
}

#define NODE                                                                                       \
    .kind = kind, .start = start, .end = end, .deviceId = work->device,                            \
    .contextId = work->context, .streamId = work->stream, .correlationId = work->correlation,      \
    .graphId = work->graph, .graphNodeId = work->node

#define COPY                                                                                       \
    .copyKind = work->direction, .srcKind = work->from_kind, .dstKind = work->to_kind,             \
    .bytes = work->bytes, .flags = work->async

void sim_write_record(const struct sim_work *work, void *record) {
    CUpti_ActivityKind kind = sim_kind_of(work);
    uint64_t start = work->start, end = work->end;
    struct last_replay *last = last_replay(work);
    if (work->node && last->node == work->node && last->correlation == work->correlation)
        end = last->end ?: end;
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
