/* What the parts of the simulated libcupti share. */
#pragma once

#include <cupti.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>

#include "../bridge.h"

/* The faults that the environment asks for. docs/testing.md lists the variables. */
struct sim_faults {
    bool too_old, records_first, bad_symbol_name;
    /* How long a call that makes records takes, on top of its own time. */
    uint64_t tracing_ns;
    /* Each is the name of the kernel whose records suffer it, or NULL. */
    const char *zero_times, *reversed_times, *early_start, *drop;
};
extern struct sim_faults sim_faults;

/* The driver, once sim_attach has succeeded. */
extern const struct sim_driver *sim_driver;
/* How many callbacks that must not flush are running on this thread. */
extern _Thread_local int sim_no_flush;

/* Logs a call, and returns the error that it is to fail with, if any. */
CUptiResult sim_called(const char *function, bool log);
/* Ends the process, where the real CUPTI would crash or deadlock. */
_Noreturn void sim_misuse(const char *what);
CUptiResult sim_attach(void);

/* How many threads are in the middle of a kernel's launch. */
extern atomic_int sim_launching;
/* Whether copies between GPUs were enabled by their own kind, when they were on already. */
extern atomic_bool sim_has_doubled_copies;
/* How many times CUPTI has been finalized. */
extern atomic_uint sim_generation;

/* These bracket the part of a driver call that lies between its two callbacks. */
void sim_begin_records(struct sim_call *);
void sim_end_records(const struct sim_call *);
bool sim_trace(const struct sim_call *, const struct sim_work *);
/* Each is one file's part of cuptiFinalize. */
void sim_reset_records(void);
void sim_reset_buffers(void);
void sim_reset_settings(void);
uint32_t sim_version(void);
bool sim_has_per_thread_buffers(void);
uint32_t cuptiSimFlushPeriod(void);
/* Whether any thread is in a call that makes a record. */
bool sim_is_recording(void);
/* Whether kernels are traced one at a time, without which SASS metrics count nothing. */
bool sim_serializes(void);
/* Whether a PC sampler is enabled, started or not. */
bool sim_has_sampler(void);
/* Shows work to the engines, and returns whether one replayed it. */
bool sim_inside(const struct sim_work *);
void sim_cubin_loaded(size_t size);
void sim_buffer(const struct sim_work *);
size_t sim_record_size(CUpti_ActivityKind);
CUpti_ActivityKind sim_kind_of(const struct sim_work *);
void sim_write_record(const struct sim_work *, void *record);
extern atomic_size_t sim_dropped;

#define TRY(expression)                                                                            \
    do {                                                                                           \
        CUptiResult failure = (expression);                                                        \
        if (failure) return failure;                                                               \
    } while (0)

/* Opens every exported function. */
#define CALLED() TRY(sim_called(__func__, true))

/* The same, for a function that is called too often to log more than once. */
#define CALLED_OFTEN()                                                                             \
    static atomic_bool logged;                                                                     \
    TRY(sim_called(__func__, !logged && !atomic_exchange(&logged, true)))

#define OK(effect) ((void)(effect), CUPTI_SUCCESS)
