/* Settings. Most change nothing here, and are kept so that a client can read them back. */
#include "profiler.h"

/* More than any header's count of attributes. */
enum { MAX_ATTRIBUTES = 32 };
/* The oldest headers lack it. */
static const CUpti_ActivityAttribute PER_THREAD_BUFFERS = 9;

/* Each is kept as its difference from its default. */
static _Atomic uint64_t attributes[MAX_ATTRIBUTES];
static atomic_uint thread_id_type, flush_period_ms;

void sim_reset_settings(void) {
    for (int attribute = 0; attribute < MAX_ATTRIBUTES; attribute++) attributes[attribute] = 0;
    thread_id_type = flush_period_ms = 0;
}

static uint64_t default_of(CUpti_ActivityAttribute attribute) {
    return attribute == PER_THREAD_BUFFERS && sim_version() >= 130000;
}

static uint64_t value_of(CUpti_ActivityAttribute attribute) {
    return attributes[attribute] ^ default_of(attribute);
}

bool sim_has_per_thread_buffers(void) {
    return value_of(PER_THREAD_BUFFERS);
}

static CUptiResult check(CUpti_ActivityAttribute attribute, size_t *size, void *value) {
    bool valid = (unsigned)attribute < MAX_ATTRIBUTES && size && value && *size <= sizeof(uint64_t);
    return valid ? CUPTI_SUCCESS : CUPTI_ERROR_INVALID_PARAMETER;
}

CUptiResult cuptiActivitySetAttribute(CUpti_ActivityAttribute attribute, size_t *size, void *value) {
    CALLED();
    TRY(check(attribute, size, value));
    uint64_t wide = 0;
    memcpy(&wide, value, *size);
    return OK(attributes[attribute] = wide ^ default_of(attribute));
}

CUptiResult cuptiActivityGetAttribute(CUpti_ActivityAttribute attribute, size_t *size, void *value) {
    CALLED();
    TRY(check(attribute, size, value));
    return OK(memcpy(value, &(uint64_t){value_of(attribute)}, *size));
}

CUptiResult cuptiSetThreadIdType(CUpti_ActivityThreadIdType type) {
    CALLED();
    return OK(thread_id_type = type);
}

CUptiResult cuptiGetThreadIdType(CUpti_ActivityThreadIdType *type) {
    CALLED();
    return OK(*type = thread_id_type);
}

/* The worker then returns full buffers only this often. */
CUptiResult cuptiActivityFlushPeriod(uint32_t milliseconds) {
    CALLED();
    return OK(flush_period_ms = milliseconds);
}

/* The real CUPTI has no way to read the period. */
uint32_t cuptiSimFlushPeriod(void) { return flush_period_ms; }
