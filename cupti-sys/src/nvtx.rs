//! What NVTX hands to an injected library.

use std::ffi::{c_char, c_void};

mirror! {
    const ETID_CALLBACKS: u32 = 1 as "NVTX_ETID_CALLBACKS";
    const MODULE_CORE: u32 = 1 as "NVTX_CB_MODULE_CORE";
    const MODULE_CUDA: u32 = 2 as "NVTX_CB_MODULE_CUDA";
    const MODULE_CUDART: u32 = 4 as "NVTX_CB_MODULE_CUDART";
    const MODULE_CORE2: u32 = 5 as "NVTX_CB_MODULE_CORE2";
    const NO_PUSH_POP_TRACKING: i32 = -2 as "NVTX_NO_PUSH_POP_TRACKING";
    const COLOR_ARGB: i32 = 1 as "NVTX_COLOR_ARGB";
    const MESSAGE_ASCII: i32 = 1 as "NVTX_MESSAGE_TYPE_ASCII";
    const MESSAGE_UNICODE: i32 = 2 as "NVTX_MESSAGE_TYPE_UNICODE";
    const MESSAGE_REGISTERED: i32 = 3 as "NVTX_MESSAGE_TYPE_REGISTERED";
    const PAYLOAD_U64: i32 = 1 as "NVTX_PAYLOAD_TYPE_UNSIGNED_INT64";
    const PAYLOAD_I64: i32 = 2 as "NVTX_PAYLOAD_TYPE_INT64";
    const PAYLOAD_F64: i32 = 3 as "NVTX_PAYLOAD_TYPE_DOUBLE";
    const PAYLOAD_U32: i32 = 4 as "NVTX_PAYLOAD_TYPE_UNSIGNED_INT32";
    const PAYLOAD_I32: i32 = 5 as "NVTX_PAYLOAD_TYPE_INT32";
    const PAYLOAD_F32: i32 = 6 as "NVTX_PAYLOAD_TYPE_FLOAT";
    const RESOURCE_THREAD: i32 = 0x1_0003 as "NVTX_RESOURCE_TYPE_GENERIC_THREAD_NATIVE";
    const RESOURCE_CUDA_DEVICE: i32 = 0x4_0001 as "NVTX_RESOURCE_TYPE_CUDA_DEVICE";
    const RESOURCE_CUDA_CONTEXT: i32 = 0x4_0002 as "NVTX_RESOURCE_TYPE_CUDA_CONTEXT";
    const RESOURCE_CUDA_STREAM: i32 = 0x4_0003 as "NVTX_RESOURCE_TYPE_CUDA_STREAM";
    const RESOURCE_CUDA_EVENT: i32 = 0x4_0004 as "NVTX_RESOURCE_TYPE_CUDA_EVENT";
    const RESOURCE_CUDART_DEVICE: i32 = 0x5_0000 as "NVTX_RESOURCE_TYPE_CUDART_DEVICE";
    const RESOURCE_CUDART_STREAM: i32 = 0x5_0001 as "NVTX_RESOURCE_TYPE_CUDART_STREAM";
    const RESOURCE_CUDART_EVENT: i32 = 0x5_0002 as "NVTX_RESOURCE_TYPE_CUDART_EVENT";
    const CORE_MARK_EX: usize = 1 as "NVTX_CBID_CORE_MarkEx";
    const CORE_MARK_A: usize = 2 as "NVTX_CBID_CORE_MarkA";
    const CORE_MARK_W: usize = 3 as "NVTX_CBID_CORE_MarkW";
    const CORE_RANGE_START_EX: usize = 4 as "NVTX_CBID_CORE_RangeStartEx";
    const CORE_RANGE_START_A: usize = 5 as "NVTX_CBID_CORE_RangeStartA";
    const CORE_RANGE_START_W: usize = 6 as "NVTX_CBID_CORE_RangeStartW";
    const CORE_RANGE_END: usize = 7 as "NVTX_CBID_CORE_RangeEnd";
    const CORE_RANGE_PUSH_EX: usize = 8 as "NVTX_CBID_CORE_RangePushEx";
    const CORE_RANGE_PUSH_A: usize = 9 as "NVTX_CBID_CORE_RangePushA";
    const CORE_RANGE_PUSH_W: usize = 10 as "NVTX_CBID_CORE_RangePushW";
    const CORE_RANGE_POP: usize = 11 as "NVTX_CBID_CORE_RangePop";
    const CORE_NAME_CATEGORY_A: usize = 12 as "NVTX_CBID_CORE_NameCategoryA";
    const CORE_NAME_CATEGORY_W: usize = 13 as "NVTX_CBID_CORE_NameCategoryW";
    const CORE_NAME_OS_THREAD_A: usize = 14 as "NVTX_CBID_CORE_NameOsThreadA";
    const CORE_NAME_OS_THREAD_W: usize = 15 as "NVTX_CBID_CORE_NameOsThreadW";
    const CORE2_MARK_EX: usize = 1 as "NVTX_CBID_CORE2_DomainMarkEx";
    const CORE2_RANGE_START_EX: usize = 2 as "NVTX_CBID_CORE2_DomainRangeStartEx";
    const CORE2_RANGE_END: usize = 3 as "NVTX_CBID_CORE2_DomainRangeEnd";
    const CORE2_RANGE_PUSH_EX: usize = 4 as "NVTX_CBID_CORE2_DomainRangePushEx";
    const CORE2_RANGE_POP: usize = 5 as "NVTX_CBID_CORE2_DomainRangePop";
    const CORE2_RESOURCE_CREATE: usize = 6 as "NVTX_CBID_CORE2_DomainResourceCreate";
    const CORE2_RESOURCE_DESTROY: usize = 7 as "NVTX_CBID_CORE2_DomainResourceDestroy";
    const CORE2_NAME_CATEGORY_A: usize = 8 as "NVTX_CBID_CORE2_DomainNameCategoryA";
    const CORE2_NAME_CATEGORY_W: usize = 9 as "NVTX_CBID_CORE2_DomainNameCategoryW";
    const CORE2_REGISTER_STRING_A: usize = 10 as "NVTX_CBID_CORE2_DomainRegisterStringA";
    const CORE2_REGISTER_STRING_W: usize = 11 as "NVTX_CBID_CORE2_DomainRegisterStringW";
    const CORE2_CREATE_A: usize = 12 as "NVTX_CBID_CORE2_DomainCreateA";
    const CORE2_CREATE_W: usize = 13 as "NVTX_CBID_CORE2_DomainCreateW";
    const CUDA_DEVICE_A: usize = 1 as "NVTX_CBID_CUDA_NameCuDeviceA";
    const CUDA_DEVICE_W: usize = 2 as "NVTX_CBID_CUDA_NameCuDeviceW";
    const CUDA_CONTEXT_A: usize = 3 as "NVTX_CBID_CUDA_NameCuContextA";
    const CUDA_CONTEXT_W: usize = 4 as "NVTX_CBID_CUDA_NameCuContextW";
    const CUDA_STREAM_A: usize = 5 as "NVTX_CBID_CUDA_NameCuStreamA";
    const CUDA_STREAM_W: usize = 6 as "NVTX_CBID_CUDA_NameCuStreamW";
    const CUDA_EVENT_A: usize = 7 as "NVTX_CBID_CUDA_NameCuEventA";
    const CUDA_EVENT_W: usize = 8 as "NVTX_CBID_CUDA_NameCuEventW";
    const CUDART_DEVICE_A: usize = 1 as "NVTX_CBID_CUDART_NameCudaDeviceA";
    const CUDART_DEVICE_W: usize = 2 as "NVTX_CBID_CUDART_NameCudaDeviceW";
    const CUDART_STREAM_A: usize = 3 as "NVTX_CBID_CUDART_NameCudaStreamA";
    const CUDART_STREAM_W: usize = 4 as "NVTX_CBID_CUDART_NameCudaStreamW";
    const CUDART_EVENT_A: usize = 5 as "NVTX_CBID_CUDART_NameCudaEventA";
    const CUDART_EVENT_W: usize = 6 as "NVTX_CBID_CUDART_NameCudaEventW";
    const PAYLOAD_MODULE: u16 = 2 as "NVTX_EXT_PAYLOAD_MODULEID";
    const PAYLOAD_EXTENDED: i32 = -541261815 as "NVTX_PAYLOAD_TYPE_EXT";
    const ENTRY_REGISTERED: u64 = 80 as "NVTX_PAYLOAD_ENTRY_TYPE_NVTX_REGISTERED_STRING_HANDLE";
    const SCHEMA_HAS_ENTRIES: u64 = 16 as "NVTX_PAYLOAD_SCHEMA_ATTR_FIELD_ENTRIES";
    const SCHEMA_HAS_COUNT: u64 = 32 as "NVTX_PAYLOAD_SCHEMA_ATTR_FIELD_NUM_ENTRIES";
    const EXT_SCHEMA_REGISTER: usize = 0 as "NVTX3EXT_CBID_nvtxPayloadSchemaRegister";
    const EXT_MARK_PAYLOAD: usize = 2 as "NVTX3EXT_CBID_nvtxMarkPayload";
    const EXT_RANGE_PUSH_PAYLOAD: usize = 3 as "NVTX3EXT_CBID_nvtxRangePushPayload";
    const EXT_RANGE_POP_PAYLOAD: usize = 4 as "NVTX3EXT_CBID_nvtxRangePopPayload";
    const EXT_RANGE_START_PAYLOAD: usize = 5 as "NVTX3EXT_CBID_nvtxRangeStartPayload";
    const EXT_RANGE_END_PAYLOAD: usize = 6 as "NVTX3EXT_CBID_nvtxRangeEndPayload";

    struct CallbackTable as "NvtxExportTableCallbacks" {
        struct_size: usize as "struct_size",
        get_module_table: Option<GetModuleTable> as "GetModuleFunctionTable",
    }

    struct EventAttributes as "nvtxEventAttributes_t" {
        version: u16 as "version",
        size: u16 as "size",
        category: u32 as "category",
        color_type: i32 as "colorType",
        color: u32 as "color",
        payload_type: i32 as "payloadType",
        reserved0: i32 as "reserved0",
        payload: u64 as "payload",
        message_type: i32 as "messageType",
        message: *const c_void as "message",
    }

    struct ResourceAttributes as "nvtxResourceAttributes_t" {
        version: u16 as "version",
        size: u16 as "size",
        identifier_type: i32 as "identifierType",
        identifier: u64 as "identifier",
        message_type: i32 as "messageType",
        message: *const c_void as "message",
    }

    struct PayloadData as "nvtxPayloadData_t" {
        schema: u64 as "schemaId",
        size: usize as "size",
        payload: *const c_void as "payload",
    }

    struct SchemaEntry as "nvtxPayloadSchemaEntry_t" {
        flags: u64 as "flags",
        kind: u64 as "type",
        name: *const c_char as "name",
        description: *const c_char as "description",
        detail: u64 as "arrayOrUnionDetail",
        offset: u64 as "offset",
        semantics: *const c_void as "semantics",
        reserved: *const c_void as "reserved",
    }

    struct SchemaAttributes as "nvtxPayloadSchemaAttr_t" {
        field_mask: u64 as "fieldMask",
        name: *const c_char as "name",
        kind: u64 as "type",
        flags: u64 as "flags",
        entries: *const SchemaEntry as "entries",
        count: usize as "numEntries",
    }

    struct ExtensionSegment as "nvtxExtModuleSegment_t" {
        id: usize as "segmentId",
        slot_count: usize as "slotCount",
        slots: *mut usize as "functionSlots",
    }

    struct ExtensionModule as "nvtxExtModuleInfo_t" {
        nvtx_ver: u16 as "nvtxVer",
        struct_size: u16 as "structSize",
        module_id: u16 as "moduleId",
        compat_id: u16 as "compatId",
        segments_count: usize as "segmentsCount",
        segments: *const ExtensionSegment as "segments",
    }
}

/// Gives one of NVTX's export tables, or null.
pub type GetExportTable = unsafe extern "C" fn(u32) -> *const c_void;
/// Gives a module's table of pointers to function pointers, and its size. Zero means failure.
pub type GetModuleTable = unsafe extern "C" fn(u32, *mut *const *mut usize, *mut u32) -> i32;
