//! Callbacks: what the program asks of the driver.

use std::ffi::{c_char, c_void};

pub use crate::driver_ids::{CAPTURE_CALLBACKS, DRIVER_CALLBACKS, LIFECYCLE_CALLBACKS};

mirror! {
    const DOMAIN_DRIVER: u32 = 1 as "CUPTI_CB_DOMAIN_DRIVER_API";
    const DOMAIN_RUNTIME: u32 = 2 as "CUPTI_CB_DOMAIN_RUNTIME_API";
    const DOMAIN_RESOURCE: u32 = 3 as "CUPTI_CB_DOMAIN_RESOURCE";
    const DOMAIN_STATE: u32 = 6 as "CUPTI_CB_DOMAIN_STATE";
    const API_ENTER: u32 = 0 as "CUPTI_API_ENTER";
    const DEVICE_GET_COUNT: u32 = 4 as "CUPTI_DRIVER_TRACE_CBID_cuDeviceGetCount";
    const CONTEXT_CREATED: u32 = 1 as "CUPTI_CBID_RESOURCE_CONTEXT_CREATED";
    const CONTEXT_DESTROYED: u32 = 2 as "CUPTI_CBID_RESOURCE_CONTEXT_DESTROY_STARTING";
    const NODE_CREATED: u32 = 13 as "CUPTI_CBID_RESOURCE_GRAPHNODE_CREATED";
    const NODE_DESTROYED: u32 = 14 as "CUPTI_CBID_RESOURCE_GRAPHNODE_DESTROY_STARTING";
    const NODE_CLONED: u32 = 20 as "CUPTI_CBID_RESOURCE_GRAPHNODE_CLONED";
    const NODE_UPDATED: u32 = 22 as "CUPTI_CBID_RESOURCE_GRAPH_NODE_UPDATED";
    const FATAL_ERROR: u32 = 1 as "CUPTI_CBID_STATE_FATAL_ERROR";

    struct ApiData as "CUpti_CallbackData" {
        site: u32 as "callbackSite",
        function_name: *const c_char as "functionName",
        params: *const c_void as "functionParams",
        result: *const u32 as "functionReturnValue",
        symbol_name: *const c_char as "symbolName",
        context: *mut c_void as "context",
        context_uid: u32 as "contextUid",
        correlation_data: *mut u64 as "correlationData",
        correlation_id: u32 as "correlationId",
    }

    struct ResourceData as "CUpti_ResourceData" {
        context: *mut c_void as "context",
        handle: *mut c_void as "resourceHandle",
        descriptor: *mut c_void as "resourceDescriptor",
    }

    struct GraphData as "CUpti_GraphData" {
        graph: *mut c_void as "graph",
        original_graph: *mut c_void as "originalGraph",
        node: *mut c_void as "node",
        original_node: *mut c_void as "originalNode",
    }

    struct StateData as "CUpti_StateData" {
        result: u32 as "notification.result",
        message: *const c_char as "notification.message",
    }
}

/// A subscriber's function: its own data, the domain, the callback id, and the domain's data.
pub type Callback = unsafe extern "C" fn(*mut c_void, u32, u32, *const c_void);
