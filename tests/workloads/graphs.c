/* CUDA graphs: captured, built by hand, cloned, updated and built again. */
#include <pthread.h>
#include <stdbool.h>

#include "gpu.h"

static CUstream stream;

FRAME static void attention(void) { LAUNCH_ON(stream, kernel("gemm"), 3000); }
FRAME static void projection(void) { LAUNCH_ON(stream, kernel("gemm"), 1000); }

FRAME static void both(void) {
    attention();
    projection();
}

FRAME static CUgraph capture(void (*body)(void)) {
    CUgraph graph;
    if (!stream) stream = new_stream();
    CHECK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    body();
    CHECK(cuStreamEndCapture(stream, &graph));
    return graph;
}

/* As frameworks do, this keeps only the executable. */
static CUgraphExec finish(CUgraph graph) {
    CUgraphExec exec;
    CHECK(cuGraphInstantiate(&exec, graph, 0));
    CHECK(cuGraphDestroy(graph));
    return exec;
}

FRAME static void replay(CUgraphExec exec, int times) {
    while (times-- > 0) CHECK(cuGraphLaunch(exec, stream));
}

FRAME static void evaluate(CUgraphExec exec) { replay(exec, 5); }

FRAME static void split(char **arguments) {
    CUgraphExec exec = finish(capture(both));
    replay(exec, 20);
    evaluate(exec);
}

/* Every graph is gone, and its ids taken by the next, before any of its records is flushed. */
FRAME static void rebuilt(char **arguments) {
    for (int round = 0; round < 10; round++) {
        CUgraphExec exec = finish(capture(round % 2 ? projection : attention));
        replay(exec, 7);
        CHECK(cuGraphExecDestroy(exec));
    }
}

FRAME static void cloned(char **arguments) {
    CUgraph graph = capture(both), clone;
    for (int generation = 0; generation < 2; generation++, graph = clone) {
        CHECK(cuGraphClone(&clone, graph));
        CHECK(cuGraphDestroy(graph));
    }
    replay(finish(graph), 4);
}

FRAME static void updated(char **arguments) {
    CUgraphExecUpdateResultInfo info;
    CUgraphExec exec = finish(capture(attention));
    replay(exec, 2);
    CUgraph next = capture(projection);
    CHECK(cuGraphExecUpdate(exec, next, &info));
    CHECK(cuGraphDestroy(next));
    replay(exec, 3);
    /* An update that is refused changes nothing. */
    if (!cuGraphExecUpdate(exec, capture(both), &info)) exit(1);
    replay(exec, 4);
}

FRAME static void add_by_hand(CUgraph graph) {
    CUgraphNode node;
    CUDA_KERNEL_NODE_PARAMS params = {kernel("by_hand"), 1, 1, 1, 32, 1, 1};
    CHECK(cuGraphAddKernelNode(&node, graph, NULL, 0, &params));
}

FRAME static void nested(char **arguments) {
    CUgraph graph, child = capture(attention);
    CUgraphNode node;
    CHECK(cuGraphCreate(&graph, 0));
    add_by_hand(graph);
    CHECK(cuGraphAddChildGraphNode(&node, graph, NULL, 0, child));
    CHECK(cuGraphDestroy(child));
    replay(finish(graph), 6);
}

static CUdeviceptr buffer;

FRAME static void move_memory(void) {
    CHECK(cuMemsetD8Async(buffer, 1, 1600, stream));
    CHECK(cuMemcpyDtoDAsync(buffer + 3200, buffer, 3200, stream));
}

FRAME static void transfers(char **arguments) {
    CHECK(cuMemAlloc(&buffer, 6400));
    replay(finish(capture(move_memory)), 10);
}

static void *make_noise(void *exec) {
    use_device(0);
    CUstream own = new_stream();
    for (CUfunction noise = kernel("noise");; usleep(500)) {
        CHECK(cuGraphLaunch(exec, own));
        LAUNCH_ON(own, noise, 1000);
    }
}

static void noise_node(void) { LAUNCH_ON(stream, kernel("noise"), 1000); }

/* Builds a graph, then replays it as many times as each line of its input says. Another thread
 * launches and replays `noise` all the while. */
FRAME static void serve(char **arguments) {
    CUgraphExec exec = finish(capture(both));
    pthread_t noisy;
    int times;
    pthread_create(&noisy, NULL, make_noise, finish(capture(noise_node)));
    say("ready");
    while (scanf("%d", &times) == 1) {
        replay(exec, times);
        CHECK(cuStreamSynchronize(stream));
        say("ok");
    }
}

/* For the line `attention` or `projection` it builds that graph in place of the last. For any line, it
 * then replays the graph once. */
FRAME static void replaces(char **arguments) {
    CUgraphExec exec = NULL;
    say("ready");
    for (char line[16]; scanf("%15s", line) == 1; say("ok")) {
        bool is_attention = !strcmp(line, "attention");
        if (is_attention || !strcmp(line, "projection")) {
            if (exec) CHECK(cuGraphExecDestroy(exec));
            exec = finish(capture(is_attention ? attention : projection));
        }
        replay(exec, 1);
        CHECK(cuStreamSynchronize(stream));
    }
}

/* It has two graphs of `attention`, and a third with such a graph as its child. For the line `update` it
 * gives the first the work of `projection`, for `child` it gives that to the child, and for `repeat` it
 * gives the first its own work from another line. For any line, it then replays all three. */
FRAME static void first(CUgraphExec exec) { replay(exec, 1); }
FRAME static void second(CUgraphExec exec) { replay(exec, 1); }
FRAME static void third(CUgraphExec exec) { replay(exec, 1); }
FRAME static void twin(void) { attention(); }

/* There are two calls for this. CUPTI 12.0 knows only the older one. */
static CUresult set_child(CUgraphExec exec, CUgraphNode node, CUgraph child) {
    CUgraphNodeParams contents = {.type = CU_GRAPH_NODE_TYPE_GRAPH, .graph.graph = child};
    return getenv("NEWER_CALL") ? cuGraphExecNodeSetParams(exec, node, &contents)
                                : cuGraphExecChildGraphNodeSetParams(exec, node, child);
}

/* As XLA does, it replaces child graphs between replays. The last one does the same work as before. */
FRAME static void children(char **arguments) {
    CUgraph graph;
    CUgraphNode nodes[3];
    CUgraphExec exec;
    CHECK(cuGraphCreate(&graph, 0));
    add_by_hand(graph);
    for (volatile int i = 0; i < 3; i++)
        CHECK(cuGraphAddChildGraphNode(&nodes[i], graph, NULL, 0, capture(attention)));
    CHECK(cuGraphInstantiate(&exec, graph, 0));
    first(exec);
    CHECK(set_child(exec, nodes[1], capture(projection)));
    second(exec);
    CHECK(set_child(exec, nodes[2], capture(twin)));
    third(exec);
}

/* Its graph has a kernel and two children. Each line replaces a child or all, or nothing, and replays it. */
FRAME static void swaps(char **arguments) {
    CUgraph graph, clone;
    CUgraphNode nodes[2];
    CUgraphExec exec = NULL;
    CUgraphExecUpdateResultInfo info;
    say("ready");
    for (char line[16]; scanf("%15s", line) == 1; say("ok")) {
        if (!exec) {
            CHECK(cuGraphCreate(&graph, 0));
            add_by_hand(graph);
            CHECK(cuGraphAddChildGraphNode(&nodes[0], graph, NULL, 0, capture(attention)));
            CHECK(cuGraphAddChildGraphNode(&nodes[1], graph, NULL, 0, capture(attention)));
            CHECK(cuGraphInstantiate(&exec, graph, 0));
            CHECK(cuGraphClone(&clone, graph));
        }
        if (!strcmp(line, "left")) CHECK(set_child(exec, nodes[0], capture(twin)));
        if (!strcmp(line, "right")) CHECK(set_child(exec, nodes[1], capture(projection)));
        if (!strcmp(line, "all")) CHECK(cuGraphExecUpdate(exec, clone, &info));
        replay(exec, 1);
        CHECK(cuStreamSynchronize(stream));
    }
}

FRAME static void updates(char **arguments) {
    CUgraphExec execs[3] = {NULL};
    CUgraphExecUpdateResultInfo info;
    CUgraph parent;
    CUgraphNode child;
    say("ready");
    for (char line[16]; scanf("%15s", line) == 1; say("ok")) {
        if (!execs[0]) {
            for (volatile int i = 0; i < 2; i++) execs[i] = finish(capture(attention));
            CHECK(cuGraphCreate(&parent, 0));
            CHECK(cuGraphAddChildGraphNode(&child, parent, NULL, 0, capture(attention)));
            CHECK(cuGraphInstantiate(&execs[2], parent, 0));
        }
        if (!strcmp(line, "update")) CHECK(cuGraphExecUpdate(execs[0], capture(projection), &info));
        if (!strcmp(line, "repeat")) CHECK(cuGraphExecUpdate(execs[0], capture(twin), &info));
        if (!strcmp(line, "restore")) CHECK(cuGraphExecUpdate(execs[0], capture(attention), &info));
        if (!strcmp(line, "rebuild")) {
            CHECK(cuGraphExecDestroy(execs[0]));
            if (finish(capture(projection)) != execs[0]) exit(1);
        }
        if (!strcmp(line, "child"))
            CHECK(cuGraphExecChildGraphNodeSetParams(execs[2], child, capture(projection)));
        first(execs[0]), second(execs[1]), third(execs[2]);
        CHECK(cuStreamSynchronize(stream));
    }
}

static void wait_for(CUstream waiting, CUstream other) {
    CUevent event;
    CHECK(cuEventCreate(&event, 0));
    CHECK(cuEventRecord(event, other));
    CHECK(cuStreamWaitEvent(waiting, event, 0));
}

static CUstream side, apart;

FRAME static void branches(void) {
    LAUNCH_ON(stream, kernel("captured"), 1000);
    LAUNCH_ON(side, kernel("before_joining"), 1000);
    wait_for(side, stream);
    wait_for(side, apart);
    LAUNCH_ON(side, kernel("captured"), 1000);
    CHECK(cuLaunchKernelEx(&(CUlaunchConfig){1, 1, 1, 1, 1, 1, 0, side}, kernel("captured"), NULL, NULL));
    LAUNCH_ON(apart, kernel("apart"), 1000);
    wait_for(stream, side);
}

/* For each line: launches that run, among some that are only captured and one that fails. */
FRAME static void in_vain(char **arguments) {
    side = new_stream(), apart = new_stream();
    for (say("ready"); getchar() == '\n'; say("ok")) {
        replay(finish(capture(branches)), 1);
        LAUNCH_ON(side, kernel("after"), 1000);
        LAUNCH_ON(stream, kernel("after"), 1000);
        if (!cuLaunchKernel(kernel("refused"), 0, 1, 1, 1, 1, 1, 0, NULL, NULL, NULL)) exit(1);
        stream = CU_STREAM_PER_THREAD;
    }
}

SCENARIOS(SCENARIO(split), SCENARIO(rebuilt), SCENARIO(cloned), SCENARIO(updated), SCENARIO(nested),
          SCENARIO(children), SCENARIO(transfers), SCENARIO(serve), SCENARIO(replaces),
          SCENARIO(swaps), SCENARIO(updates), SCENARIO(in_vain))
