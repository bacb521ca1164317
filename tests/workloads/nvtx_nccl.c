/* A library that annotates as NCCL does: its own domain, registered strings, and payloads. */
#include <nvtx3/nvToolsExt.h>
#include <nvtx3/nvToolsExtPayload.h>

#include "gpu.h"

static nvtxDomainHandle_t domain;
static nvtxStringHandle_t all_reduce_name;
static uint64_t schema;

/* Before CUDA starts, and perhaps long before a profiler does. */
__attribute__((constructor)) static void register_names(void) {
    static const nvtxPayloadSchemaEntry_t entries[] = {
        {.type = NVTX_PAYLOAD_ENTRY_TYPE_UINT64, .name = "Message size [bytes]"}};
    nvtxPayloadSchemaAttr_t attributes = {
        .fieldMask = NVTX_PAYLOAD_SCHEMA_ATTR_FIELD_TYPE | NVTX_PAYLOAD_SCHEMA_ATTR_FIELD_ENTRIES |
                     NVTX_PAYLOAD_SCHEMA_ATTR_FIELD_NUM_ENTRIES |
                     NVTX_PAYLOAD_SCHEMA_ATTR_FIELD_STATIC_SIZE,
        .type = NVTX_PAYLOAD_SCHEMA_TYPE_STATIC,
        .entries = entries,
        .numEntries = 1,
        .payloadStaticSize = sizeof(uint64_t)};
    domain = nvtxDomainCreateA("NCCL");
    all_reduce_name = nvtxDomainRegisterStringA(domain, "ncclAllReduce");
    schema = nvtxPayloadSchemaRegister(domain, &attributes);
}

FRAME void all_reduce(uint64_t bytes) {
    nvtxPayloadData_t payload = {schema, sizeof bytes, &bytes};
    nvtxEventAttributes_t range = {.version = NVTX_VERSION,
                                   .size = NVTX_EVENT_ATTRIB_STRUCT_SIZE,
                                   .messageType = NVTX_MESSAGE_TYPE_REGISTERED,
                                   .message.registered = all_reduce_name};
    nvtxDomainRangePushEx(domain, &range);
    LAUNCH(kernel("ncclDevKernel"), 5000);
    nvtxRangePopPayload(domain, &payload, 1);
}
