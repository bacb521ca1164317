/* Annotates as XLA does: each range's payload holds the model's frames, as a registered string. */
#include <nvtx3/nvToolsExt.h>
#include <nvtx3/nvToolsExtPayload.h>
#include <stddef.h>

#include "gpu.h"

struct annotation {
    nvtxStringHandle_t instruction, frames;
};

static nvtxDomainHandle_t domain;

static void push(const char *title, const char *field, const char *frames) {
    enum { STRING = NVTX_PAYLOAD_ENTRY_TYPE_NVTX_REGISTERED_STRING_HANDLE };
    nvtxPayloadSchemaEntry_t entries[] = {
        {.type = STRING, .name = "HLO"},
        {.type = STRING, .name = field, .offset = offsetof(struct annotation, frames)}};
    nvtxPayloadSchemaAttr_t schema = {
        .fieldMask = NVTX_PAYLOAD_SCHEMA_ATTR_FIELD_ENTRIES | NVTX_PAYLOAD_SCHEMA_ATTR_FIELD_NUM_ENTRIES,
        .entries = entries,
        .numEntries = 2};
    struct annotation annotation = {nvtxDomainRegisterStringA(domain, "add = f32[8] add(x, y)"),
                                    nvtxDomainRegisterStringA(domain, frames)};
    nvtxEventAttributes_t range = {.version = NVTX_VERSION,
                                   .size = NVTX_EVENT_ATTRIB_STRUCT_SIZE,
                                   .messageType = NVTX_MESSAGE_TYPE_REGISTERED,
                                   .message.registered = nvtxDomainRegisterStringA(domain, title)};
    nvtxPayloadData_t data = {nvtxPayloadSchemaRegister(domain, &schema), sizeof annotation, &annotation};
    range.payloadType = NVTX_PAYLOAD_TYPE_EXT;
    range.reserved0 = 1;
    range.payload.ullValue = (uintptr_t)&data;
    nvtxDomainRangePushEx(domain, &range);
}

int main(void) {
    const char *thunks[] = {"\n- /m.py:20:8[loss]\n-- /m.py:7:4[layer] add\n-- /m.py:8:4[layer] mul\n",
                            "\n- /m.py:21:8[loss] reduce_sum\n"};
    use_device(0);
    CUfunction function = kernel("fusion");
    domain = nvtxDomainCreateA("TSL");
    for (int step = 0; step < 100; step++) {
        push("XlaModule", "Common source locations", "\n/m.py:30:1[&lt;module&gt;]\n");
        for (int thunk = 0; thunk < 2; thunk++) {
            push("Thunk", "Source locations", thunks[thunk]);
            LAUNCH(function, 1000);
            nvtxDomainRangePop(domain);
        }
        nvtxDomainRangePop(domain);
    }
    CHECK(cuCtxSynchronize());
}
