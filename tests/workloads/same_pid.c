/* Runs `PROGRAM burst 3`, then `PROGRAM simple 1` under the very same pid. */
#define _GNU_SOURCE
#include <linux/sched.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

int main(int argc, char **argv) {
    pid_t pid = fork();
    if (!pid) return execl(argv[1], argv[1], "burst", "3", NULL);
    waitpid(pid, NULL, 0);
    /* The kernel tells when a process started only to a tick of 10 ms. */
    usleep(30000);

    struct clone_args as = {.exit_signal = SIGCHLD, .set_tid = (uintptr_t)&pid, .set_tid_size = 1};
    long second = syscall(SYS_clone3, &as, sizeof as);
    if (!second) return execl(argv[1], argv[1], "simple", "1", NULL);
    if (second < 0) perror("clone3");
    return waitpid(pid, NULL, 0) != pid;
}
