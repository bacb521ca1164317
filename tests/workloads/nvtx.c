/* NVTX from a program and two libraries, each of which has its own copy of NVTX's state. */
#define _GNU_SOURCE
#include <nvtx3/nvToolsExtCuda.h>
#include <pthread.h>

#include "gpu.h"

void range_push(const char *name);
void range_pop(void);
void all_reduce(uint64_t bytes);

#define ATTRIBUTES(...)                                                                            \
    (&(nvtxEventAttributes_t){.version = NVTX_VERSION, .size = NVTX_EVENT_ATTRIB_STRUCT_SIZE,      \
                              __VA_ARGS__})
#define ASCII(text) .messageType = NVTX_MESSAGE_TYPE_ASCII, .message.ascii = text

static void on_another_thread(void *(*body)(void *), void *argument) {
    pthread_t thread;
    pthread_create(&thread, NULL, body, argument);
    pthread_join(thread, NULL);
}

static void *load(void *unused) {
    use_device(0);
    LAUNCH(kernel("load"), 1000);
    return NULL;
}

/* Launches `before`, three steps that each have ranges within, and `after`. */
FRAME static void training(char **arguments) {
    LAUNCH(kernel("before"), 1000);
    for (int step = 0; step < 3; step++) {
        nvtxRangePushA("step");
        range_push("forward");
        LAUNCH(kernel("gemm"), 2000);
        range_pop();
        all_reduce(4096);
        LAUNCH(kernel("update"), 1000);
        on_another_thread(load, NULL);
        range_pop();
        LAUNCH(kernel("between"), 1000);
    }
    LAUNCH(kernel("after"), 1000);
}

/* For each line of input, launches from one stack inside a range with a new name, and then outside. */
FRAME static void numbered(char **arguments) {
    CUfunction function = kernel("same");
    char line[32];
    say("ready");
    for (int step = 0; fgets(line, sizeof line, stdin); step++, say("ok")) {
        sprintf(line, "step %d", step);
        nvtxRangePushA(line);
        for (volatile int i = 0; i < 20; i++) {
            if (i == 10) nvtxRangePop();
            LAUNCH(function, 1000);
        }
    }
}

/* Ranges of two domains that overlap without nesting, and a pop with nothing to close. */
FRAME static void crossed(char **arguments) {
    nvtxDomainHandle_t domain = nvtxDomainCreateA("io");
    nvtxRangePop();
    nvtxRangePushA("compute");
    nvtxDomainRangePushEx(domain, ATTRIBUTES(ASCII("read")));
    LAUNCH(kernel("in_both"), 1000);
    nvtxRangePop();
    LAUNCH(kernel("in_read"), 1000);
    nvtxDomainRangePop(domain);
    LAUNCH(kernel("in_neither"), 1000);
}

static void *end_range(void *id) {
    nvtxRangeEnd(*(nvtxRangeId_t *)id);
    return NULL;
}

/* Every way of making a range or a mark. Each is named after what it shows. */
FRAME static void forms(char **arguments) {
    nvtxDomainHandle_t wide = nvtxDomainCreateW(L"größe");
    nvtxNameCategoryA(1, "first");
    nvtxNameCategoryW(2, L"второй");
    nvtxDomainNameCategoryA(wide, 1, "own");
    nvtxDomainNameCategoryW(wide, 2, L"própria");

    nvtxMarkA("mark_a");
    nvtxMarkW(L"mark_w 🚀");
    nvtxMarkEx(ATTRIBUTES(ASCII("mark_ex"), .category = 1, .colorType = NVTX_COLOR_ARGB,
                          .color = 0xff00ff00));
    nvtxDomainMarkEx(wide, ATTRIBUTES(ASCII("mark_domain"), .category = 1,
                                      .payloadType = NVTX_PAYLOAD_TYPE_DOUBLE,
                                      .payload.dValue = 0.5));
    nvtxDomainMarkEx(NULL, ATTRIBUTES(ASCII("mark_null_domain"), .category = 2,
                                      .payloadType = NVTX_PAYLOAD_TYPE_INT32,
                                      .payload.iValue = -7));

    nvtxRangePushW(L"push_w 層");
    nvtxRangePushEx(ATTRIBUTES(ASCII("push_ex"), .payloadType = NVTX_PAYLOAD_TYPE_UNSIGNED_INT64,
                               .payload.ullValue = 42));
    nvtxRangePop();
    nvtxRangePop();
    nvtxStringHandle_t registered = nvtxDomainRegisterStringW(wide, L"push_registered é");
    nvtxDomainRangePushEx(wide, ATTRIBUTES(.messageType = NVTX_MESSAGE_TYPE_REGISTERED,
                                           .message.registered = registered, .category = 2));
    nvtxDomainRangePop(wide);

    nvtxRangeId_t across = nvtxRangeStartA("start_across_threads");
    nvtxRangeEnd(nvtxRangeStartW(L"start_w ü"));
    nvtxRangeEnd(nvtxRangeStartEx(ATTRIBUTES(.messageType = NVTX_MESSAGE_TYPE_UNICODE,
                                             .message.unicode = L"start_ex",
                                             .payloadType = NVTX_PAYLOAD_TYPE_FLOAT,
                                             .payload.fValue = 1.5f)));
    nvtxDomainRangeEnd(wide, nvtxDomainRangeStartEx(wide, ATTRIBUTES(ASCII("start_domain"))));
    on_another_thread(end_range, &across);
    nvtxDomainDestroy(wide);
}

FRAME static void names(char **arguments) {
    CUstream stream = new_stream();
    nvtxResourceAttributes_t lock = {.version = NVTX_VERSION,
                                     .size = NVTX_RESOURCE_ATTRIB_STRUCT_SIZE,
                                     .identifierType = NVTX_RESOURCE_TYPE_GENERIC_HANDLE,
                                     .identifier.ullValue = 99,
                                     ASCII("queue lock")};
    nvtxNameOsThreadA(gettid(), "trainer");
    nvtxNameCuDeviceA(0, "left GPU");
    nvtxNameCuStreamW(stream, L"copy stream");
    nvtxDomainResourceDestroy(nvtxDomainResourceCreate(NULL, &lock));
    LAUNCH_ON(stream, kernel("named"), 1000);
}

/* Three started ranges of ten launches each. Another thread ends the last. */
FRAME static void started(char **arguments) {
    for (int step = 0; step < 3; step++) {
        nvtxRangeId_t id = nvtxRangeStartA("step");
        for (int i = 0; i < 10; i++) LAUNCH(kernel("inside"), 1000);
        on_another_thread(load, NULL);
        if (step < 2) nvtxRangeEnd(id);
        else on_another_thread(end_range, &id);
        LAUNCH(kernel("outside"), 1000);
    }
}

/* Opens two ranges, and launches inside them at the first line of input. */
FRAME static void opens_early(char **arguments) {
    nvtxRangeId_t id = nvtxRangeStartA("run");
    nvtxRangePushA("epoch");
    say("ready");
    getchar();
    LAUNCH(kernel("inside"), 1000);
    nvtxRangePop();
    nvtxRangeEnd(id);
    LAUNCH(kernel("outside"), 1000);
}

/* One all-reduce for each line of input. */
FRAME static void serve(char **arguments) {
    say("ready");
    for (char line[16]; fgets(line, sizeof line, stdin); say("ok")) {
        all_reduce(4096);
        CHECK(cuCtxSynchronize());
    }
}

SCENARIOS(SCENARIO(training), SCENARIO(crossed), SCENARIO(numbered), SCENARIO(forms), SCENARIO(names),
          SCENARIO(started), SCENARIO(opens_early), SCENARIO(serve))
