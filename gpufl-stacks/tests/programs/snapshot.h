// Stops a test program so that the test can read its stack: the program writes its registers to
// stdout, and goes on when it gets a byte on stdin.
#pragma once
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/syscall.h>

#define NOINLINE __attribute__((noipa))
// Placed after a call, it prevents a tail call.
#define KEEP_FRAME() __asm__ volatile("" ::: "memory")

// Not through libc, which would run the lazy binder and may be the code under test.
static inline long raw_io(long number, long fd, void *data, long size) {
#ifdef __aarch64__
    register long x8 __asm__("x8") = number, x0 __asm__("x0") = fd, x2 __asm__("x2") = size;
    register void *x1 __asm__("x1") = data;
    __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2) : "memory");
    return x0;
#else
    __asm__ volatile("syscall" : "+a"(number) : "D"(fd), "S"(data), "d"(size) : "rcx", "r11", "memory");
    return number;
#endif
}

// `link` is zero unless the program was interrupted on arm64.
static NOINLINE void report(uint64_t ip, uint64_t sp, uint64_t bp, uint64_t link) {
    uint64_t message[5] = {ip, sp, bp, link, pthread_self()};
    raw_io(SYS_write, 1, message, sizeof message);
    if (raw_io(SYS_read, 0, message, 1) != 1) _Exit(0);
}

NOINLINE void snapshot(void) {
    uint64_t ip, sp, bp;
#ifdef __aarch64__
    __asm__ volatile("adr %0, .; mov %1, sp; mov %2, x29" : "=r"(ip), "=r"(sp), "=r"(bp) : : "x30");
#else
    __asm__ volatile("lea 0(%%rip), %0; mov %%rsp, %1; mov %%rbp, %2" : "=a"(ip), "=c"(sp), "=d"(bp));
#endif
    report(ip, sp, bp, 0);
    KEEP_FRAME();
}
