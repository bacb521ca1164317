/* Programs that end in other ways than by returning from `main`. */
#include <pthread.h>
#include <signal.h>
#include <time.h>

#include "gpu.h"

FRAME static void launch_named(const char *name, int count) {
    CUfunction function = kernel(name);
    while (count-- > 0) LAUNCH(function, 1000);
}

static void vanish(const char *how) {
    if (!strcmp(how, "exec")) execl("/bin/true", "true", NULL);
    if (!strcmp(how, "_exit")) _exit(0);
    raise(atoi(how));
}

/* waits HOW: runs 1,000 kernels, waits for them, and ends by `exec`, `_exit` or a signal's number. */
FRAME static void waits(char **arguments) {
    launch_named("awaited", 1000);
    CHECK(cuCtxSynchronize());
    vanish(arguments[0]);
}

/* Launches from one stack, and waits. It then prints the time, launches some more, and is killed. */
FRAME static void dies_busy(char **arguments) {
    for (volatile int round = 0;; round++) {
        launch_named("busy", 10);
        if (round == 500) raise(SIGKILL);
        CHECK(cuCtxSynchronize());
        usleep(1000);
        if (round < 499) continue;
        struct timespec now;
        clock_gettime(CLOCK_REALTIME, &now);
        printf("%ld%09ld\n", now.tv_sec, now.tv_nsec);
        fflush(stdout);
    }
}

/* Runs kernels at the first line of input, and never waits for them. It is killed at the next. */
FRAME static void never_waits(char **arguments) {
    say("ready");
    getchar();
    launch_named("finished", 20);
    getchar();
    LAUNCH(kernel("unfinished"), 3600 * 1000000000ull);
    raise(SIGKILL);
}

/* runs_ahead STEPS: after that many steps, it launches one whose last kernel never ends. It is killed at
 * the next line of input. A step is 200 kernels of 1 ms, and 300 short ones come between two. */
FRAME static void runs_ahead(char **arguments) {
    CUfunction heavy = kernel("heavy");
    say("ready");
    getchar();
    for (int steps = atoi(arguments[0]);; steps--) {
        for (int count = 0; count < 200; count++) LAUNCH(heavy, 1000000);
        if (steps == 0) break;
        CHECK(cuCtxSynchronize());
        launch_named("light", 300);
    }
    LAUNCH(kernel("unfinished"), 3600 * 1000000000ull);
    getchar();
    raise(SIGKILL);
}

FRAME static void *serve(void *unused) {
    char name[256];
    int count;
    use_device(0);
    for (say("ready"); scanf("%255s %d", name, &count) == 2; say("ok")) {
        launch_named(name, count);
        CHECK(cuCtxSynchronize());
    }
    return NULL;
}

/* The main thread ends. Another serves lines of `KERNEL COUNT`, and ends with its input. */
FRAME static void outlived(char **arguments) {
    pthread_t thread;
    pthread_create(&thread, NULL, serve, NULL);
    pthread_exit(NULL);
}

FRAME static void *serve_once(void *unused) {
    say("ready");
    while (getchar() != '\n') continue;
    outlived(NULL);
    return NULL;
}

/* As `outlived`, but the main thread ends at the first line of input, and its heir at the second. */
FRAME static void relay(char **arguments) {
    pthread_t thread;
    say("ready");
    while (getchar() != '\n') continue;
    pthread_create(&thread, NULL, serve_once, NULL);
    pthread_exit(NULL);
}

SCENARIOS(SCENARIO(waits), SCENARIO(dies_busy), SCENARIO(never_waits), SCENARIO(runs_ahead),
          SCENARIO(outlived), SCENARIO(relay))
