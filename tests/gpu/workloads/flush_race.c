/* Flushes CUPTI without a break while other threads copy, with no gpufl: flush_race PER_THREAD SECONDS
 *
 * The threads share one core, so that each is often preempted in the middle of making a record. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <sched.h>

#include "driver_api.h"

enum { THREADS = 2, COPIES = 50, BLOCKING_SYNC = 4 };
enum { MEMCPY = 1, PER_THREAD_BUFFERS = 9, BUFFER_BYTES = 4096 };

static void *cupti;
static Handle context;

#define CUPTI(name, types, ...) CHECK(((int(*) types)dlsym(cupti, name))(__VA_ARGS__))

static void requested(uint8_t **buffer, size_t *size, size_t *records) {
    *buffer = malloc(*size = BUFFER_BYTES);
    *records = 0;
}

static void completed(void *context, uint32_t stream, uint8_t *buffer, size_t size, size_t valid) {
    free(buffer);
}

static void *copy(void *unused) {
    Handle stream;
    uint64_t device;
    void *host;
    CHECK(cuCtxSetCurrent(context));
    CHECK(cuStreamCreate(&stream, NON_BLOCKING));
    CHECK(cuMemAlloc_v2(&device, 4));
    CHECK(cuMemAllocHost_v2(&host, 4));
    for (;;) {
        for (int i = 0; i < COPIES; i++) CHECK(cuMemcpyDtoHAsync_v2(host, device, 4, stream));
        CHECK(cuStreamSynchronize(stream));
    }
}

int main(int argc, char **argv) {
    if (argc != 3) return fprintf(stderr, "usage: %s PER_THREAD SECONDS\n", argv[0]), 64;
    if (!(cupti = dlopen("libcupti.so.13", RTLD_NOW))) return fprintf(stderr, "%s\n", dlerror()), 69;
    CHECK(cuInit(0));
    CHECK(cuCtxCreate_v2(&context, BLOCKING_SYNC, 0));
    cpu_set_t core = {0};
    CPU_SET(sched_getcpu(), &core);
    sched_setaffinity(0, sizeof core, &core);
    CUPTI("cuptiActivitySetAttribute", (int, size_t *, uint8_t *), PER_THREAD_BUFFERS, &(size_t){1},
          &(uint8_t){atoi(argv[1])});
    CUPTI("cuptiActivityRegisterCallbacks", (void *, void *), requested, completed);
    CUPTI("cuptiActivityEnable", (int), MEMCPY);
    for (int i = 0; i < THREADS; i++) pthread_create(&(pthread_t){0}, NULL, copy, NULL);
    long flushes = 0;
    for (double end = now() + atof(argv[2]); now() < end; flushes++, usleep(50))
        CUPTI("cuptiActivityFlushAll", (int), 0);
    printf("{\"flushes\": %ld}\n", flushes);
    fflush(stdout);
    _exit(0);
}
