// Stacks of many shapes. The argument picks one.
#define _GNU_SOURCE
#include <alloca.h>
#include <elf.h>
#include <math.h>
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/ptrace.h>
#include <sys/uio.h>
#include <sys/user.h>
#include <sys/wait.h>
#include <time.h>
#include <ucontext.h>
#include <unistd.h>

#include "snapshot.h"

#ifdef __aarch64__
#define REALIGNS
#define TRAPS(name) void name(void) { __asm__("udf 0"); }
// Generated code does not show how large its frame is, so its caller needs a frame pointer too.
#define CALLS_GENERATED __attribute__((optimize("no-omit-frame-pointer")))
// stp x29, x30, [sp, -48]!; mov x29, sp (or mov x29, 0); blr x0; ldp x29, x30, [sp], 48; ret
#define JIT(second) "\xfd\x7b\xbd\xa9" second "\x00\x00\x3f\xd6\xfd\x7b\xc3\xa8\xc0\x03\x5f\xd6"
static const char WITH_FRAME[] = JIT("\xfd\x03\x00\x91"), BARE[] = JIT("\x1d\x00\x80\xd2");
#else
#define REALIGNS __attribute__((force_align_arg_pointer))
#define TRAPS(name) __attribute__((naked)) void name(void) { __asm__("ud2"); }
#define CALLS_GENERATED
// push rbp; mov rbp, rsp (or xor ebp, ebp); call rdi; pop rbp; ret
static const char WITH_FRAME[] = "\x55\x48\x89\xe5\xff\xd7\x5d\xc3", BARE[] = "\x55\x31\xed\xff\xd7\x5d\xc3";
#endif

NOINLINE void recurse(int depth) {
    if (depth > 1) recurse(depth - 1); else snapshot();
    KEEP_FRAME();
}

NOINLINE void use(void *data) { (void)data; }

NOINLINE void with_alloca(int size, void (*next)(void)) {
    use(memset(alloca(size), size, size));
    next();
    KEEP_FRAME();
}

// Alignment, alloca and stack arguments together make GCC describe the CFA by an expression.
NOINLINE REALIGNS void realigned(int size, void (*next)(void)) {
    _Alignas(64) char aligned[64];
    use(aligned);
    use(alloca(size));
    ((void (*)(int, int, int, int, int, int, int))(void *)next)(1, 2, 3, 4, 5, 6, size);
    KEEP_FRAME();
}

// Keeps data in the frame pointer's register across a call, as code with no frame pointer does.
#ifdef __aarch64__
void with_data_in_rbp(long data, void (*next)(void));
__asm__(".pushsection .text; .type with_data_in_rbp, @function; with_data_in_rbp: .cfi_startproc\n"
        "stp x29, x30, [sp, -16]!; .cfi_def_cfa_offset 16; .cfi_offset x29, -16; .cfi_offset x30, -8\n"
        "mov x29, x0; blr x1\n"
        "ldp x29, x30, [sp], 16; .cfi_def_cfa_offset 0; .cfi_restore x29; .cfi_restore x30\n"
        "ret; .cfi_endproc; .size with_data_in_rbp, . - with_data_in_rbp; .popsection");
#else
NOINLINE void with_data_in_rbp(long data, void (*next)(void)) {
    register long held __asm__("rbp") = data;
    __asm__ volatile("" : "+r"(held));
    next();
    __asm__ volatile("" : "+r"(held));
}
#endif

NOINLINE void site_a(void) { snapshot(); KEEP_FRAME(); }
NOINLINE void site_b(void) { with_data_in_rbp(rand(), snapshot); KEEP_FRAME(); }
NOINLINE void site_c(void) { with_alloca(100, site_b); KEEP_FRAME(); }
NOINLINE void site_d(void) { with_alloca(900, site_b); KEEP_FRAME(); }
NOINLINE void site_e(void) { realigned(40, site_a); KEEP_FRAME(); }

NOINLINE void *thread_main(void *unused) {
    void (*volatile sites[])(void) = {site_a, site_b, site_c, site_d, site_e};
    for (volatile int i = 0; i < 10; i++) sites[i % 5]();
    return unused;
}

static inline __attribute__((always_inline)) void inner_inline(void) {
    snapshot(); // line: inner_inline
    KEEP_FRAME();
}

static inline __attribute__((always_inline)) void outer_inline(void) {
    inner_inline(); // line: outer_inline
    KEEP_FRAME();
}

static NOINLINE void with_inlines(void) {
    outer_inline(); // line: with_inlines
    KEEP_FRAME();
}

static NOINLINE void on_signal(int number) { (void)number; snapshot(); _Exit(0); }
NOINLINE TRAPS(traps_at_entry)

NOINLINE __attribute__((noreturn)) void never_returns(void) { snapshot(); _Exit(0); }
NOINLINE void ends_in_call(void) { never_returns(); }

NOINLINE CALLS_GENERATED void run_generated(const char *code, size_t size) {
    void *page = mmap(0, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    __builtin___clear_cache(memcpy(page, code, size), (char *)page + size);
    ((void (*)(void (*)(void)))page)(snapshot);
    KEEP_FRAME();
}

// Passes through the PLT, the lazy binder and the vDSO. Reading the time there starts again at each tick of
// the clock, and so may never end in single steps.
NOINLINE void stepped_leaf(void) {
    struct timespec resolution;
    clock_getres(CLOCK_REALTIME_COARSE, &resolution);
}

NOINLINE void stepped_middle(void) { with_data_in_rbp(1, stepped_leaf); KEEP_FRAME(); }

#ifdef __aarch64__
static volatile long is_stepping;

// A program cannot step itself here, so a child does it.
static void step_parent(void) {
    struct user_regs_struct at;
    pid_t parent = getppid();
    if (ptrace(PTRACE_ATTACH, parent, 0, 0)) _Exit(kill(parent, SIGKILL));
    waitpid(parent, 0, 0);
    ptrace(PTRACE_POKEDATA, parent, &is_stepping, 1L);
    long reached = 1;
    while (reached > 0 && !ptrace(PTRACE_SINGLESTEP, parent, 0, 0) && waitpid(parent, 0, 0) > 0) {
        ptrace(PTRACE_GETREGSET, parent, NT_PRSTATUS, &(struct iovec){&at, sizeof at});
        reached = ptrace(PTRACE_PEEKDATA, parent, &is_stepping, 0);
        if (reached == 2) report(at.pc, at.sp, at.regs[29], at.regs[30]);
    }
    _Exit(0);
}

NOINLINE void stepped(void) {
    if (!fork()) step_parent();
    while (!is_stepping) continue;
    is_stepping = 2;
    with_alloca(64, stepped_middle);
    is_stepping = 0;
}
#else
static void on_step(int number, siginfo_t *info, void *context) {
    (void)number, (void)info;
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    report(registers[REG_RIP], registers[REG_RSP], registers[REG_RBP], 0);
}

// The trap flag raises SIGTRAP after every instruction.
#define CHANGE_FLAGS(how) \
    __asm__ volatile("pushf; .cfi_adjust_cfa_offset 8; " how ", (%%rsp); popf; .cfi_adjust_cfa_offset -8" ::: "memory", "cc")

NOINLINE void stepped(void) {
    sigaction(SIGTRAP, &(struct sigaction){.sa_sigaction = on_step, .sa_flags = SA_SIGINFO}, 0);
    CHANGE_FLAGS("orq $0x100");
    with_alloca(64, stepped_middle);
    CHANGE_FLAGS("andq $~0x100");
}
#endif

int main(int count, char **arguments) {
    const char *shape = arguments[1];
    if (!strcmp(shape, "recurse") && count > 2) recurse(atoi(arguments[2]));
    if (!strcmp(shape, "inlines")) with_inlines();
    if (!strcmp(shape, "noreturn")) ends_in_call();
    if (!strcmp(shape, "step")) stepped();
    if (!strcmp(shape, "signal")) {
        signal(SIGILL, on_signal);
        traps_at_entry();
    }
    if (!strcmp(shape, "jit")) run_generated(WITH_FRAME, sizeof WITH_FRAME);
    if (!strcmp(shape, "bare-jit")) run_generated(BARE, sizeof BARE);
    if (!strcmp(shape, "threads")) {
        // Both stacks exist at once, so they lie at different addresses.
        for (int i = 1; i <= 2; i++) {
            pthread_t thread;
            pthread_attr_t attributes;
            pthread_attr_init(&attributes);
            pthread_attr_setstack(&attributes, aligned_alloc(4096, 1 << 20), 1 << 20);
            pthread_create(&thread, &attributes, thread_main, 0);
            pthread_join(thread, 0);
        }
    }
    KEEP_FRAME();
    return 0;
}
