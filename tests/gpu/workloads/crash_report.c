/* Preloaded into a job, it says where a fatal signal came, with the innermost frame last.
 * A job that sets an alarm thus also says where it hangs. */
#define _GNU_SOURCE
#include <execinfo.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <unistd.h>

enum { MAX_FRAMES = 64 };

static void report(int number, siginfo_t *info, void *unused) {
    void *frames[MAX_FRAMES];
    char thread[16] = "";
    prctl(PR_GET_NAME, thread);
    for (int depth = backtrace(frames, MAX_FRAMES); depth--;)
        backtrace_symbols_fd(&frames[depth], 1, STDERR_FILENO);
    dprintf(STDERR_FILENO, "signal %d at %p, on thread %s\n", number, info->si_addr, thread);
    raise(number);
}

__attribute__((constructor)) static void install(void) {
    /* The first call loads the unwinder, which a handler must not do. */
    backtrace((void *[1]){0}, 1);
    struct sigaction action = {.sa_sigaction = report, .sa_flags = SA_SIGINFO | SA_RESETHAND};
    static const int FATAL[] = {SIGSEGV, SIGBUS, SIGILL, SIGTRAP, SIGFPE, SIGABRT, SIGALRM, 0};
    for (const int *number = FATAL; *number; number++) sigaction(*number, &action, NULL);
}
