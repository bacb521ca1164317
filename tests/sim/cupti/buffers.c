/* Activity buffers: when they are asked for, and when and in what order they come back. */
#include <signal.h>
#include <unistd.h>

#include "profiler.h"

enum { WORKER_PERIOD_MS = 20 };

/* Each launching thread fills a buffer of its own, or all share one, and `thread` is zero. */
struct buffer {
    struct buffer *newer;
    unsigned thread;
    uint8_t *memory;
    size_t size, used;
    /* Records are written when the buffer goes back, because only then is it known which ended. */
    struct sim_work *works;
    size_t count, capacity;
    uint64_t finished_at;
    bool closed;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static struct buffer *oldest;
static CUpti_BuffersCallbackRequestFunc request;
static CUpti_BuffersCallbackCompleteFunc complete;
static uint64_t flushes_asked, flushes_done;
static bool force, forked, has_worker;
static pthread_t worker_thread;

static void shuffle(struct sim_work *works, size_t count) {
    unsigned seed = count;
    for (; count > 1; count--) {
        struct sim_work *pick = &works[rand_r(&seed) % count], last = works[count - 1];
        works[count - 1] = *pick;
        *pick = last;
    }
}

static void hand_back(struct buffer *buffer, uint64_t now) {
    shuffle(buffer->works, buffer->count);
    uint8_t *at = buffer->memory;
    for (struct sim_work *work = buffer->works; work < buffer->works + buffer->count; work++) {
        if (work->end > now) work->end = 0;
        sim_write_record(work, at);
        at += sim_record_size(sim_kind_of(work));
    }
    sim_no_flush++;
    complete(NULL, 0, buffer->memory, buffer->size, buffer->used);
    sim_no_flush--;
    free(buffer->works);
    free(buffer);
}

static bool waits_behind_another(const struct buffer *buffer) {
    const struct buffer *other = oldest;
    while (other->thread != buffer->thread) other = other->newer;
    return other != buffer;
}

/* Takes the buffers that may go back, and gives them newest first. One with unfinished work is
 * withheld, and so are its thread's later ones. */
static struct buffer *take_ready(uint64_t now) {
    struct buffer *ready = NULL;
    for (struct buffer **link = &oldest, *buffer; (buffer = *link);) {
        if (force || (buffer->closed && buffer->finished_at <= now && !waits_behind_another(buffer))) {
            *link = buffer->newer;
            buffer->newer = ready;
            ready = buffer;
        } else {
            link = &buffer->newer;
        }
    }
    force = false;
    return ready;
}

/* Every buffer goes back on this thread, whoever asked for it. */
static void *worker(void *unused) {
    pthread_mutex_lock(&lock);
    while (has_worker) {
        uint64_t wake = sim_now() + (cuptiSimFlushPeriod() ?: WORKER_PERIOD_MS) * 1000000ull;
        if (flushes_done == flushes_asked)
            pthread_cond_timedwait(&changed, &lock,
                                   &(struct timespec){wake / 1000000000, wake % 1000000000});
        uint64_t now = sim_now(), serving = flushes_asked;
        struct buffer *ready = take_ready(now);
        pthread_mutex_unlock(&lock);
        for (struct buffer *buffer; (buffer = ready);) {
            ready = buffer->newer;
            hand_back(buffer, now);
        }
        pthread_mutex_lock(&lock);
        flushes_done = serving;
        pthread_cond_broadcast(&changed);
    }
    pthread_mutex_unlock(&lock);
    return unused;
}

static void flush(bool forced) {
    pthread_mutex_lock(&lock);
    /* A shared buffer with unfinished work goes on filling. */
    for (struct buffer *buffer = oldest; buffer; buffer = buffer->newer)
        buffer->closed |= buffer->thread || buffer->finished_at <= sim_now();
    force |= forced;
    uint64_t mine = ++flushes_asked;
    pthread_cond_broadcast(&changed);
    while (has_worker && flushes_done < mine) pthread_cond_wait(&changed, &lock);
    pthread_mutex_unlock(&lock);
}

/* Buffers that are still lent never go back, and their records are lost. */
void sim_reset_buffers(void) {
    pthread_mutex_lock(&lock);
    request = NULL;
    for (struct buffer *buffer; (buffer = oldest); free(buffer)) {
        oldest = buffer->newer;
        free(buffer->works);
    }
    bool had_worker = has_worker;
    has_worker = false;
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&lock);
    /* The worker may be in the middle of giving some back. */
    if (had_worker) pthread_join(worker_thread, NULL);
    complete = NULL;
}

static void in_forked_child(void) { forked = true; }

static void start_worker(void) {
    sigset_t all, before;
    has_worker = true;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_create(&worker_thread, NULL, worker, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static void watch_forks(void) { pthread_atfork(NULL, NULL, in_forked_child); }

static struct buffer *buffer_with_room(size_t bytes) {
    static unsigned threads;
    static _Thread_local unsigned own;
    if (!own) own = ++threads;
    unsigned thread = sim_has_per_thread_buffers() ? own : 0;
    struct buffer **link = &oldest;
    for (struct buffer *buffer; (buffer = *link); link = &buffer->newer) {
        if (buffer->thread != thread || buffer->closed) continue;
        if (buffer->used + bytes <= buffer->size) return buffer;
        buffer->closed = true;
    }
    if (!request) return NULL;
    struct buffer fresh = {.thread = thread};
    size_t max_records = 0;
    sim_no_flush++;
    request(&fresh.memory, &fresh.size, &max_records);
    sim_no_flush--;
    if (!fresh.memory) sim_misuse("a null buffer");
    if ((uintptr_t)fresh.memory % 8) sim_misuse("a buffer that is not aligned to 8 bytes");
    if (fresh.size < bytes) sim_misuse("a buffer too small for one record");
    return *link = memcpy(malloc(sizeof fresh), &fresh, sizeof fresh);
}

void sim_buffer(const struct sim_work *work) {
    size_t bytes = sim_record_size(sim_kind_of(work));
    pthread_mutex_lock(&lock);
    struct buffer *buffer = buffer_with_room(bytes);
    if (buffer) {
        if (buffer->count == buffer->capacity) {
            buffer->capacity = buffer->capacity * 2 + 16;
            buffer->works = realloc(buffer->works, buffer->capacity * sizeof *work);
        }
        buffer->works[buffer->count++] = *work;
        buffer->used += bytes;
        if (buffer->finished_at < work->end) buffer->finished_at = work->end;
    } else {
        sim_dropped++;
    }
    pthread_mutex_unlock(&lock);

    if (sim_faults.records_first) {
        while (sim_now() < work->end) continue;
        flush(false);
    }
}

CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc on_request,
                                           CUpti_BuffersCallbackCompleteFunc on_complete) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    CALLED();
    TRY(sim_attach());
    if (!on_request || !on_complete) return CUPTI_ERROR_INVALID_PARAMETER;
    /* There is one pair. A second client replaces the first, and gets the first one's buffers. */
    pthread_mutex_lock(&lock);
    request = on_request;
    complete = on_complete;
    if (!has_worker) start_worker();
    pthread_mutex_unlock(&lock);
    return OK(pthread_once(&once, watch_forks));
}

CUptiResult cuptiActivityFlushAll(uint32_t flags) {
    CALLED();
    /* The real one waits for its worker, which a fork leaves behind. */
    while (forked) pause();
    if (sim_no_flush) sim_misuse("a flush from a buffer or resource callback");
    if (!complete) return CUPTI_ERROR_INVALID_OPERATION;
    if (sim_has_per_thread_buffers() && sim_is_recording())
        sim_misuse("double free or corruption: a thread's own buffer was flushed during its call");
    return OK(flush(flags & CUPTI_ACTIVITY_FLAG_FLUSH_FORCED));
}
