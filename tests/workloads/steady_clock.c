/* Preloaded, it hides steps of the wall clock from a job. The simulated GPU keeps time by that
 * clock, where a real one has a timer of its own. */
#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static const int64_t SECOND = 1000000000;
/* When CLOCK_MONOTONIC was zero. */
static int64_t epoch;

static int64_t true_time(clockid_t clock) {
    struct timespec time;
    syscall(SYS_clock_gettime, clock, &time);
    return time.tv_sec * SECOND + time.tv_nsec;
}

__attribute__((constructor)) static void start(void) {
    epoch = true_time(CLOCK_REALTIME) - true_time(CLOCK_MONOTONIC);
}

static struct timespec split(int64_t time) { return (struct timespec){time / SECOND, time % SECOND}; }

static struct timespec monotonic(const struct timespec *wall) {
    return split(wall->tv_sec * SECOND + wall->tv_nsec - epoch);
}

int clock_gettime(clockid_t clock, struct timespec *time) {
    *time = split(clock == CLOCK_REALTIME ? true_time(CLOCK_MONOTONIC) + epoch : true_time(clock));
    return 0;
}

int clock_nanosleep(clockid_t clock, int flags, const struct timespec *time, struct timespec *left) {
    struct timespec until = *time;
    if (clock == CLOCK_REALTIME && flags == TIMER_ABSTIME)
        clock = CLOCK_MONOTONIC, until = monotonic(time);
    return syscall(SYS_clock_nanosleep, clock, flags, &until, left) ? errno : 0;
}

int pthread_cond_timedwait(pthread_cond_t *changed, pthread_mutex_t *lock,
                           const struct timespec *time) {
    struct timespec until = monotonic(time);
    return pthread_cond_clockwait(changed, lock, CLOCK_MONOTONIC, &until);
}
