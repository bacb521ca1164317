use std::ptr::{null, null_mut};

use cupti_sys::cupti::{Cupti, Version};
use gpufl_abi::api::APIS;

use super::*;
use crate::cupti::Client;
use crate::transport::sent::CALLS;

thread_local! {
    static SHARED: Shared = {
        let shared = Shared::new(Box::leak(Box::new(client())), None);
        shared.has_activity.store(true, SeqCst);
        shared
    };
}

/// A CUPTI whose functions abort, since these calls need none.
fn client() -> Client {
    let functions = [libc::abort as *const (); size_of::<Cupti>() / size_of::<usize>()];
    Client {
        // SAFETY: the table is made of pointers to functions, and none of these returns.
        api: unsafe { std::mem::transmute::<[*const (); _], Cupti>(functions) },
        version: Version::V13_1,
        path: "".into(),
        title: "".into(),
        may_miss_waits: false,
        is_ours: true,
    }
}

/// Plays one side of a driver call.
fn site<P>(symbol: &str, site: u32, result: u32, params: &P) {
    routes::prepare();
    let ids = sys::DRIVER_CALLBACKS.iter();
    let id = ids.copied().find(|&(name, _)| name == symbol).unwrap().1;
    let data = ApiData {
        site,
        function_name: null(),
        params: std::ptr::from_ref(params).cast(),
        result: &result,
        symbol_name: null(),
        context: null_mut(),
        context_uid: 0,
        correlation_data: null_mut(),
        correlation_id: id,
    };
    // SAFETY: each test passes the parameters of its function.
    SHARED.with(|shared| unsafe { on_api(shared, id, &data) });
}

fn call<P>(symbol: &str, result: u32, params: &P, inside: impl FnOnce()) {
    site(symbol, sys::API_ENTER, 0, params);
    inside();
    site(symbol, sys::API_ENTER + 1, result, params);
}

fn sent() -> Vec<(&'static str, u8, [u64; 3])> {
    let summary = |call: &Call| (APIS[usize::from(call.api)].name, call.flags, call.args);
    CALLS.take().iter().map(summary).collect()
}

#[test]
fn a_launch_counts_once_and_only_if_it_succeeded() {
    let inner = || call("cuLaunchKernel", 0, &(), || {});
    call("cuLaunchKernelEx_ptsz", 0, &(), inner);
    call("cuLaunchKernel", 1, &(), || {});
    site("cuLaunchKernel", sys::API_ENTER + 1, 0, &());
    assert_eq!(sent(), [("cuLaunchKernelEx", 0, [0; 3])]);
}

#[test]
fn a_call_that_outlived_its_session_does_not_hide_later_ones() {
    site("cuStreamSynchronize", sys::API_ENTER, 0, &());
    ACTIVE.set(ACTIVE.get().map(|call| Active {
        session: u64::MAX,
        ..call
    }));
    call("cuCtxSynchronize_v2", 0, &(), || {});
    assert_eq!(sent(), [("cuCtxSynchronize", flags::BLOCKING, [0; 3])]);
}

#[test]
fn memory_calls_carry_their_results_and_empty_ones_are_left_out() {
    let pitched = PitchParams {
        address: &0x7000,
        pitch: &512,
        width: 100,
        height: 3,
    };
    call("cuMemAllocPitch_v2", 0, &pitched, || {});
    call(
        "cuMemHostAlloc",
        0,
        &AllocParams {
            address: &0x9000,
            bytes: 64,
        },
        || {},
    );
    for value in [0, 0x7000] {
        call("cuMemFree_v2", 0, &FreeParams { address: value }, || {});
        let copy = CopyParams {
            destination: 1,
            source: 2,
            bytes: value,
        };
        call("cuMemcpyDtoH_v2_ptds", 0, &copy, || {});
    }
    let expected = [
        ("cuMemAllocPitch", 0, [0x7000, 1536, Memory::Device as u64]),
        ("cuMemHostAlloc", 0, [0x9000, 64, Memory::Pinned as u64]),
        ("cuMemFree", 0, [0x7000, 0, Memory::Device as u64]),
        ("cuMemcpyDtoH", flags::BLOCKING, [0; 3]),
    ];
    assert_eq!(sent(), expected);
}
