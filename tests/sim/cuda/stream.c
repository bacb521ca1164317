/* Streams, events, and the GPU's timeline. */
#include "driver.h"

/* How long after its launch work starts on an idle stream. */
enum { LATENCY_NS = 2000 };

struct CUevent_st {
    uint64_t at;
    /* The stream on which the capture began that it was recorded in. */
    CUstream origin;
};

/* The stream on which the capture began that this one is in, or NULL. */
static CUstream origin_of(CUstream stream) {
    if (stream->capture) return stream;
    CUstream origin = stream->origin;
    return origin && origin->capture && origin->captures == stream->joined ? origin : NULL;
}

static uint64_t later(uint64_t a, uint64_t b) { return a > b ? a : b; }

void sim_init_stream(CUstream stream, CUcontext context) {
    /* The real ids also start at 7. */
    static atomic_uint next_id = 7;
    *stream = (struct CUstream_st){.handle = {next_id++, context->handle.device}, .context = context};
}

CUstream sim_stream(CUcontext context, CUstream stream, bool per_thread) {
    static _Thread_local struct CUstream_st own[MAX_DEVICES];
    if (stream && stream != CU_STREAM_LEGACY && stream != CU_STREAM_PER_THREAD) return stream;
    if (!context) return NULL;
    if (stream == CU_STREAM_LEGACY || (!stream && !per_thread)) return &context->default_stream;
    stream = &own[context->handle.device];
    if (stream->context != context) sim_init_stream(stream, context);
    return stream;
}

/* Memory changes at once. A program that waits before it looks cannot tell. */
static void move_bytes(const struct sim_work *work) {
    if (work->kind == SIM_COPY) memmove(work->to, work->from, work->bytes);
    if (work->kind != SIM_MEMSET) return;
    for (uint64_t at = 0; at < work->bytes; at++)
        ((uint8_t *)work->to)[at] = work->value >> (at % 4 * 8);
}

bool sim_run(struct sim_call *call, CUstream stream, struct sim_work *work) {
    move_bytes(work);
    pthread_mutex_lock(&sim_lock);
    work->start = later(sim_now() + LATENCY_NS, stream->idle_at);
    work->end = stream->idle_at = work->start + work->duration;
    stream->context->idle_at = later(stream->context->idle_at, work->end);
    sim_idle_at = later(sim_idle_at, work->end);
    pthread_mutex_unlock(&sim_lock);
    work->correlation = call->correlation;
    work->device = stream->handle.device;
    work->context = stream->context->handle.id;
    work->stream = stream->handle.id;
    return call->hooks && call->hooks->work(call, work);
}

CUresult sim_submit(struct sim_call *call, CUstream stream, struct sim_work *work) {
    if (!stream) return CUDA_ERROR_INVALID_CONTEXT;
    if (origin_of(stream)) return OK(sim_add_node(origin_of(stream)->capture, work));
    return OK(sim_run(call, stream, work));
}

static CUresult create(CUstream *stream) {
    if (!sim_current) return CUDA_ERROR_INVALID_CONTEXT;
    sim_init_stream(*stream = malloc(sizeof **stream), sim_current);
    sim_resource(CUPTI_CBID_RESOURCE_STREAM_CREATED, (struct sim_resource){.stream = *stream});
    return CUDA_SUCCESS;
}

static CUresult destroy(CUstream stream) {
    sim_resource(CUPTI_CBID_RESOURCE_STREAM_DESTROY_STARTING,
                 (struct sim_resource){.stream = stream});
    sim_stop_capture(stream);
    return OK(free(stream));
}

static CUresult query(CUstream stream) {
    if (!stream) return CUDA_ERROR_INVALID_CONTEXT;
    if (stream->capture) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    return sim_now() < stream->idle_at ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

static CUresult synchronize(CUstream stream) {
    CUresult state = query(stream);
    return state == CUDA_ERROR_NOT_READY ? OK(sim_wait_until(stream->idle_at)) : state;
}

static CUresult record(CUevent event, CUstream stream) {
    if (!stream) return CUDA_ERROR_INVALID_CONTEXT;
    event->origin = origin_of(stream);
    return OK(event->at = later(sim_now(), stream->idle_at));
}

static CUresult record_all(CUcontext context, CUevent event) {
    if (!context->captures) return OK(event->at = later(sim_now(), context->idle_at));
    context->invalidations++;
    return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

static CUresult wait_for(CUstream stream, CUevent event) {
    if (!stream) return CUDA_ERROR_INVALID_CONTEXT;
    pthread_mutex_lock(&sim_lock);
    stream->idle_at = later(stream->idle_at, event->at);
    if (event->origin) stream->origin = event->origin, stream->joined = event->origin->captures;
    return OK(pthread_mutex_unlock(&sim_lock));
}

static CUresult elapsed(float *ms, CUevent start, CUevent end) {
    if (sim_now() < later(start->at, end->at)) return CUDA_ERROR_NOT_READY;
    return OK(*ms = (int64_t)(end->at - start->at) / 1e6);
}

API(cuStreamCreate, (CUstream *out, unsigned flags), (out, flags), create(out))
API(cuStreamDestroy_v2, (CUstream stream), (stream), destroy(stream))
TWINS(cuStreamQuery, _ptsz, (CUstream stream), (stream), query(STREAM(stream)))
TWINS(cuStreamSynchronize, _ptsz, (CUstream stream), (stream), synchronize(STREAM(stream)))
TWINS(cuStreamWaitEvent, _ptsz, (CUstream stream, CUevent event, unsigned flags),
      (stream, event, flags), wait_for(STREAM(stream), event))

API(cuEventCreate, (CUevent *out, unsigned flags), (out, flags), OK(*out = calloc(1, sizeof **out)))
API(cuEventDestroy_v2, (CUevent event), (event), OK(free(event)))
TWINS(cuEventRecord, _ptsz, (CUevent event, CUstream stream), (event, stream),
      record(event, STREAM(stream)))
API(cuCtxRecordEvent, (CUcontext context, CUevent event), (context, event),
    record_all(context, event))
API(cuEventQuery, (CUevent event), (event),
    sim_now() < event->at ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS)
API(cuEventSynchronize, (CUevent event), (event), OK(sim_wait_until(event->at)))
API(cuEventElapsedTime_v2, (float *ms, CUevent start, CUevent end), (ms, start, end),
    elapsed(ms, start, end))

#undef cuEventElapsedTime
CUresult cuEventElapsedTime(float *ms, CUevent start, CUevent end) {
    return cuEventElapsedTime_v2(ms, start, end);
}
