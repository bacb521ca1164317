// Stops a test program so that the test can read its stack: the program writes its registers to
// stdout, and goes on when it gets a byte on stdin.
#pragma once
#include <stdint.h>
#include <stdlib.h>
#include <sys/syscall.h>

#define NOINLINE __attribute__((noipa))
// Placed after a call, it prevents a tail call.
#define KEEP_FRAME() __asm__ volatile("" ::: "memory")

// Not through libc, which would run the lazy binder and may be the code under test.
static inline long raw_io(long number, long fd, void *data, long size) {
    __asm__ volatile("syscall" : "+a"(number) : "D"(fd), "S"(data), "d"(size) : "rcx", "r11", "memory");
    return number;
}

static void report(uint64_t ip, uint64_t sp, uint64_t bp) {
    uint64_t message[4] = {ip, sp, bp, (uint64_t)__builtin_thread_pointer()};
    raw_io(SYS_write, 1, message, sizeof message);
    if (raw_io(SYS_read, 0, message, 1) != 1) _Exit(0);
}

NOINLINE void snapshot(void) {
    uint64_t ip, sp, bp;
    __asm__ volatile("lea 0(%%rip), %0; mov %%rsp, %1; mov %%rbp, %2" : "=a"(ip), "=c"(sp), "=d"(bp));
    report(ip, sp, bp);
    KEEP_FRAME();
}
