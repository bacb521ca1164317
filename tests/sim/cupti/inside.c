/* Shows kernels to the engines, and has the functions that they all need. */
#include "inside.h"

#include <cupti_pcsampling.h>
#include <cupti_profiler_target.h>
#include <cupti_target.h>
#include <unistd.h>

pthread_mutex_t sim_engine_lock = PTHREAD_MUTEX_INITIALIZER;
uint32_t sim_cubin;

bool sim_inside(const struct sim_work *work) {
    bool replayed = false;
#if HAS_ENGINES
    if (work->kind != SIM_KERNEL) return false;
    pthread_mutex_lock(&sim_engine_lock);
    sim_sample(work);
    sim_patch(work);
    replayed = sim_replay_kernel(work);
    pthread_mutex_unlock(&sim_engine_lock);
    /* A launch that is replayed returns only when its kernel has ended. */
    while (replayed && sim_now() < work->end) usleep(100);
#endif
    return replayed;
}

void sim_cubin_loaded(size_t size) { sim_cubin = size; }

CUptiResult cuptiGetCubinCrc(CUpti_GetCubinCrcParams *p) {
    CALLED();
    if (sim_no_flush) sim_misuse("cuptiGetCubinCrc can deadlock in a resource callback");
    return OK(p->cubinCrc = p->cubinSize);
}

PROFILER_FUNCTION(cuptiProfilerInitialize, CUpti_Profiler_Initialize_Params, CUPTI_SUCCESS)
PROFILER_FUNCTION(cuptiDeviceGetChipName, CUpti_Device_GetChipName_Params, OK(p->pChipName = "SIM"))
