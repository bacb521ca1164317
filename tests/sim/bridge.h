/* The private interface between the simulated libcuda and libcupti.
 *
 * The real pair talks through undocumented export tables. This one holds no type whose layout
 * depends on the CUDA version, so a CUPTI built for 12 works with the driver built for 13. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <time.h>

/* One driver call in progress, on its caller's stack. */
struct sim_call {
    uint32_t cbid;
    const char *name;
    const void *params;
    const char *symbol;
    int result;
    /* CUPTI as it was at entry: a call that began before CUPTI attached gets no exit callback. */
    const struct sim_hooks *hooks;
    uint32_t correlation;
    uint64_t correlation_data;
    /* How many times CUPTI had been finalized at entry. */
    uint32_t generation;
    /* A bit for each kind of record that the call can make, and that was enabled at entry. */
    uint64_t kinds;
};

enum sim_work_kind { SIM_KERNEL, SIM_COPY, SIM_MEMSET };

/* Something for the GPU to do. Its times are known as soon as it is queued. */
struct sim_work {
    enum sim_work_kind kind;
    uint64_t duration, start, end;
    uint32_t correlation, device, context, stream, graph;
    uint64_t node;

    const char *name;
    uint32_t grid[3], block[3], dynamic_shared;

    void *to;
    const void *from;
    uint64_t bytes;
    uint32_t value, peer_device;
    /* A CUpti_ActivityMemcpyKind, and two of CUpti_ActivityMemoryKind. */
    uint8_t direction, from_kind, to_kind;
    bool async;
};

/* The subject of a resource callback. */
struct sim_resource {
    void *context, *stream, *graph, *original_graph, *node, *original_node, *exec;
    const char *cubin;
    size_t cubin_size;
};

/* What every handle (context, stream, graph, node) points at first. */
struct sim_handle {
    uint64_t id;
    uint32_t device;
};

/* What CUPTI gives the driver. */
struct sim_hooks {
    void (*enter)(struct sim_call *, struct sim_handle *context);
    void (*leave)(struct sim_call *, struct sim_handle *context);
    void (*resource)(uint32_t cbid, const struct sim_resource *);
    /* Returns whether the work was traced. */
    bool (*work)(const struct sim_call *, const struct sim_work *);
};

/* What the driver gives CUPTI. */
struct sim_driver {
    struct sim_handle *(*stream)(void *context, void *stream, bool per_thread);
    struct sim_handle *(*context)(void);
    bool (*initializing_elsewhere)(void);
    bool (*is_capturing)(void);
    /* When the last work of any context ends. */
    uint64_t (*idle_at)(void);
    void (*detach)(bool breaks_graphs);
};

typedef const struct sim_driver *sim_attach_fn(const struct sim_hooks *);

/* What every simulated kernel uses. */
enum { SIM_REGISTERS = 40, SIM_STATIC_SHARED = 512, SIM_LOCAL = 16 };

/* The UUID of the GPU at `index`, ending in that index. */
#define SIM_UUID(index) {0x51, 0x51, 0, 0, 0, 0, 0x40, 0, 0x80, 0, 0, 0, 0, 0, 0, (index)}
#define SIM_MODEL "Simulated GPU"
/* With CUDA_SIM_MIG, the first GPU is split. CUDA sees the first of its MIG devices in its place. */
#define SIM_MIG_MODEL SIM_MODEL " MIG 3g.8gb"
enum { SIM_FIRST_MIG_INDEX = 0xa0 };
#define SIM_MEMORY_BYTES (16ull << 30)

static inline uint64_t sim_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return now.tv_sec * 1000000000ull + now.tv_nsec;
}

static inline void sim_wait_until(uint64_t time) {
    struct timespec until = {time / 1000000000, time % 1000000000};
    while (sim_now() < time) clock_nanosleep(CLOCK_REALTIME, TIMER_ABSTIME, &until, NULL);
}

static inline uint64_t sim_setting(const char *variable, uint64_t otherwise) {
    const char *text = getenv(variable);
    return text && *text ? strtoull(text, NULL, 0) : otherwise;
}

static inline int sim_device_count(void) {
    uint64_t count = sim_setting("CUDA_SIM_DEVICES", 2);
    return count < 16 ? count : 16;
}
