// Native stacks that are hard to walk, or easy to take for one another.
#include <alloca.h>
#include <dlfcn.h>
#include <signal.h>

#include "gpu.h"

FRAME static void leaf(CUfunction function) { LAUNCH(function, 1000); }

FRAME static void descend(int depth, size_t bytes, CUfunction function) {
    void *room = memset(alloca(bytes), depth, bytes);
    asm volatile("" : : "r"(room) : "memory");
    if (depth > 1) descend(depth - 1, bytes, function);
    else leaf(function);
}

// deep FRAMES BYTES_PER_FRAME
FRAME static void deep(char **arguments) {
    CUfunction function = kernel("deep");
    for (int i = 0; i < 3; i++) descend(atoi(arguments[0]), atoi(arguments[1]), function);
}

FRAME static void left(CUfunction function) { descend(20, 1024, function); }
FRAME static void right(CUfunction function) { descend(20, 1024, function); }

// Two stacks with one stack pointer, which differ in one return address 20 KB from the leaf. The
// pauses give a profiler time to learn them.
FRAME static void twins(char **) {
    CUfunction function = kernel("twin");
    for (int i = 0; i < 2000; i++) {
        (i >= 1000 && i % 4 == 0 ? right : left)(function);
        if (i % 200 == 0) usleep(50000);
    }
}

namespace model {
template <typename T> struct Layer {
    __attribute__((always_inline)) void inner(CUfunction function) {
        LAUNCH(function, 1000); // line: inner
    }
    __attribute__((always_inline)) void outer(CUfunction function) {
        inner(function); // line: outer
    }
    FRAME void forward(CUfunction function) {
        outer(function); // line: forward
    }
};
} // namespace model

FRAME static void inlines(char **) { model::Layer<float>().forward(kernel("inlined")); }

static CUfunction from_handler;
FRAME static void handler(int) { leaf(from_handler); }

FRAME static void signalled(char **) {
    from_handler = kernel("signalled");
    signal(SIGUSR1, handler);
    raise(SIGUSR1);
}

// plugins LIBRARY...: loads each, prints where, runs it, and unloads it.
FRAME static void plugins(char **arguments) {
    for (; *arguments; arguments++) {
        void *library = dlopen(*arguments, RTLD_NOW);
        if (!library) exit(fprintf(stderr, "%s\n", dlerror()));
        auto run = reinterpret_cast<void (*)(CUfunction)>(dlsym(library, "plugin_run"));
        printf("%p\n", reinterpret_cast<void *>(run));
        fflush(stdout);
        CUfunction function = kernel("plugged");
        for (int i = 0; i < 100; i++) {
            run(function);
            if (i % 25 == 0) usleep(40000);
        }
        dlclose(library);
    }
}

SCENARIOS(SCENARIO(deep), SCENARIO(twins), SCENARIO(inlines), SCENARIO(signalled),
          SCENARIO(plugins))
