//! CUPTI's functions, resolved at run time, and its record layouts.
//!
//! One build serves CUDA 12 and 13, and links to no CUDA library. Records are declared as the
//! prefix that all those versions share, so read them only through pointers that CUPTI gives.
//! The tests compile every offset and constant against NVIDIA's headers.

#[macro_use]
mod macros;

pub mod activity;
pub mod callback;
pub mod cupti;
pub mod driver;
mod driver_ids;
pub mod engines;
mod library;
pub mod nvtx;

pub use library::Library;

/// Every declaration's claims about NVIDIA's headers, as a C expression and its value.
#[doc(hidden)]
pub fn header_claims() -> Vec<(String, u64)> {
    let ids = [
        callback::DRIVER_CALLBACKS,
        callback::CAPTURE_CALLBACKS,
        callback::LIFECYCLE_CALLBACKS,
    ]
    .concat();
    let ids = ids
        .iter()
        .map(|(name, id)| (format!("CUPTI_DRIVER_TRACE_CBID_{name}"), u64::from(*id)));
    [
        activity::CLAIMS,
        callback::CLAIMS,
        cupti::CLAIMS,
        driver::CLAIMS,
        nvtx::CLAIMS,
    ]
    .concat()
    .into_iter()
    .map(|(expression, value)| (expression.to_owned(), value))
    .chain(ids)
    .collect()
}
