/* Shows the hazards that the simulated CUPTI shares with the real one, by running into them. */
#include <cupti.h>
#include <signal.h>
#include <sys/wait.h>

#include "gpu.h"

static int records, without_end, out_of_order;

static void on_request(uint8_t **buffer, size_t *size, size_t *max_records) {
    *buffer = malloc(*size = 1 << 20);
}

static void on_complete(CUcontext context, uint32_t stream, uint8_t *buffer, size_t size,
                        size_t valid) {
    CUpti_Activity *record = NULL;
    for (uint32_t last = 0; !cuptiActivityGetNextRecord(buffer, valid, &record); records++) {
        CUpti_ActivityKernel10 *execution = (void *)record;
        without_end += !execution->end;
        out_of_order |= execution->correlationId < last;
        last = execution->correlationId;
    }
    free(buffer);
}

static void trace(void) {
    cuptiActivityRegisterCallbacks(on_request, on_complete);
    cuptiActivityEnable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
}

static void flush(const char *name, uint32_t flags) {
    records = without_end = 0;
    cuptiActivityFlushAll(flags);
    printf("%s: %d records, %d with no end\n", name, records, without_end);
}

static void flushes(char **arguments) {
    trace();
    for (int i = 0; i < 20; i++) LAUNCH(kernel("short"), 1000);
    CHECK(cuCtxSynchronize());
    LAUNCH(kernel("endless"), 3600 * 1000000000ull);
    flush("plain", 0);
    flush("forced", CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
    flush("again", CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
    printf("%s\n", out_of_order ? "unordered" : "ordered");
    exit(0);
}

static void forked_flush(char **arguments) {
    int status;
    trace();
    if (!fork()) {
        ualarm(200000, 0);
        _exit(cuptiActivityFlushAll(0));
    }
    wait(&status);
    say(WIFSIGNALED(status) && WTERMSIG(status) == SIGALRM ? "hung" : "returned");
}

static void finalized(char **arguments) {
    CUstream stream = new_stream();
    CUgraph graph;
    CUgraphExec exec;
    trace();
    CHECK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    LAUNCH_ON(stream, kernel("node"), 1000);
    CHECK(cuStreamEndCapture(stream, &graph));
    CHECK(cuGraphInstantiate(&exec, graph, 0));
    CHECK(cuGraphLaunch(exec, stream));
    cuptiFinalize();
    printf("%d\n", cuGraphLaunch(exec, stream));
}

static void two_subscribers(char **arguments) {
    CUpti_SubscriberHandle handle;
    for (int i = 0; i < 2; i++) printf("%d\n", cuptiSubscribe(&handle, NULL, NULL));
}

SCENARIOS(SCENARIO(flushes), SCENARIO(forked_flush), SCENARIO(finalized), SCENARIO(two_subscribers))
