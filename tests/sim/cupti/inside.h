/* What the simulated engines share. Like the real ones, they came after CUDA 12.0. */
#pragma once

#include "profiler.h"

#define HAS_ENGINES (CUPTI_API_VERSION >= 130000)

/* The two instructions of every kernel: its first, and in lines.cubin's `chase` the load. */
enum { SIM_FIRST_PC = 0, SIM_LOAD_PC = 0xa0 };

/* Guards all the engines' state. */
extern pthread_mutex_t sim_engine_lock;
/* The checksum of the last cubin that was loaded, which every kernel is taken to come from. */
extern uint32_t sim_cubin;

/* Each is shown a kernel as it is queued. The last returns whether it replayed it. */
void sim_sample(const struct sim_work *);
void sim_patch(const struct sim_work *);
bool sim_replay_kernel(const struct sim_work *);

/* Opens a function that takes a parameter block, whose size must be exact. */
#define BLOCK(size_field, expected)                                                                \
    CALLED();                                                                                      \
    if (p->size_field != (expected) || p->pPriv) return CUPTI_ERROR_INVALID_PARAMETER

#define PROFILER_FUNCTION(name, type, ...)                                                         \
    CUptiResult name(type *p) {                                                                    \
        BLOCK(structSize, type##_STRUCT_SIZE);                                                     \
        return LOCKED(__VA_ARGS__);                                                                \
    }

#define LOCKED(...)                                                                                \
    ({                                                                                             \
        pthread_mutex_lock(&sim_engine_lock);                                                      \
        CUptiResult outcome = (__VA_ARGS__);                                                       \
        pthread_mutex_unlock(&sim_engine_lock);                                                    \
        outcome;                                                                                   \
    })

/* What taking the GPU's counters gives: CUDA_SIM_COUNTERS_ERROR, or success. */
#define TAKE_COUNTERS() ((CUptiResult)sim_setting("CUDA_SIM_COUNTERS_ERROR", CUPTI_SUCCESS))
