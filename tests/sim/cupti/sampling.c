/* PC sampling, of one context. Each microsecond of a kernel gives three samples that wait for its
 * load, and one that issues its first instruction. */
#include "inside.h"

#if HAS_ENGINES
#include <cupti_pcsampling.h>

enum { MAX_KERNELS = 64 };
enum { SAMPLE_COUNT, WAITING, WAITING_NOT_ISSUED, SELECTED, REASONS };
static const char *const reasons[REASONS] = {
    "smsp__pcsamp_sample_count",
    "smsp__pcsamp_warps_issue_stalled_long_scoreboard",
    "smsp__pcsamp_warps_issue_stalled_long_scoreboard_not_issued",
    "smsp__pcsamp_warps_issue_stalled_selected",
};

static _Atomic CUcontext enabled;
static bool controlled, started;
static CUpti_PCSamplingData *lent;
static struct {
    const char *name;
    uint32_t microseconds;
} kernels[MAX_KERNELS];
static size_t kernel_count;

bool sim_has_sampler(void) { return enabled; }

void sim_sample(const struct sim_work *work) {
    if (!enabled || (controlled && !started)) return;
    size_t at = 0;
    while (at < kernel_count && strcmp(kernels[at].name, work->name)) at++;
    if (at == MAX_KERNELS) return;
    if (at == kernel_count) kernels[kernel_count++] = (typeof(*kernels)){work->name};
    kernels[at].microseconds += work->duration / 1000;
}

static void add(CUpti_PCSamplingData *data, uint64_t offset, uint32_t first_reason, size_t count,
                uint32_t samples) {
    CUpti_PCSamplingPCData *pc = &data->pPcData[data->totalNumPcs++];
    if (pc->size != sizeof *pc) sim_misuse("a PC's record has the wrong size");
    pc->cubinCrc = sim_cubin;
    pc->pcOffset = offset;
    pc->functionName = (char *)kernels[kernel_count].name;
    pc->stallReasonCount = count;
    for (size_t i = 0; i < count; i++)
        pc->stallReason[i] = (CUpti_PCSamplingStallReason){first_reason + i, samples};
}

/* It gives `most` kernels at a time, so that a client must ask again for the rest. */
static CUptiResult take(CUpti_PCSamplingData *data, size_t most) {
    data->totalNumPcs = 0;
    while (kernel_count && most--) {
        uint32_t microseconds = kernels[--kernel_count].microseconds;
        add(data, SIM_LOAD_PC, WAITING, 2, 3 * microseconds);
        add(data, SIM_FIRST_PC, SELECTED, 1, microseconds);
    }
    return OK(data->remainingNumPcs = 2 * kernel_count);
}

static CUptiResult enable(CUcontext context) {
    TRY(TAKE_COUNTERS());
    return enabled ? CUPTI_ERROR_INVALID_OPERATION : OK(enabled = context);
}

static CUptiResult disable(void) {
    if (lent) take(lent, MAX_KERNELS);
    controlled = started = false;
    enabled = NULL;
    return OK(lent = NULL);
}

static CUptiResult configure(const CUpti_PCSamplingConfigurationInfo *infos, size_t count) {
    for (const CUpti_PCSamplingConfigurationInfo *info = infos; info < infos + count; info++) {
        if (info->attributeType == CUPTI_PC_SAMPLING_CONFIGURATION_ATTR_TYPE_SAMPLING_DATA_BUFFER)
            lent = info->attributeData.samplingDataBufferData.samplingDataBuffer;
        if (info->attributeType ==
            CUPTI_PC_SAMPLING_CONFIGURATION_ATTR_TYPE_ENABLE_START_STOP_CONTROL)
            controlled = info->attributeData.enableStartStopControlData.enableStartStopControl;
    }
    return CUPTI_SUCCESS;
}

static CUptiResult name_reasons(CUpti_PCSamplingGetStallReasonsParams *p) {
    for (size_t i = 0; i < p->numStallReasons && i < REASONS; i++) {
        /* The real ones are in no order either. */
        p->stallReasonIndex[i] = REASONS - 1 - i;
        strcpy(p->stallReasons[i], reasons[REASONS - 1 - i]);
    }
    return CUPTI_SUCCESS;
}

static CUptiResult set_started(bool on) {
    return controlled && started != on ? OK(started = on) : CUPTI_ERROR_INVALID_OPERATION;
}

#define WHILE_ENABLED(name, type, body)                                                            \
    CUptiResult cuptiPCSampling##name(CUpti_PCSampling##type *p) {                                 \
        BLOCK(size, CUpti_PCSampling##type##Size);                                                 \
        if (sim_launching > 0) sim_misuse("the sampler deadlocks with a launch");                  \
        return LOCKED(p->ctx == enabled ? (body) : CUPTI_ERROR_INVALID_OPERATION);                 \
    }

CUptiResult cuptiPCSamplingEnable(CUpti_PCSamplingEnableParams *p) {
    BLOCK(size, CUpti_PCSamplingEnableParamsSize);
    return LOCKED(enable(p->ctx));
}

/* It came with CUDA 12.8, as did sampling beside tracing, and so marks a CUPTI that can. */
CUptiResult cuptiActivityEnableHWTrace(uint8_t enable) { return CUPTI_ERROR_NOT_SUPPORTED; }

WHILE_ENABLED(Disable, DisableParams, disable())
WHILE_ENABLED(Start, StartParams, set_started(true))
WHILE_ENABLED(Stop, StopParams, set_started(false))
WHILE_ENABLED(GetData, GetDataParams, take(p->pcSamplingData, 1))
WHILE_ENABLED(GetNumStallReasons, GetNumStallReasonsParams, OK(*p->numStallReasons = REASONS))
WHILE_ENABLED(GetStallReasons, GetStallReasonsParams, name_reasons(p))
WHILE_ENABLED(SetConfigurationAttribute, ConfigurationInfoParams,
              configure(p->pPCSamplingConfigurationInfo, p->numAttributes))
#else
bool sim_has_sampler(void) { return false; }
#endif
