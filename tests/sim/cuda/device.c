/* Devices, contexts and modules. */
#include <elf.h>
#include <stdio.h>

#include "driver.h"

_Thread_local CUcontext sim_current;
static _Thread_local CUcontext pushed[16];
static _Thread_local unsigned pushed_count;

#define ON(device, body)                                                                           \
    ((device) >= 0 && (device) < sim_visible_count ? (body) : CUDA_ERROR_INVALID_DEVICE)

static bool is_mig(CUdevice device) {
    return sim_setting("CUDA_SIM_MIG", 0) && sim_physical_device(device) == 0;
}

static CUresult uuid_of(CUuuid *uuid, CUdevice device) {
    const unsigned char bytes[16] =
        SIM_UUID(is_mig(device) ? SIM_FIRST_MIG_INDEX : sim_physical_device(device));
    return OK(memcpy(uuid->bytes, bytes, sizeof bytes));
}

static int attribute_of(CUdevice_attribute attribute) {
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return 9;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return 132;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return 32;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return 2048;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR: return 32;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR: return 65536;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return 233472;
    case CU_DEVICE_ATTRIBUTE_RESERVED_SHARED_MEMORY_PER_BLOCK: return 1024;
    default: return 0;
    }
}

#undef cuDeviceGetUuid
API(cuDeviceGetCount, (int *count), (count), OK(*count = sim_visible_count))
API(cuDeviceGet, (CUdevice *out, int ordinal), (out, ordinal), ON(ordinal, OK(*out = ordinal)))
API(cuDeviceGetName, (char *name, int size, CUdevice device), (name, size, device),
    ON(device, OK(snprintf(name, size, is_mig(device) ? SIM_MIG_MODEL : SIM_MODEL))))
API(cuDeviceGetUuid_v2, (CUuuid *uuid, CUdevice device), (uuid, device),
    ON(device, uuid_of(uuid, device)))
API(cuDeviceTotalMem_v2, (size_t *bytes, CUdevice device), (bytes, device),
    ON(device, OK(*bytes = SIM_MEMORY_BYTES)))
API(cuDeviceGetAttribute, (int *value, CUdevice_attribute attribute, CUdevice device),
    (value, attribute, device), ON(device, OK(*value = attribute_of(attribute))))

CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) { return cuDeviceGetUuid_v2(uuid, device); }

static CUcontext new_context(CUdevice device) {
    static atomic_uint last_id;
    CUcontext context = calloc(1, sizeof *context);
    context->handle = (struct sim_handle){.id = ++last_id, .device = device};
    sim_init_stream(&context->default_stream, context);
    sim_resource(CUPTI_CBID_RESOURCE_CONTEXT_CREATED, (struct sim_resource){.context = context});
    return context;
}

static _Atomic CUcontext primary[MAX_DEVICES];

static CUcontext primary_context(CUdevice device) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock);
    if (!primary[device]) primary[device] = new_context(device);
    pthread_mutex_unlock(&lock);
    return primary[device];
}

static CUresult push(CUcontext context) {
    if (pushed_count == sizeof pushed / sizeof *pushed) return CUDA_ERROR_OUT_OF_MEMORY;
    pushed[pushed_count++] = sim_current;
    return OK(sim_current = context);
}

static CUresult pop(CUcontext *context) {
    if (!sim_current) return CUDA_ERROR_INVALID_CONTEXT;
    if (context) *context = sim_current;
    return OK(sim_current = pushed_count ? pushed[--pushed_count] : NULL);
}

static CUresult synchronize(CUcontext context) {
    return context ? OK(sim_wait_until(context->idle_at)) : CUDA_ERROR_INVALID_CONTEXT;
}

static CUresult destroy(CUcontext context) {
    if (synchronize(context)) return CUDA_ERROR_INVALID_VALUE;
    sim_resource(CUPTI_CBID_RESOURCE_CONTEXT_DESTROY_STARTING,
                 (struct sim_resource){.context = context});
    return context == sim_current ? pop(NULL) : CUDA_SUCCESS;
}

API(cuDevicePrimaryCtxRetain, (CUcontext *out, CUdevice device), (out, device),
    ON(device, OK(*out = primary_context(device))))
API(cuDevicePrimaryCtxGetState, (CUdevice device, unsigned *flags, int *active),
    (device, flags, active), ON(device, OK((*flags = 0, *active = !!primary[device]))))
API(cuDevicePrimaryCtxRelease_v2, (CUdevice device), (device), ON(device, CUDA_SUCCESS))
API(cuCtxCreate_v2, (CUcontext *out, unsigned flags, CUdevice device), (out, flags, device),
    ON(device, push(*out = new_context(device))))
API(cuCtxCreate_v4, (CUcontext *out, CUctxCreateParams *how, unsigned flags, CUdevice device),
    (out, how, flags, device), ON(device, push(*out = new_context(device))))
API(cuCtxDestroy_v2, (CUcontext context), (context), destroy(context))
API(cuCtxSetCurrent, (CUcontext context), (context), OK(sim_current = context))
API(cuCtxGetCurrent, (CUcontext *out), (out), OK(*out = sim_current))
API(cuCtxPushCurrent_v2, (CUcontext context), (context), push(context))
API(cuCtxPopCurrent_v2, (CUcontext *out), (out), pop(out))
API(cuCtxGetDevice, (CUdevice *out), (out),
    sim_current ? OK(*out = sim_current->handle.device) : CUDA_ERROR_INVALID_CONTEXT)
API(cuCtxSynchronize_v2, (CUcontext context), (context),
    synchronize(context ? context : sim_current))

/* It has no arguments, so NVIDIA has no struct for them and callbacks get a null pointer. */
CUresult cuCtxSynchronize(void) {
    struct sim_call call = {.cbid = CUPTI_DRIVER_TRACE_CBID_cuCtxSynchronize, .name = __func__};
    CUresult entered = sim_enter(&call);
    return entered ? entered : sim_leave(&call, synchronize(sim_current));
}

/* An image is not compiled. One that is PTX text has the entries that it names, and any other has
 * every kernel that it is asked for. */
struct CUmod_st {
    char *ptx;
};

static CUresult load_module(CUmodule *module, const char *image) {
    if (!sim_current) return CUDA_ERROR_INVALID_CONTEXT;
    *module = calloc(1, sizeof **module);
    if (!strncmp(image, ELFMAG, SELFMAG)) {
        /* A cubin ends with its program headers. */
        const Elf64_Ehdr *header = (const Elf64_Ehdr *)image;
        size_t size = header->e_phoff + header->e_phnum * header->e_phentsize;
        sim_resource(CUPTI_CBID_RESOURCE_MODULE_LOADED,
                     (struct sim_resource){.cubin = image, .cubin_size = size});
    }
    return OK((*module)->ptx = strstr(image, ".entry") ? strdup(image) : NULL);
}

/* Functions are never freed, because activity records point at their names. */
static CUresult get_function(CUfunction *function, CUmodule module, const char *name) {
    if (module->ptx && !strstr(module->ptx, name)) return CUDA_ERROR_NOT_FOUND;
    *function = malloc(sizeof **function);
    return OK((**function = (struct CUfunc_st){module, strdup(name)}));
}

API(cuModuleLoadData, (CUmodule *out, const void *image), (out, image), load_module(out, image))
API(cuModuleUnload, (CUmodule module), (module), OK((free(module->ptx), free(module))))
API(cuModuleGetFunction, (CUfunction *out, CUmodule module, const char *name), (out, module, name),
    get_function(out, module, name))
API(cuFuncGetName, (const char **name, CUfunction function), (name, function),
    OK(*name = function->name))
