/* Kernel launches: from many places, in many ways, and at many rates. */
#include <dlfcn.h>
#include <pthread.h>
#include <sys/wait.h>
#include <time.h>

#include "gpu.h"

FRAME static void site_a(CUfunction function) { LAUNCH(function, 1000); }
FRAME static void site_b(CUfunction function) { LAUNCH(function, 3000); }
FRAME static void wrapper(CUfunction function) { site_a(function); }

/* Three stacks. Two end in the same function, and two launch the same kernel from it. */
FRAME static void steps(int count) {
    CUfunction add = kernel("add"), scale = kernel("_Z5scaleIfEvPT_i");
    for (int i = 0; i < count; i++) {
        site_a(add);
        site_a(add);
        wrapper(add);
        site_b(scale);
    }
}

/* simple STEPS */
FRAME static void simple(char **arguments) { steps(atoi(arguments[0])); }

FRAME static void *worker(void *count) {
    use_device(0);
    steps(atoi(count));
    return NULL;
}

/* threads STEPS: the main thread and three others. */
FRAME static void threads(char **arguments) {
    pthread_t others[3];
    for (int i = 0; i < 3; i++) pthread_create(&others[i], NULL, worker, arguments[0]);
    steps(atoi(arguments[0]));
    for (int i = 0; i < 3; i++) pthread_join(others[i], NULL);
}

/* burst LAUNCHES: as fast as the driver takes them. */
FRAME static void burst(char **arguments) {
    CUfunction empty = kernel("empty");
    for (int left = atoi(arguments[0]); left > 0; left--) LAUNCH(empty, 100);
}

FRAME static void launch_named(const char *name, int count) {
    CUfunction function = kernel(name);
    while (count-- > 0) LAUNCH(function, 1000);
    CHECK(cuCtxSynchronize());
}

/* Reads lines of `KERNEL COUNT` until the end of its input, and answers each when it has run. */
FRAME static void serve(char **arguments) {
    char name[256];
    int count;
    say("ready");
    while (scanf("%255s %d", name, &count) == 2) {
        launch_named(name, count);
        say("ok");
    }
}

CUresult cuCtxSynchronize_v2(CUcontext context);

/* For each line, waits for the GPU as CUDA 13's runtime does, and then as CUDA 12's does. */
FRAME static void both_waits(char **arguments) {
    for (say("ready"); getchar() == '\n'; say("ok")) {
        CHECK(cuCtxSynchronize_v2(NULL));
        CHECK(cuCtxSynchronize());
    }
}

/* ticks COUNT: a launch of `tick` every 10 ms or so. */
FRAME static void ticks(char **arguments) {
    CUfunction tick = kernel("tick");
    for (int left = atoi(arguments[0]); left > 0; left--) {
        LAUNCH(tick, 1000);
        usleep(10000);
    }
}

FRAME static void decode(void) {
    for (volatile int i = 0; i < 1000000; i++) continue;
}

/* Spends a second of CPU time between two launches, as a slow data loader does. */
FRAME static void loads(char **arguments) {
    launch_named("step", 1);
    while (clock() < CLOCKS_PER_SEC) decode();
    launch_named("step", 1);
}

typedef __typeof__(cuLaunchKernel) Launch;
typedef __typeof__(cuLaunchKernelEx) LaunchEx;
typedef __typeof__(cuLaunchCooperativeKernel) LaunchCooperative;
Launch cuLaunchKernel_ptsz;
LaunchEx cuLaunchKernelEx_ptsz;
LaunchCooperative cuLaunchCooperativeKernel_ptsz;

static uint64_t one_microsecond = 1000;
static void *params[] = {&one_microsecond};

FRAME static void plain(Launch *launch, const char *name) {
    CHECK(launch(kernel(name), 2, 3, 4, 5, 6, 7, 2048, NULL, params, NULL));
}

FRAME static void extended(LaunchEx *launch, const char *name) {
    CUlaunchConfig config = {2, 3, 4, 5, 6, 7, 2048};
    CHECK(launch(&config, kernel(name), params, NULL));
}

FRAME static void cooperative(LaunchCooperative *launch, const char *name) {
    CHECK(launch(kernel(name), 2, 3, 4, 5, 6, 7, 2048, NULL, params));
}

/* How a static cudart reaches the driver: no symbol of libcuda is bound by the loader. */
static void *look_up(const char *name, cuuint64_t flags) {
    __typeof__(cuGetProcAddress) *get = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuGetProcAddress_v2");
    void *function;
    CHECK(get(name, &function, CUDA_VERSION, flags, NULL));
    return function;
}

/* One launch by each entry point, of a kernel that is named after it, and one that fails. */
FRAME static void variants(char **arguments) {
    plain(cuLaunchKernel, "plain");
    plain(cuLaunchKernel_ptsz, "plain_ptsz");
    plain(look_up("cuLaunchKernel", 0), "plain_looked_up");
    extended(cuLaunchKernelEx, "extended");
    extended(cuLaunchKernelEx_ptsz, "extended_ptsz");
    extended(look_up("cuLaunchKernelEx", CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM),
             "extended_looked_up");
    cooperative(cuLaunchCooperativeKernel, "cooperative");
    cooperative(cuLaunchCooperativeKernel_ptsz, "cooperative_ptsz");
    if (!cuLaunchKernel(kernel("refused"), 0, 0, 0, 0, 0, 0, 0, NULL, params, NULL)) exit(1);
}

/* One launch of `on_N` on each visible device N. */
FRAME static void devices(char **arguments) {
    int count;
    CHECK(cuDeviceGetCount(&count));
    for (int ordinal = 0; ordinal < count; ordinal++) {
        char name[32];
        snprintf(name, sizeof name, "on_%d", ordinal);
        use_device(ordinal);
        launch_named(name, 1);
    }
}

/* long_beside_short SECONDS: one long kernel, and 100 short ones on another stream meanwhile. */
FRAME static void long_beside_short(char **arguments) {
    int seconds = atoi(arguments[0]);
    CUfunction quick = kernel("short");
    LAUNCH_ON(new_stream(), kernel("long"), seconds * 1000000000ull);
    for (int i = 0; i < 100; i++) {
        LAUNCH(quick, 5000);
        usleep(seconds * 9000);
    }
}

/* Forks a child that exits and one that execs, while records wait in CUPTI's buffers. */
FRAME static void forks(char **arguments) {
    launch_named("before", 10);
    for (int execs = 0; execs < 2; execs++) {
        int status;
        pid_t child = fork();
        if (!child && execs) execl("/proc/self/exe", "launches", "burst", "7", NULL);
        if (!child) exit(execs);
        if (waitpid(child, &status, 0) != child || status) exit(1);
    }
    launch_named("after", 10);
}

/* Exits while a kernel still runs. */
FRAME static void abandons(char **arguments) {
    launch_named("finished", 5);
    LAUNCH(kernel("unfinished"), 3600 * 1000000000ull);
    exit(0);
}

SCENARIOS(SCENARIO(simple), SCENARIO(threads), SCENARIO(burst), SCENARIO(serve), SCENARIO(ticks),
          SCENARIO(variants), SCENARIO(devices), SCENARIO(long_beside_short), SCENARIO(forks),
          SCENARIO(abandons), SCENARIO(loads), SCENARIO(both_waits))
