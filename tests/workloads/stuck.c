/* A job with a page whose faults never end, as on a file system that does not answer. */
#include <dlfcn.h>
#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include "gpu.h"

extern char **environ;

static void *stuck_page(void) {
    void *page = mmap(NULL, getpagesize(), PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    int faults = syscall(SYS_userfaultfd, O_CLOEXEC);
    struct uffdio_api api = {.api = UFFD_API};
    struct uffdio_register range = {{(uintptr_t)page, getpagesize()}, UFFDIO_REGISTER_MODE_MISSING};
    if (ioctl(faults, UFFDIO_API, &api) || ioctl(faults, UFFDIO_REGISTER, &range)) {
        say("no userfaultfd");
        exit(0);
    }
    return page;
}

/* For each line of input, makes a launch whose kernel has its name in such a page.
 * The driver refuses it. */
FRAME static void handle(char **arguments) {
    struct {
        const char *first, *name;
    } function = {"stuck", stuck_page()};
    for (say("ready"); getchar() != EOF; say("ok"))
        cuLaunchKernel((CUfunction)&function, 0, 0, 0, 0, 0, 0, 0, NULL, NULL, NULL);
}

/* Sets its title as `setproctitle` does, and has its variables in such a page. */
static char **hide_variables(void) {
    char **before = environ;
    environ = stuck_page();
    *strchr(before[0], '=') = ' ';
    return before;
}

FRAME static void variables(char **arguments) {
    hide_variables();
    say("ready");
    getchar();
    _exit(0);
}

/* goes_on PLUGIN: the same, and after a line of input it loads a library and launches from that. */
FRAME static void goes_on(char **arguments) {
    char **before = hide_variables();
    say("ready");
    getchar();
    environ = before;
    void (*run)(CUfunction) = dlsym(dlopen(arguments[0], RTLD_NOW), "plugin_run");
    for (int i = 0; i < 10; i++) run(kernel("late"));
    CHECK(cuCtxSynchronize());
    say("ok");
    getchar();
}

/* Pages of this program that it never maps. */
__attribute__((used)) static const char padding[16 << 20] = {1};

/* From a line of input on, its memory is locked until the `dead_mount` that it runs from answers. */
FRAME static void locks(char **arguments) {
    int cached = open("/proc/self/exe", O_RDONLY), direct = open("/proc/self/exe", O_RDONLY | O_SYNC);
    say("ready");
    getchar();
    posix_fadvise(cached, 0, 0, POSIX_FADV_DONTNEED);
    posix_fadvise(cached, sizeof padding / 2, 4096, POSIX_FADV_WILLNEED);
    /* This takes the lock, and then waits for that page to be read. */
    mmap(NULL, 4096, PROT_READ, MAP_PRIVATE, direct, 0);
    getchar();
}

SCENARIOS(SCENARIO(handle), SCENARIO(variables), SCENARIO(goes_on), SCENARIO(locks))
