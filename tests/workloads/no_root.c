/* What a recorder with no privileges could disturb, or be disturbed by. */
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <signal.h>
#include <stddef.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <time.h>

#include "gpu.h"

#define RULE(call, action)                                                                         \
    BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_##call, 0, 1), BPF_STMT(BPF_RET | BPF_K, action)
#define REFUSE(call) RULE(call, SECCOMP_RET_ERRNO | EPERM)

/* sandbox PROGRAM...: runs it without the system calls that Docker refuses, nor ptrace.
 * `refusing` refuses process_vm_readv too, as an older Docker does, and `killing` kills for it.
 * `before_5_14` lacks MADV_POPULATE_READ, as Linux did then. */
__attribute__((constructor)) static void sandbox(int count, char **arguments) {
    if (count < 3) return;
    unsigned on_read = SECCOMP_RET_ALLOW, on_populate = SECCOMP_RET_ALLOW;
    if (!strcmp(arguments[1], "refusing")) on_read = SECCOMP_RET_ERRNO | EPERM;
    else if (!strcmp(arguments[1], "killing")) on_read = SECCOMP_RET_KILL_PROCESS;
    else if (!strcmp(arguments[1], "before_5_14")) on_populate = SECCOMP_RET_ERRNO | EINVAL;
    else if (strcmp(arguments[1], "sandbox")) return;
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        REFUSE(bpf), REFUSE(perf_event_open), REFUSE(unshare), REFUSE(mount), REFUSE(setns),
        REFUSE(pidfd_getfd), REFUSE(kcmp), REFUSE(io_uring_setup), REFUSE(userfaultfd),
        REFUSE(ptrace), RULE(process_vm_readv, on_read),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_madvise, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[2])),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, MADV_POPULATE_READ, 0, 1), BPF_STMT(BPF_RET | BPF_K, on_populate),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {sizeof rules / sizeof *rules, rules};
    if (!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) && !prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter))
        execv(arguments[2], arguments + 2);
    exit(71);
}

FRAME static void spin(clock_t ticks) {
    for (clock_t end = clock() + ticks; clock() < end;) continue;
}

/* Spends a second of CPU time, much of it in system calls that a signal would cut short. */
FRAME static void naps(char **arguments) {
    struct timespec moment = {0, 1000};
    LAUNCH(kernel("step"), 1000);
    while (clock() < CLOCKS_PER_SEC)
        if (nanosleep(&moment, NULL) || poll(NULL, 0, 0)) exit(1);
}

static volatile int signals;
static void count_signal(int number) { signals++; }

__attribute__((constructor)) static void handle_first(int count, char **arguments) {
    if (count > 2 && !strcmp(arguments[2], "first")) signal(SIGURG, count_signal);
}

/* handles first|later: has a handler for SIGURG, and prints how often that ran. */
FRAME static void handles(char **arguments) {
    LAUNCH(kernel("step"), 1000);
    spin(CLOCKS_PER_SEC / 10);
    signal(SIGURG, count_signal);
    spin(CLOCKS_PER_SEC / 5);
    printf("%d\n", signals);
}

/* scribbles SEED: writes noise over the start of the memory that it shares with the recorder. */
FRAME static void scribbles(char **arguments) {
    char line[512];
    unsigned char *ring = NULL;
    for (FILE *maps = fopen("/proc/self/maps", "r"); fgets(line, sizeof line, maps);)
        if (strstr(line, "memfd:gpufl")) sscanf(line, "%p", &ring);
    srand(atoi(arguments[0]));
    for (int round = 0; round < 200; round++) {
        for (int i = 0; i < 200; i++) ring[rand() % 100000] = rand();
        LAUNCH(kernel("noisy"), 1000);
        CHECK(cuCtxSynchronize());
    }
}

__attribute__((constructor)) static void hide_memory(int count, char **arguments) {
    if (count > 1 && !strcmp(arguments[1], "undumpable")) prctl(PR_SET_DUMPABLE, 0);
}

static int next_descriptor(void) {
    int number = dup(0);
    close(number);
    return number;
}

/* Cannot open its own memory, from before CUDA starts. It fails if launches or samples leave descriptors open. */
FRAME static void undumpable(char **arguments) {
    if (fopen("/proc/self/mem", "r")) exit(72);
    int before = next_descriptor();
    for (int i = 0; i < 100; i++) LAUNCH(kernel("step"), 1000);
    spin(CLOCKS_PER_SEC / 5);
    if (next_descriptor() > before + 10) exit(73);
    say("ready");
    getchar();
}

SCENARIOS(SCENARIO(naps), SCENARIO(handles), SCENARIO(scribbles), SCENARIO(undumpable))
