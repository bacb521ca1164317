/* Allocations, copies and memsets. Device memory is host memory, so bytes really move. */
#include <sys/mman.h>

#include "driver.h"

/* A transfer takes this long, plus a nanosecond for every BYTES_PER_NS. */
enum { TRANSFER_NS = 1000, BYTES_PER_NS = 16 };

enum {
    PAGEABLE = CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE,
    PINNED = CUPTI_ACTIVITY_MEMORY_KIND_PINNED,
    DEVICE = CUPTI_ACTIVITY_MEMORY_KIND_DEVICE,
    MANAGED = CUPTI_ACTIVITY_MEMORY_KIND_MANAGED,
};

struct allocation {
    struct allocation *next;
    char *start;
    size_t bytes;
    uint8_t kind;
    uint32_t device;
};
static struct allocation *allocations;

static CUresult allocate(void *out, size_t bytes, uint8_t kind) {
    if (!sim_current) return CUDA_ERROR_INVALID_CONTEXT;
    if (!bytes) return CUDA_ERROR_INVALID_VALUE;
    if (bytes > SIM_MEMORY_BYTES) return CUDA_ERROR_OUT_OF_MEMORY;
    char *start = mmap(NULL, bytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
    struct allocation *made = malloc(sizeof *made);
    pthread_mutex_lock(&sim_lock);
    *made = (struct allocation){allocations, start, bytes, kind, sim_current->handle.device};
    allocations = made;
    pthread_mutex_unlock(&sim_lock);
    return OK(memcpy(out, &start, sizeof start));
}

static CUresult release(void *start) {
    /* This is how cudaFree(0) arrives. */
    if (!start) return CUDA_SUCCESS;
    pthread_mutex_lock(&sim_lock);
    struct allocation **link = &allocations;
    while (*link && (*link)->start != start) link = &(*link)->next;
    struct allocation *found = *link;
    if (found) *link = found->next;
    pthread_mutex_unlock(&sim_lock);
    if (!found) return CUDA_ERROR_INVALID_VALUE;
    munmap(start, found->bytes);
    return OK(free(found));
}

static struct allocation describe(const char *address) {
    struct allocation found = {.kind = PAGEABLE};
    pthread_mutex_lock(&sim_lock);
    for (struct allocation *at = allocations; at; at = at->next)
        if (address >= at->start && address < at->start + at->bytes) found = *at;
    pthread_mutex_unlock(&sim_lock);
    return found;
}

static CUresult get_attributes(unsigned count, CUpointer_attribute *which, void **out, void *at) {
    uint8_t kind = describe(at).kind;
    for (unsigned i = 0; i < count; i++) {
        if (which[i] != CU_POINTER_ATTRIBUTE_MEMORY_TYPE) return CUDA_ERROR_INVALID_VALUE;
        *(unsigned *)out[i] = kind == PAGEABLE ? 0
                              : kind == PINNED ? CU_MEMORYTYPE_HOST
                                               : CU_MEMORYTYPE_DEVICE;
    }
    return CUDA_SUCCESS;
}

API(cuPointerGetAttributes, (unsigned n, CUpointer_attribute *which, void **out, CUdeviceptr at),
    (n, which, out, at), get_attributes(n, which, out, (void *)at))
API(cuMemAlloc_v2, (CUdeviceptr *out, size_t n), (out, n), allocate(out, n, DEVICE))
API(cuMemAllocManaged, (CUdeviceptr *out, size_t n, unsigned flags), (out, n, flags),
    allocate(out, n, MANAGED))
API(cuMemAllocPitch_v2, (CUdeviceptr *out, size_t *pitch, size_t width, size_t rows, unsigned size),
    (out, pitch, width, rows, size), allocate(out, (*pitch = (width + 511) & ~511) * rows, DEVICE))
API(cuMemAllocHost_v2, (void **out, size_t n), (out, n), allocate(out, n, PINNED))
API(cuMemHostAlloc, (void **out, size_t n, unsigned flags), (out, n, flags),
    allocate(out, n, PINNED))
TWINS(cuMemAllocAsync, _ptsz, (CUdeviceptr *out, size_t n, CUstream stream), (out, n, stream),
      allocate(out, n, DEVICE))
API(cuMemFree_v2, (CUdeviceptr at), (at), release((void *)at))
API(cuMemFreeHost, (void *at), (at), release(at))
TWINS(cuMemFreeAsync, _ptsz, (CUdeviceptr at, CUstream stream), (at, stream), release((void *)at))

static uint8_t direction_of(struct allocation to, struct allocation from) {
    bool to_host = to.kind <= PINNED, from_host = from.kind <= PINNED;
    if (from_host) return to_host ? CUPTI_ACTIVITY_MEMCPY_KIND_HTOH : CUPTI_ACTIVITY_MEMCPY_KIND_HTOD;
    if (to_host) return CUPTI_ACTIVITY_MEMCPY_KIND_DTOH;
    return to.device == from.device ? CUPTI_ACTIVITY_MEMCPY_KIND_DTOD
                                    : CUPTI_ACTIVITY_MEMCPY_KIND_PTOP;
}

static CUresult copy(struct sim_call *call, void *to, const void *from, size_t bytes,
                     CUstream stream, bool async) {
    /* An empty copy succeeds and leaves no record. */
    if (!bytes) return CUDA_SUCCESS;
    struct allocation target = describe(to), source = describe(from);
    struct sim_work work = {.kind = SIM_COPY,
                            .duration = TRANSFER_NS + bytes / BYTES_PER_NS,
                            .to = to,
                            .from = from,
                            .bytes = bytes,
                            .direction = direction_of(target, source),
                            .from_kind = source.kind,
                            .to_kind = target.kind,
                            .peer_device = target.device,
                            .async = async};
    CUresult result = sim_submit(call, stream, &work);
    /* What blocks depends on the memory as much as on the function's name. */
    bool on_host = target.kind <= PINNED || source.kind <= PINNED;
    if (async ? target.kind == PAGEABLE : on_host) sim_wait_until(work.end);
    return result;
}

/* The four forms of a copy: blocking or not, on either default stream. */
#define COPY(api, async_api, To, From)                                                             \
    TWINS(api, _ptds, (To to, From from, size_t n), (to, from, n),                                 \
          copy(&call, (void *)to, (void *)from, n, STREAM(NULL), false))                           \
    TWINS(async_api, _ptsz, (To to, From from, size_t n, CUstream stream), (to, from, n, stream),  \
          copy(&call, (void *)to, (void *)from, n, STREAM(stream), true))

COPY(cuMemcpy, cuMemcpyAsync, CUdeviceptr, CUdeviceptr)
COPY(cuMemcpyHtoD_v2, cuMemcpyHtoDAsync_v2, CUdeviceptr, const void *)
COPY(cuMemcpyDtoH_v2, cuMemcpyDtoHAsync_v2, void *, CUdeviceptr)
COPY(cuMemcpyDtoD_v2, cuMemcpyDtoDAsync_v2, CUdeviceptr, CUdeviceptr)

#define PEERS CUdeviceptr to, CUcontext to_context, CUdeviceptr from, CUcontext from_context
TWINS(cuMemcpyPeer, _ptds, (PEERS, size_t n), (to, to_context, from, from_context, n),
      copy(&call, (void *)to, (void *)from, n, STREAM(NULL), false))
TWINS(cuMemcpyPeerAsync, _ptsz, (PEERS, size_t n, CUstream stream),
      (to, to_context, from, from_context, n, stream),
      copy(&call, (void *)to, (void *)from, n, STREAM(stream), true))

static CUresult fill(struct sim_call *call, CUdeviceptr to, uint32_t pattern, size_t bytes,
                     CUstream stream, bool async) {
    if (!bytes) return CUDA_SUCCESS;
    struct sim_work work = {.kind = SIM_MEMSET,
                            .duration = TRANSFER_NS + bytes / BYTES_PER_NS,
                            .to = (void *)to,
                            .bytes = bytes,
                            .value = pattern,
                            .to_kind = describe((void *)to).kind,
                            .async = async};
    return sim_submit(call, stream, &work);
}

#define MEMSET(api, async_api, Value, spread)                                                      \
    TWINS(api, _ptds, (CUdeviceptr to, Value value, size_t n), (to, value, n),                     \
          fill(&call, to, value * spread, n * sizeof value, STREAM(NULL), false))                  \
    TWINS(async_api, _ptsz, (CUdeviceptr to, Value value, size_t n, CUstream stream),              \
          (to, value, n, stream),                                                                  \
          fill(&call, to, value * spread, n * sizeof value, STREAM(stream), true))

MEMSET(cuMemsetD8_v2, cuMemsetD8Async, unsigned char, 0x01010101u)
MEMSET(cuMemsetD32_v2, cuMemsetD32Async, unsigned, 1)
