//! The driver functions that gpufl follows.

use crate::call::Kind;

/// One driver function, under the name that its callers write: with no `_v2`, `_ptsz` or `_ptds`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Api {
    /// The function's name.
    pub name: &'static str,
    /// What it does, outside stream capture.
    pub kind: Kind,
}

const fn api(name: &'static str, kind: Kind) -> Api {
    Api { name, kind }
}

/// The index of a call that has no entry of its own.
pub const UNNAMED: u16 = 0;

/// Every function, at the index that [`crate::call::Call::api`] holds. Add only at the end.
pub const APIS: &[Api] = &[
    api("", Kind::NodeCreated),
    api("cuLaunchKernel", Kind::Launch),
    api("cuLaunchKernelEx", Kind::Launch),
    api("cuLaunchCooperativeKernel", Kind::Launch),
    api("cuGraphLaunch", Kind::GraphLaunch),
    api("cuStreamSynchronize", Kind::Wait),
    api("cuEventSynchronize", Kind::Wait),
    api("cuCtxSynchronize", Kind::Wait),
];
