/* NCCL as a profiler sees it: the ranges, payloads and launches of release 2.28, and no traffic.
 *
 * A simulated kernel's length is fixed at its launch, so ranks cannot really wait for each other. A
 * kernel takes 1 ns for each byte, and then as long as fake_nccl_wait says. A unique id is its hash. */
#include <nvtx3/nvToolsExt.h>
#include <nvtx3/nvToolsExtPayload.h>
#include <pthread.h>

#include "gpu.h"

struct comm {
    uint64_t hash;
    int ranks, rank, blocking;
};
struct comm_payload {
    uint64_t hash;
    int ranks, rank, device;
};
struct call_payload {
    uint64_t hash;
    size_t bytes;
    int op_or_peer;
};
enum { DESTROY = 2, ALL_GATHER = 4, ALL_REDUCE = 5, SEND = 9, RECV = 10, INIT_CONFIG = 11 };

static nvtxDomainHandle_t domain;
static _Thread_local int depth;
static _Thread_local struct pending {
    const char *kernel;
    uint64_t ns;
    CUstream stream;
    CUcontext context;
    int blocking;
} pending;
static uint64_t wait_ns;

void fake_nccl_wait(uint64_t ns) { wait_ns = ns; }

static void push(nvtxStringHandle_t *name, const char *function, const nvtxPayloadData_t *data) {
    if (!domain) domain = nvtxDomainCreateA("NCCL");
    if (!*name) *name = nvtxDomainRegisterStringA(domain, function);
    nvtxEventAttributes_t range = {.version = NVTX_VERSION,
                                   .size = NVTX_EVENT_ATTRIB_STRUCT_SIZE,
                                   .messageType = NVTX_MESSAGE_TYPE_REGISTERED,
                                   .message.registered = *name};
    if (data) {
        range.payloadType = NVTX_PAYLOAD_TYPE_EXT;
        range.reserved0 = 1;
        range.payload.ullValue = (uintptr_t)data;
    }
    nvtxDomainRangePushEx(domain, &range);
}

#define PUSH(data)                                                                                 \
    static nvtxStringHandle_t name;                                                                \
    push(&name, __func__, data)
#define DATA(schema, payload, size) (&(nvtxPayloadData_t){(1 << 24) + (schema), size, &(payload)})

static void *launch(void *argument) {
    struct pending *work = argument;
    CHECK(cuCtxSetCurrent(work->context));
    CUlaunchConfig config = {1, 1, 1, 32, 1, 1, .hStream = work->stream};
    CHECK(cuLaunchKernelEx(&config, kernel(work->kernel), (void *[]){&work->ns}, NULL));
    return NULL;
}

/* One kernel runs a whole group. A communicator that does not block leaves that to a new thread. */
static int end_call(void) {
    if (!depth && pending.ns) {
        pthread_t thread;
        pending.ns += wait_ns;
        CHECK(cuCtxGetCurrent(&pending.context));
        if (pending.blocking) launch(&pending);
        nvtxDomainRangePop(domain);
        if (!pending.blocking && !pthread_create(&thread, NULL, launch, &pending))
            pthread_join(thread, NULL);
        pending.ns = 0;
    } else {
        nvtxDomainRangePop(domain);
    }
    return 0;
}

#define CALL(function, schema, size, kernel)                                                       \
    FRAME int function(size_t bytes, int op_or_peer, struct comm *comm, CUstream stream) {         \
        struct call_payload payload = {comm ? comm->hash : 0, bytes, op_or_peer};                  \
        PUSH(DATA(schema, payload, size));                                                         \
        if (comm)                                                                                  \
            pending = (struct pending){kernel, pending.ns + bytes, stream, NULL, comm->blocking};  \
        return end_call();                                                                         \
    }

CALL(ncclAllReduce, ALL_REDUCE, 24, "ncclDevKernel_AllReduce_Sum_f32_RING_LL")
CALL(ncclAllGather, ALL_GATHER, 16, "ncclDevKernel_AllGather_RING_LL")
CALL(ncclSend, SEND, 24, "ncclDevKernel_SendRecv")
CALL(ncclRecv, RECV, 24, "ncclDevKernel_SendRecv")

int ncclGroupStart(void) {
    PUSH(NULL);
    depth++;
    return end_call();
}

FRAME int ncclGroupEnd(void) {
    PUSH(NULL);
    depth--;
    return end_call();
}

static struct comm *new_comm(struct comm comm) {
    return memcpy(malloc(sizeof comm), &comm, sizeof comm);
}

/* Without blocking, it returns before the hash is known. */
struct comm *ncclCommInitRankConfig(int ranks, uint64_t id, int rank, int blocking) {
    PUSH(NULL);
    struct comm_payload payload = {blocking ? id : 0, ranks, rank};
    nvtxRangePopPayload(domain, DATA(INIT_CONFIG, payload, sizeof payload), 1);
    return new_comm((struct comm){id, ranks, rank, blocking});
}

/* Release 2.28 looks for the new communicator before it has made it, and so gives no payload. */
struct comm *ncclCommSplit(struct comm *parent, int color, int ranks, int rank) {
    PUSH(NULL);
    nvtxDomainRangePop(domain);
    return new_comm((struct comm){parent->hash * 16 + color, ranks, rank, parent->blocking});
}

int ncclCommDestroy(struct comm *comm) {
    struct comm_payload payload = {comm->hash, comm->ranks, comm->rank};
    PUSH(DATA(DESTROY, payload, sizeof payload));
    free(comm);
    return end_call();
}

/* Any payload at all, with a push and then with a pop. */
void fake_nccl_range(const nvtxPayloadData_t *data) {
    PUSH(data);
    nvtxRangePopPayload(domain, data, 1);
}
