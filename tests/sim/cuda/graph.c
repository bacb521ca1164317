/* Graphs and stream capture. A graph's nodes run one after another, in the order they were made. */
#include "driver.h"

/* A node's id is its graph's id, then its index in 32 bits, as in the real CUPTI. */
struct CUgraphNode_st {
    struct sim_handle handle;
    struct sim_work work;
    CUgraph child;
    /* In a copy of a graph, the id of the node that this one was copied from. */
    uint64_t original;
};

struct CUgraph_st {
    struct sim_handle handle;
    CUgraphNode *nodes;
    size_t count;
};

struct CUgraphExec_st {
    struct sim_handle handle;
    CUgraph graph;
    struct sim_stay *traced_in;
    /* Whether its last use in that stay was not a traced replay. */
    bool is_stranded;
    bool children_are_conditional;
};

/* Which of the first 64 ids are taken, when ids are reused. */
static uint64_t taken_ids;

static uint64_t take_id(void) {
    static uint64_t last = 64;
    pthread_mutex_lock(&sim_lock);
    uint64_t id = sim_setting("CUDA_SIM_REUSE_IDS", 0) ? __builtin_ffsll(~taken_ids) : 0;
    if (id) taken_ids |= 1ull << (id - 1);
    else id = ++last;
    pthread_mutex_unlock(&sim_lock);
    return id;
}

static void return_id(uint64_t id) {
    pthread_mutex_lock(&sim_lock);
    if (id <= 64) taken_ids &= ~(1ull << (id - 1));
    pthread_mutex_unlock(&sim_lock);
}

static CUgraphNodeType type_of(CUgraphNode node) {
    if (node->child) return CU_GRAPH_NODE_TYPE_GRAPH;
    if (node->work.kind == SIM_KERNEL) return CU_GRAPH_NODE_TYPE_KERNEL;
    return node->work.kind == SIM_COPY ? CU_GRAPH_NODE_TYPE_MEMCPY : CU_GRAPH_NODE_TYPE_MEMSET;
}

static struct sim_resource about(CUgraph graph, CUgraphNode node) {
    return (struct sim_resource){.graph = graph, .node = node};
}

static CUgraph new_graph(void) {
    CUgraph graph = calloc(1, sizeof *graph);
    graph->handle.id = take_id();
    sim_resource(CUPTI_CBID_RESOURCE_GRAPH_CREATED, (struct sim_resource){.graph = graph});
    return graph;
}

static CUgraphNode append(CUgraph graph, const struct sim_work *work, CUgraph child) {
    CUgraphNode node = malloc(sizeof *node);
    *node = (struct CUgraphNode_st){{graph->handle.id << 32 | graph->count}, *work, child};
    graph->nodes = realloc(graph->nodes, (graph->count + 1) * sizeof node);
    graph->nodes[graph->count++] = node;
    sim_resource(CUPTI_CBID_RESOURCE_GRAPHNODE_CREATED, about(graph, node));
    return node;
}

CUgraphNode sim_add_node(CUgraph graph, const struct sim_work *work) {
    return append(graph, work, NULL);
}

static CUgraph clone_graph(CUgraph original) {
    CUgraph graph = new_graph();
    for (size_t i = 0; i < original->count; i++) {
        CUgraphNode from = original->nodes[i];
        CUgraph child = from->child ? clone_graph(from->child) : NULL;
        CUgraphNode node = append(graph, &from->work, child);
        node->original = from->handle.id;
        struct sim_resource cloned = about(graph, node);
        cloned.original_graph = original;
        cloned.original_node = from;
        sim_resource(CUPTI_CBID_RESOURCE_GRAPHNODE_CLONED, cloned);
    }
    sim_resource(CUPTI_CBID_RESOURCE_GRAPH_CLONED,
                 (struct sim_resource){.graph = graph, .original_graph = original});
    return graph;
}

static void destroy_graph(CUgraph graph) {
    sim_resource(CUPTI_CBID_RESOURCE_GRAPH_DESTROY_STARTING, (struct sim_resource){.graph = graph});
    for (size_t i = 0; i < graph->count; i++) {
        CUgraphNode node = graph->nodes[i];
        sim_resource(CUPTI_CBID_RESOURCE_GRAPHNODE_DESTROY_STARTING, about(graph, node));
        if (node->child) destroy_graph(node->child);
        free(node);
    }
    return_id(graph->handle.id);
    free(graph->nodes);
    free(graph);
}

static CUresult begin_capture(CUstream stream) {
    if (!stream || stream == &stream->context->default_stream)
        return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    if (stream->capture) return CUDA_ERROR_ILLEGAL_STATE;
    sim_captures++;
    stream->captures++;
    stream->invalidations = stream->context->invalidations;
    stream->context->captures++;
    return OK(stream->capture = new_graph());
}

CUgraph sim_stop_capture(CUstream stream) {
    CUgraph graph = stream->capture;
    sim_captures -= !!graph;
    stream->context->captures -= !!graph;
    stream->capture = NULL;
    return graph;
}

static CUresult end_capture(CUstream stream, CUgraph *graph) {
    if (!stream || !stream->capture) return CUDA_ERROR_ILLEGAL_STATE;
    *graph = sim_stop_capture(stream);
    if (stream->invalidations == stream->context->invalidations) return CUDA_SUCCESS;
    destroy_graph(*graph);
    *graph = NULL;
    return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
}

static CUresult is_capturing(CUstream stream, CUstreamCaptureStatus *status) {
    if (!stream) return CUDA_ERROR_INVALID_CONTEXT;
    return OK(*status = stream->capture ? CU_STREAM_CAPTURE_STATUS_ACTIVE
                                        : CU_STREAM_CAPTURE_STATUS_NONE);
}

static struct sim_work kernel_of(const CUDA_KERNEL_NODE_PARAMS *p) {
    unsigned dimensions[] = {p->gridDimX,  p->gridDimY,  p->gridDimZ,
                             p->blockDimX, p->blockDimY, p->blockDimZ};
    return sim_kernel(p->func, dimensions, p->sharedMemBytes, p->kernelParams);
}

static CUgraphNode add_kernel(CUgraph graph, const CUDA_KERNEL_NODE_PARAMS *params) {
    struct sim_work work = kernel_of(params);
    return sim_add_node(graph, &work);
}

static CUresult list_nodes(CUgraph graph, CUgraphNode *nodes, size_t *count) {
    if (!nodes || *count > graph->count) *count = graph->count;
    if (nodes) memcpy(nodes, graph->nodes, *count * sizeof *nodes);
    return CUDA_SUCCESS;
}

/* After their callbacks, an executable's nodes change under the profiler's feet. Those of child
 * graphs get ids in the executable, and a copy is replaced by a new node that takes over its id. */
static void rearrange(CUgraph graph, uint64_t *next_id, bool is_child) {
    for (size_t i = 0; i < graph->count; i++) {
        CUgraphNode node = graph->nodes[i];
        if (is_child) node->handle.id = (*next_id)++;
        if (node->child) rearrange(node->child, next_id, true);
        if (type_of(node) != CU_GRAPH_NODE_TYPE_MEMCPY) continue;
        CUgraphNode replacement = graph->nodes[i] = memcpy(malloc(sizeof *node), node, sizeof *node);
        replacement->handle.id = (*next_id)++;
        sim_resource(CUPTI_CBID_RESOURCE_GRAPHNODE_CREATED, about(graph, replacement));
        sim_resource(CUPTI_CBID_RESOURCE_GRAPHNODE_DESTROY_STARTING, about(graph, node));
        replacement->handle.id = node->handle.id;
        free(node);
    }
}

/* The last executable that was destroyed. The next one takes its handle. */
static CUgraphExec _Atomic spare_exec;

static CUgraphExec instantiate(CUgraph graph) {
    CUgraphExec exec = atomic_exchange(&spare_exec, NULL) ?: malloc(sizeof *exec);
    memset(exec, 0, sizeof *exec);
    exec->graph = clone_graph(graph);
    exec->handle = exec->graph->handle;
    exec->children_are_conditional = sim_setting("CUDA_SIM_CONDITIONAL_CHILDREN", 0);
    rearrange(exec->graph, &(uint64_t){exec->handle.id << 32 | graph->count}, false);
    sim_resource(CUPTI_CBID_RESOURCE_GRAPHEXEC_CREATED,
                 (struct sim_resource){.graph = graph, .exec = exec});
    return exec;
}

static void destroy_exec(CUgraphExec exec) {
    sim_resource(CUPTI_CBID_RESOURCE_GRAPHEXEC_DESTROY_STARTING,
                 (struct sim_resource){.exec = exec});
    destroy_graph(exec->graph);
    free(atomic_exchange(&spare_exec, exec));
}

static bool same_shape(CUgraph a, CUgraph b) {
    if (a->count != b->count) return false;
    for (size_t i = 0; i < a->count; i++) {
        if (type_of(a->nodes[i]) != type_of(b->nodes[i])) return false;
        if (a->nodes[i]->child && !same_shape(a->nodes[i]->child, b->nodes[i]->child)) return false;
    }
    return true;
}

static bool same_work(const struct sim_work *a, const struct sim_work *b) {
    return a->duration == b->duration && a->to == b->to && a->from == b->from &&
           (a->kind != SIM_KERNEL || !strcmp(a->name, b->name));
}

/* The executable's nodes keep their ids, and only those that change cause callbacks. */
static void copy_work(CUgraph to, CUgraph from) {
    for (size_t i = 0; i < to->count; i++) {
        CUgraphNode node = to->nodes[i], source = from->nodes[i];
        if (node->child) copy_work(node->child, source->child);
        if (node->child || same_work(&node->work, &source->work)) continue;
        node->work = source->work;
        /* Here the original is the executable's node, the reverse of a clone. */
        struct sim_resource updated = about(from, source);
        updated.original_node = node;
        sim_resource(CUPTI_CBID_RESOURCE_GRAPH_NODE_UPDATED, updated);
        sim_resource(CUPTI_CBID_RESOURCE_GRAPH_NODE_SET_PARAMS, about(to, node));
    }
}

static CUresult update(CUgraphExec exec, CUgraph graph, CUgraphExecUpdateResultInfo *info) {
    *info = (CUgraphExecUpdateResultInfo){CU_GRAPH_EXEC_UPDATE_SUCCESS};
    if (same_shape(exec->graph, graph)) return OK(copy_work(exec->graph, graph));
    info->result = CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED;
    return CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE;
}

static CUresult set_exec_kernel(CUgraphExec exec, CUgraphNode original,
                                const CUDA_KERNEL_NODE_PARAMS *params) {
    for (size_t i = 0; i < exec->graph->count; i++) {
        CUgraphNode node = exec->graph->nodes[i];
        if (node->original != original->handle.id) continue;
        node->work = kernel_of(params);
        return OK(sim_resource(CUPTI_CBID_RESOURCE_GRAPH_NODE_SET_PARAMS, about(exec->graph, node)));
    }
    return CUDA_ERROR_INVALID_VALUE;
}

static CUresult set_exec_child(CUgraphExec exec, CUgraphNode original, CUgraph graph) {
    for (size_t i = 0; i < exec->graph->count; i++) {
        CUgraphNode node = exec->graph->nodes[i];
        if (node->original == original->handle.id && node->child && same_shape(node->child, graph))
            return OK(copy_work(node->child, graph));
    }
    return CUDA_ERROR_INVALID_VALUE;
}

static void note_use(CUgraphExec exec, struct sim_stay *stay, bool is_traced) {
    if (is_traced) exec->traced_in = stay;
    if (exec->traced_in == stay) exec->is_stranded = !is_traced;
}

static void run_graph(struct sim_call *call, CUgraphExec exec, CUgraph graph, CUstream stream) {
    for (size_t i = 0; i < graph->count; i++) {
        CUgraphNode node = graph->nodes[i];
        struct sim_work work = node->work;
        work.graph = exec->handle.id;
        work.node = node->handle.id;
        if (!node->child) {
            struct sim_stay *stay = sim_stay;
            bool is_traced = sim_run(call, stream, &work);
            if (is_traced || work.kind == SIM_KERNEL) note_use(exec, stay, is_traced);
            continue;
        }
        /* The records of a conditional node's body have no correlation id. */
        struct sim_call inner = *call;
        if (exec->children_are_conditional) inner.correlation = 0;
        run_graph(&inner, exec, node->child, stream);
    }
}

CUresult sim_replay(struct sim_call *call, CUgraphExec exec, CUstream stream) {
    if (!stream) return CUDA_ERROR_INVALID_CONTEXT;
    if (stream->capture) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    struct sim_stay *past = exec->traced_in == sim_stay ? NULL : exec->traced_in;
    if (past && (past->broke_graphs || exec->is_stranded)) return CUDA_ERROR_LAUNCH_FAILED;
    return OK(run_graph(call, exec, exec->graph, stream));
}

#define AFTER const CUgraphNode *after, size_t after_count

TWINS(cuStreamBeginCapture_v2, _ptsz, (CUstream stream, CUstreamCaptureMode mode), (stream, mode),
      begin_capture(STREAM(stream)))
TWINS(cuStreamEndCapture, _ptsz, (CUstream stream, CUgraph *out), (stream, out),
      end_capture(STREAM(stream), out))
TWINS(cuGraphUpload, _ptsz, (CUgraphExec exec, CUstream stream), (exec, stream),
      STREAM(stream) ? OK(note_use(exec, sim_stay, false)) : CUDA_ERROR_INVALID_CONTEXT)
TWINS(cuStreamIsCapturing, _ptsz, (CUstream stream, CUstreamCaptureStatus *out), (stream, out),
      is_capturing(STREAM(stream), out))

API(cuGraphCreate, (CUgraph *out, unsigned flags), (out, flags), OK(*out = new_graph()))
API(cuGraphClone, (CUgraph *out, CUgraph graph), (out, graph), OK(*out = clone_graph(graph)))
API(cuGraphDestroy, (CUgraph graph), (graph), OK(destroy_graph(graph)))
API(cuGraphAddKernelNode_v2,
    (CUgraphNode *out, CUgraph graph, AFTER, const CUDA_KERNEL_NODE_PARAMS *kernel),
    (out, graph, after, after_count, kernel), OK(*out = add_kernel(graph, kernel)))
API(cuGraphAddChildGraphNode, (CUgraphNode *out, CUgraph graph, AFTER, CUgraph child),
    (out, graph, after, after_count, child),
    OK(*out = append(graph, &(struct sim_work){0}, clone_graph(child))))
API(cuGraphKernelNodeSetParams_v2, (CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS *kernel),
    (node, kernel), OK(node->work = kernel_of(kernel)))
API(cuGraphGetNodes, (CUgraph graph, CUgraphNode *nodes, size_t *count), (graph, nodes, count),
    list_nodes(graph, nodes, count))
API(cuGraphNodeGetType, (CUgraphNode node, CUgraphNodeType *out), (node, out),
    OK(*out = type_of(node)))
API(cuGraphChildGraphNodeGetGraph, (CUgraphNode node, CUgraph *out), (node, out),
    node->child ? OK(*out = node->child) : CUDA_ERROR_INVALID_VALUE)

API(cuGraphInstantiateWithFlags, (CUgraphExec *out, CUgraph graph, unsigned long long flags),
    (out, graph, flags), OK(*out = instantiate(graph)))
API(cuGraphExecDestroy, (CUgraphExec exec), (exec), OK(destroy_exec(exec)))
API(cuGraphExecUpdate_v2, (CUgraphExec exec, CUgraph graph, CUgraphExecUpdateResultInfo *info),
    (exec, graph, info), update(exec, graph, info))
API(cuGraphExecChildGraphNodeSetParams, (CUgraphExec exec, CUgraphNode node, CUgraph graph),
    (exec, node, graph), set_exec_child(exec, node, graph))
API(cuGraphExecNodeSetParams, (CUgraphExec exec, CUgraphNode node, CUgraphNodeParams *contents),
    (exec, node, contents),
    contents->type == CU_GRAPH_NODE_TYPE_GRAPH ? set_exec_child(exec, node, contents->graph.graph)
                                               : CUDA_ERROR_NOT_SUPPORTED)
API(cuGraphExecKernelNodeSetParams_v2,
    (CUgraphExec exec, CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS *kernel),
    (exec, node, kernel), set_exec_kernel(exec, node, kernel))
