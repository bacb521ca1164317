/* One rank of a job that uses fake_nccl.c. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <nvtx3/nvToolsExtPayload.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <time.h>
#include <ucontext.h>

#include "gpu.h"

typedef struct comm *Comm;
typedef int Call(size_t bytes, int op_or_peer, Comm, CUstream);
Call ncclAllReduce, ncclAllGather, ncclSend, ncclRecv;
Comm ncclCommInitRankConfig(int ranks, uint64_t id, int rank, int blocking);
Comm ncclCommSplit(Comm parent, int color, int ranks, int rank);
int ncclGroupStart(void), ncclGroupEnd(void), ncclCommDestroy(Comm);
void fake_nccl_wait(uint64_t ns), fake_nccl_range(const nvtxPayloadData_t *);

FRAME static void gradients(Comm world, CUstream stream) {
    ncclGroupStart();
    ncclAllReduce(1000, 0, world, stream);
    ncclGroupStart();
    ncclAllReduce(2000, 0, world, stream);
    ncclGroupEnd();
    ncclAllReduce(3000, 0, world, stream);
    ncclGroupEnd();
}

FRAME static void exchange(Comm world, CUstream stream) {
    ncclGroupStart();
    for (int peer = 0; peer < 4; peer++) {
        ncclSend(100, peer, world, stream);
        ncclRecv(100, peer, world, stream);
    }
    ncclGroupEnd();
}

FRAME static void replayed(Comm world, CUstream stream) {
    CUgraph graph;
    CUgraphExec exec;
    CHECK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    ncclAllReduce(7000, 0, world, stream);
    CHECK(cuStreamEndCapture(stream, &graph));
    CHECK(cuGraphInstantiateWithFlags(&exec, graph, 0));
    CHECK(cuGraphDestroy(graph));
    for (int i = 0; i < 5; i++) CHECK(cuGraphLaunch(exec, stream));
}

FRAME static void without_blocking(CUstream stream) {
    Comm comm = ncclCommInitRankConfig(8, 0xc, 5, 0);
    for (int i = 0; i < 2; i++) ncclAllGather(900, 0, comm, stream);
}

FRAME static void forms(char **arguments) {
    CUstream stream = new_stream();
    Comm world = ncclCommInitRankConfig(4, 0xa, 1, 1), half = ncclCommSplit(world, 1, 2, 0);
    for (int i = 0; i < 3; i++) ncclAllGather(4000, 0, half, stream);
    gradients(world, stream);
    exchange(world, stream);
    replayed(world, stream);
    without_blocking(stream);
    ncclCommDestroy(half);
}

/* Payloads of every schema and size that end at an unmapped page, and one call that must still count. */
FRAME static void bad_payloads(char **arguments) {
    size_t bytes = getpagesize();
    char *page = mmap(NULL, 2 * bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(page + bytes, bytes, PROT_NONE);
    Comm world = ncclCommInitRankConfig(2, 0xa, 0, 1);
    for (int fill = 0; fill < 256; fill += 255)
        for (uint64_t schema = (1 << 24) - 1; schema < (1 << 24) + 26; schema++)
            for (size_t size = 0; size <= 41; size++) {
                memset(page, fill, bytes);
                fake_nccl_range(&(nvtxPayloadData_t){schema, size, page + bytes - size});
                fake_nccl_range(&(nvtxPayloadData_t){schema, size, NULL});
            }
    fake_nccl_range(NULL);
    ncclAllReduce(64, 0, NULL, NULL);
    for (uint64_t id = 100; id < 2100; id++) ncclCommInitRankConfig(2, id, 0, 1);
    ncclAllReduce(5000, 0, world, NULL);
}

/* Any signal or stop would end this wait with EINTR. Its frame pointer is in no place that Linux shows. */
__attribute__((noipa, optimize("no-omit-frame-pointer"))) static void load_batch(int poller) {
    struct epoll_event *event = __builtin_alloca(sizeof *event * poller);
#ifdef __aarch64__
    register long result __asm__("x0") = poller, place __asm__("x1") = (long)event,
                  count __asm__("x2") = 1, timeout __asm__("x3") = -1, mask __asm__("x4") = 0,
                  number __asm__("x8") = SYS_epoll_pwait;
    __asm__ volatile("svc 0"
                     : "+r"(result)
                     : "r"(place), "r"(count), "r"(timeout), "r"(mask), "r"(number)
                     : "memory");
#else
    long result = SYS_epoll_wait;
    register long timeout __asm__("r10") = -1;
    __asm__ volatile("syscall"
                     : "+a"(result)
                     : "D"(poller), "S"(event), "d"(1), "r"(timeout)
                     : "rcx", "r11", "memory");
#endif
    if (result != 1 || getchar() != '\n') _exit(71);
}

/* It stays on its CPU, as a wait for the GPU does. */
FRAME static void spin(int poller) {
    struct epoll_event event;
    while (epoll_wait(poller, &event, 1, 0) != 1) {}
    getchar();
}

FRAME static void read_line(int poller) { getchar(); }

/* serves RANK [spinning|reading]: twice, it calls ten collectives and waits for a line. */
FRAME static void serves(char **arguments) {
    Comm world = ncclCommInitRankConfig(2, 0xa, atoi(arguments[0]), 1);
    int poller = epoll_create1(0);
    epoll_ctl(poller, EPOLL_CTL_ADD, 0, &(struct epoll_event){EPOLLIN});
    for (int round = 0; round < 2; round++) {
        for (int i = 0; i < 10; i++) ncclAllReduce(1000, 0, world, NULL);
        say(round ? "ok" : "ready");
        (!arguments[1] ? load_batch : strcmp(arguments[1], "reading") ? spin : read_line)(poller);
    }
}

FRAME static void fiber_main(void) { serves((char *[]){"0", "reading"}); }

/* Serves on a fiber. It fails if anything has read the guard page above that stack, or the page beyond. */
FRAME static void fiber(char **arguments) {
    size_t page = getpagesize(), bytes = 1 << 20;
    char *stack = mmap(NULL, bytes + 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(stack + bytes, page, PROT_NONE);
    ucontext_t own, other;
    getcontext(&other);
    other.uc_stack = (stack_t){.ss_sp = stack, .ss_size = bytes};
    other.uc_link = &own;
    makecontext(&other, fiber_main, 0);
    swapcontext(&own, &other);
    unsigned char resident[2];
    if (mincore(stack + bytes, 2 * page, resident) || (resident[0] | resident[1]) & 1) _exit(72);
}

/* slow HOW: calls one collective, and then mostly sleeps while it `writes`, or while its child `computes`.
 * With `saves FOLDER` it drops its privileges, and writes to files there. */
FRAME static void slow(char **arguments) {
    static char megabyte[1 << 20];
    ncclAllReduce(1000, 0, ncclCommInitRankConfig(2, 0xa, 0, 1), NULL);
    say("ready");
    if (!strcmp(arguments[0], "computes")) {
        if (fork()) pause();
        /* It must get its quarter of a core on a loaded machine too. */
        setpriority(PRIO_PROCESS, 0, -20);
        for (;; usleep(75000))
            for (clock_t end = clock() + CLOCKS_PER_SEC / 40; clock() < end;) {}
    }
    int saves = !strcmp(arguments[0], "saves");
    if (saves && (chdir(arguments[1]) || setuid(65534) || fopen("/proc/self/io", "r"))) exit(72);
    for (;; usleep(100000)) {
        int file = saves ? open(".", O_TMPFILE | O_WRONLY, 0600) : open("/dev/null", O_WRONLY);
        if (write(file, megabyte, sizeof megabyte) < 0) exit(73);
        close(file);
    }
}

/* Prints the nanoseconds of a call that launches nothing, at best. */
FRAME static void cost(char **arguments) {
    Comm world = ncclCommInitRankConfig(2, 0xa, 0, 1);
    double best = 1e9;
    for (int round = 0; round < 200; round++) {
        struct timespec start, end;
        clock_gettime(CLOCK_MONOTONIC, &start);
        for (int i = 0; i < 1000; i++) ncclAllReduce(0, 0, world, NULL);
        clock_gettime(CLOCK_MONOTONIC, &end);
        double ns = ((end.tv_sec - start.tv_sec) * 1e9 + end.tv_nsec - start.tv_nsec) / 1000;
        if (ns < best) best = ns;
    }
    printf("%.0f ns\n", best);
}

SCENARIOS(SCENARIO(forms), SCENARIO(bad_payloads), SCENARIO(serves), SCENARIO(fiber),
          SCENARIO(slow), SCENARIO(cost))
