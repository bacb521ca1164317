/* A job with a page whose faults never end, as on a file system that does not answer. */
#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include "gpu.h"

extern char **environ;

static void *stuck_page(void) {
    void *page = mmap(NULL, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    int faults = syscall(SYS_userfaultfd, O_CLOEXEC);
    struct uffdio_api api = {.api = UFFD_API};
    struct uffdio_register range = {{(uintptr_t)page, 4096}, UFFDIO_REGISTER_MODE_MISSING};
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
FRAME static void variables(char **arguments) {
    char *first = environ[0];
    environ = stuck_page();
    *strchr(first, '=') = ' ';
    say("ready");
    getchar();
    _exit(0);
}

SCENARIOS(SCENARIO(handle), SCENARIO(variables))
