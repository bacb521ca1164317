/* Has gpufl's probes without its shim, and feeds them what no shim would. */
#define _GNU_SOURCE
#include <elf.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <time.h>

#include "gpu.h"

/* The records of gpufl-abi, as far as they are used here. The test defines its VERSION. */
struct call {
    uint16_t version;
    uint8_t kind, flags;
    uint32_t api, correlation, ended;
    uint64_t duration, ranges, args[3], ip, sp, fp;
};
struct range_path {
    uint64_t hash, text, len;
};
enum { LAUNCH_CALL = 1, CALL_KINDS = 12 };
enum { NAME = 1, DEVICE, KERNEL, TAGS = 10 };
static const uint16_t FIXED_BYTES[TAGS] = {8, 8, 72, 88, 56, 64, 16, 16, 24, 64};

static volatile uint16_t call_semaphore __attribute__((section(".probes"), used));
static volatile uint16_t batch_semaphore __attribute__((section(".probes"), used));

#ifdef __aarch64__
#define ARGUMENTS "8@x0 8@x1"
#define FIRST "x0"
#define SECOND "x1"
#define READ_REGISTERS(call)                                                                       \
    __asm__ volatile("mov %2, x29\n mov %1, sp\n adr %0, ."                                        \
                     : "=r"(call.ip), "=r"(call.sp), "=r"(call.fp) : : "x30")
#else
#define ARGUMENTS "8@%%rdi 8@%%rsi"
#define FIRST "rdi"
#define SECOND "rsi"
#define READ_REGISTERS(call)                                                                       \
    __asm__ volatile("mov %%rbp, %2\n mov %%rsp, %1\n lea 0(%%rip), %0\n nop"                      \
                     : "=a"(call.ip), "=d"(call.sp), "=c"(call.fp))
#endif

#define PROBE(name, first, second)                                                                 \
    register uint64_t a __asm__(FIRST) = (uint64_t)first, b __asm__(SECOND) = second;              \
    __asm__ volatile("1: nop\n .pushsection .note.stapsdt, \"\", @note\n .balign 4\n"              \
                     ".4byte 8, 3f - 2f, 3\n .asciz \"stapsdt\"\n"                                 \
                     "2: .8byte 1b, 0, " name "_semaphore\n"                                       \
                     ".asciz \"gpufl\", \"" name "\", \"" ARGUMENTS "\"\n"                         \
                     "3: .balign 4\n .popsection" ::"r"(a), "r"(b) : "memory")

FRAME static void send_call(const void *call) { PROBE("call", call, 0); }
FRAME static void send_batch(const void *batch, uint64_t len) { PROBE("batch", batch, len); }

static uint64_t roll(void) {
    static uint64_t state = 1;
    state ^= state << 13, state ^= state >> 7;
    return state ^= state << 17;
}

/* Often a value at the edge of some integer type. */
static uint64_t extreme(void) {
    const uint64_t edges[] = {0, 1, 1, 2, UINT32_MAX, INT32_MAX, INT64_MAX, 1ull << 63, UINT64_MAX};
    return roll() % 4 ? edges[roll() % 9] : roll() >> roll() % 64;
}

static uint64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000ull + time.tv_nsec;
}

static uint64_t batch[1 << 14], *end;

static uint64_t *add(int tag, const char *text, uint32_t len) {
    uint64_t *fixed = end + 1, words = FIXED_BYTES[tag] / 8 + (len + 7) / 8;
    *end = tag | FIXED_BYTES[tag] << 16 | (uint64_t)len << 32;
    memset(fixed, 0, words * 8);
    memcpy((char *)fixed + FIXED_BYTES[tag], text, len);
    end = fixed + words;
    return fixed;
}

/* Starts a batch that knows the device 0, and one name. */
static void begin(uint16_t version, const char *name, uint32_t len) {
    batch[0] = version | 1ull << 32, batch[1] = batch[2] = now();
    end = batch + 3;
    add(DEVICE, "forged", 6);
    add(NAME, name, len)[0] = 1;
}

static void add_kernel(uint32_t correlation) {
    uint64_t *kernel = add(KERNEL, "", 0);
    kernel[0] = now() - 1000, kernel[1] = kernel[0] + 1000, kernel[3] = correlation, kernel[5] = 1;
}

static void send(void) { send_batch(batch, (end - batch) * 8); }

FRAME static void launch(void) {
    static uint32_t correlation;
    struct call call = {.version = VERSION, .kind = LAUNCH_CALL, .correlation = ++correlation};
    READ_REGISTERS(call);
    send_call(&call);
}

/* Six probes, each wrong. */
static void versions(void) {
    for (int i = 0; i < 3; i++) {
        uint16_t version = (uint16_t[]){0, 1, UINT16_MAX}[i];
        send_call(&(struct call){.version = version, .kind = LAUNCH_CALL});
        begin(version, "wrong", 5), add_kernel(1), send();
    }
}

/* Eight. */
static void lengths(void) {
    begin(VERSION, "wrong", 5), add_kernel(1);
    uint64_t right = (end - batch) * 8;
    uint64_t wrong[] = {0, 23, right - 1, 65536, (1ull << 32) + right, UINT64_MAX};
    for (int i = 0; i < 6; i++) send_batch(batch, wrong[i]);
    batch[3] |= (uint64_t)UINT32_MAX << 32, send();
    batch[3] = KERNEL | 0xffff0000, send();
}

/* Nine. */
static void pointers(void) {
    size_t page = getpagesize();
    char *pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(pages + page, page, PROT_NONE);
    /* Null, forbidden, not canonical, and the kernel's. */
    void *wrong[] = {NULL, pages + page, (void *)(1ull << 62), (void *)0xffffffff81000000};
    for (int i = 0; i < 4; i++) send_call(wrong[i]), send_batch(wrong[i], 64);
    memcpy(pages + page - 24, batch, 24);
    send_batch(pages + page - 24, 1024);
}

/* Records that are framed well, and hold anything. */
static void values(void) {
    for (int round = 0; round < 3000; round++) {
        struct range_path path = {roll(), roll() % 2 ? (uint64_t)batch : extreme(), extreme()};
        send_call(&(struct call){VERSION, roll() % CALL_KINDS, roll(), extreme(), extreme(), extreme(),
                                 extreme(), roll() % 2 ? (uint64_t)&path : extreme(),
                                 {extreme(), extreme(), extreme()},
                                 extreme(), roll() % 2 ? (uint64_t)&path : extreme(), extreme()});
        begin(VERSION, "\xff\x1b[2J\n;", 7);
        if (round % 8 == 0) batch[1] = extreme(), batch[2] = extreme();
        for (int record = 0; record < 8; record++) {
            for (uint64_t *word = add(roll() % TAGS, "", 0); word < end; word++)
                *word = roll() % 2 ? extreme() : roll() % 3;
        }
        send();
        if (round % 16 == 0) usleep(1000);
    }
}

/* 480 MB of names, no two alike. */
static void names(void) {
    static char name[16000];
    memset(name, 'n', sizeof name);
    for (int i = 0; i < 30000; i++) {
        sprintf(name, "_Z15990%08d", i), name[15] = 'n';
        begin(VERSION, name, sizeof name), add_kernel(0), send();
        if (i % 8 == 0) usleep(1000);
    }
}

/* Each bit of `path` chooses one of two return addresses. */
FRAME static void descend(uint32_t path) {
    if (path == 1) {
        launch();
    } else if (path & 1) {
        descend(path >> 1);
        __asm__ volatile("nop");
    } else {
        descend(path >> 1);
    }
}

static void stacks(void) {
    for (uint32_t i = 0; i < 60000; i++) {
        descend(1 << 24 | i);
        if (i % 16 == 0) usleep(1000);
    }
}

/* Calls its argument. It runs wherever it is mapped. */
FRAME static void relay(void (*function)(void)) { function(); }
extern const char __executable_start[];

/* Launches from inside damaged copies of this program, and cuts some short afterwards. */
static void files(void) {
    static char sound[1 << 20], damaged[sizeof sound];
    size_t size = read(open("/proc/self/exe", O_RDONLY), sound, sizeof sound);
    size_t code = (char *)relay - __executable_start;
    const Elf64_Ehdr *header = (void *)sound;
    const Elf64_Shdr *sections = (void *)(sound + header->e_shoff);
    for (int i = 0; i < 300; i++) {
        memcpy(damaged, sound, size);
        for (int change = 0; change < 12; change++) {
            const Elf64_Shdr *section = &sections[roll() % header->e_shnum];
            size_t places[] = {16 + roll() % 800, (char *)section - sound + roll() % 64,
                               section->sh_offset + roll() % (section->sh_size + 1)};
            memcpy(damaged + places[roll() % 3] % size, &(uint64_t){extreme()}, 1 + roll() % 8);
        }
        memcpy(damaged + code, sound + code, 32);
        /* A damaged note could put a breakpoint in the middle of `relay`. */
        for (char *at; (at = memmem(damaged, size, "gpufl", 6));) *at = 'x';
        int file = memfd_create("damaged", 0);
        if (write(file, damaged, size) != (ssize_t)size) exit(1);
        char *mapped = mmap(NULL, size, PROT_READ | PROT_EXEC, MAP_PRIVATE, file, 0);
        ((__typeof__(relay) *)(mapped + code))(launch);
        usleep(3000);
        if (i % 3 == 0 && ftruncate(file, roll() % size)) exit(1);
        close(file);
    }
}

/* Reads the names of the functions above until the end of its input, and answers each. */
FRAME static void serve(char **arguments) {
    const struct {
        const char *name;
        void (*run)(void);
    } all[] = {SCENARIO(versions), SCENARIO(lengths), SCENARIO(pointers), SCENARIO(values),
               SCENARIO(names),    SCENARIO(stacks),  SCENARIO(files)};
    char request[32];
    say("ready");
    while (scanf("%31s", request) == 1) {
        while (!call_semaphore || !batch_semaphore) usleep(10000);
        for (size_t i = 0; i < sizeof all / sizeof *all; i++)
            if (!strcmp(request, all[i].name)) all[i].run();
        say("ok");
    }
}

SCENARIOS(SCENARIO(serve))
