/* The least that any client of CUPTI pays: launch callbacks that do nothing, and kernel records that
 * are summed and thrown away. It needs no CUDA headers.
 *
 * CUPTI slows launches until it is finalized, so turning the floor off does that. */
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>

int cuCtxSynchronize(void);

enum { DRIVER_DOMAIN = 1, API_EXIT = 1, CONCURRENT_KERNEL = 10, BUFFER_BYTES = 512 << 10 };
enum level { OFF, CALLBACKS, RECORDS };

/* cuLaunchKernel, cuLaunchKernelEx and cuGraphLaunch, each with its twin for per-thread streams. */
static const uint32_t LAUNCHES[] = {307, 442, 652, 653, 514, 515};

struct kernel {
    uint32_t kind, unused[3];
    uint64_t start, end;
};

static void *cupti, *subscriber;
static enum level level;
static _Thread_local int is_leaving, finalized;
_Atomic uint64_t floor_kernels, floor_ns;

#define CUPTI(name, types, ...) ((int(*) types)dlsym(cupti, name))(__VA_ARGS__)

/* Outside an exit callback, cuptiFinalize breaks the graphs that were traced. */
static void called(void *unused, uint32_t domain, uint32_t id, const int *site) {
    if (*site != API_EXIT || !is_leaving) return;
    is_leaving = 0;
    finalized = CUPTI("cuptiFinalize", (void));
}

/* The GPU must be idle, and no other thread may be in the driver. */
static int leave(void) {
    int error = CUPTI("cuptiEnableDomain", (int, void *, int), 1, subscriber, DRIVER_DOMAIN);
    is_leaving = 1, finalized = -1;
    error |= cuCtxSynchronize();
    is_leaving = 0;
    return error | finalized;
}

static void requested(uint8_t **buffer, size_t *size, size_t *records) {
    *buffer = malloc(*size = BUFFER_BYTES);
    *records = 0;
}

static void completed(void *context, uint32_t stream, uint8_t *buffer, size_t size, size_t valid) {
    int (*next)(uint8_t *, size_t, struct kernel **) = dlsym(cupti, "cuptiActivityGetNextRecord");
    for (struct kernel *record = NULL; !next(buffer, valid, &record);)
        if (record->kind == CONCURRENT_KERNEL) floor_kernels++, floor_ns += record->end - record->start;
    free(buffer);
}

/* Goes from OFF to another level, or back. Returns zero, or else an error. */
int floor_set(enum level wanted) {
    if (!cupti) cupti = dlopen("libcupti.so.13", RTLD_NOW) ?: dlopen("libcupti.so.12", RTLD_NOW);
    if (!cupti) return -1;
    int error = 0;
    if (level >= RECORDS) error |= CUPTI("cuptiActivityDisable", (int), CONCURRENT_KERNEL);
    if (level >= RECORDS) error |= CUPTI("cuptiActivityFlushAll", (int), 1);
    if (level >= CALLBACKS) error |= leave();
    level = wanted;
    if (level >= CALLBACKS) {
        error |= CUPTI("cuptiSubscribe", (void **, void *, void *), &subscriber, called, NULL);
        for (size_t i = 0; i < sizeof LAUNCHES / sizeof *LAUNCHES; i++)
            error |= CUPTI("cuptiEnableCallback", (int, void *, int, int), 1, subscriber,
                           DRIVER_DOMAIN, LAUNCHES[i]);
    }
    if (level >= RECORDS)
        error |= CUPTI("cuptiActivityRegisterCallbacks", (void *, void *), requested, completed);
    if (level >= RECORDS) error |= CUPTI("cuptiActivityEnable", (int), CONCURRENT_KERNEL);
    return error;
}
