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
    api("cuLaunch", Kind::Launch),
    api("cuLaunchGrid", Kind::Launch),
    api("cuLaunchGridAsync", Kind::Launch),
    api("cuLaunchCooperativeKernelMultiDevice", Kind::GraphLaunch),
    api("cuMemcpy", Kind::Copy),
    api("cuMemcpyAsync", Kind::Copy),
    api("cuMemcpyHtoD", Kind::Copy),
    api("cuMemcpyHtoDAsync", Kind::Copy),
    api("cuMemcpyDtoH", Kind::Copy),
    api("cuMemcpyDtoHAsync", Kind::Copy),
    api("cuMemcpyDtoD", Kind::Copy),
    api("cuMemcpyDtoDAsync", Kind::Copy),
    api("cuMemcpyPeer", Kind::Copy),
    api("cuMemcpyPeerAsync", Kind::Copy),
    api("cuMemcpyHtoA", Kind::Copy),
    api("cuMemcpyHtoAAsync", Kind::Copy),
    api("cuMemcpyAtoH", Kind::Copy),
    api("cuMemcpyAtoHAsync", Kind::Copy),
    api("cuMemcpyAtoD", Kind::Copy),
    api("cuMemcpyDtoA", Kind::Copy),
    api("cuMemcpyAtoA", Kind::Copy),
    api("cuMemcpy2D", Kind::Copy),
    api("cuMemcpy2DUnaligned", Kind::Copy),
    api("cuMemcpy2DAsync", Kind::Copy),
    api("cuMemcpy3D", Kind::Copy),
    api("cuMemcpy3DAsync", Kind::Copy),
    api("cuMemcpy3DPeer", Kind::Copy),
    api("cuMemcpy3DPeerAsync", Kind::Copy),
    api("cuMemcpyBatchAsync", Kind::Copy),
    api("cuMemcpy3DBatchAsync", Kind::Copy),
    api("cuMemsetD8", Kind::Memset),
    api("cuMemsetD8Async", Kind::Memset),
    api("cuMemsetD16", Kind::Memset),
    api("cuMemsetD16Async", Kind::Memset),
    api("cuMemsetD32", Kind::Memset),
    api("cuMemsetD32Async", Kind::Memset),
    api("cuMemsetD2D8", Kind::Memset),
    api("cuMemsetD2D8Async", Kind::Memset),
    api("cuMemsetD2D16", Kind::Memset),
    api("cuMemsetD2D16Async", Kind::Memset),
    api("cuMemsetD2D32", Kind::Memset),
    api("cuMemsetD2D32Async", Kind::Memset),
    api("cuMemAlloc", Kind::Alloc),
    api("cuMemAllocPitch", Kind::Alloc),
    api("cuMemAllocManaged", Kind::Alloc),
    api("cuMemAllocAsync", Kind::Alloc),
    api("cuMemAllocFromPoolAsync", Kind::Alloc),
    api("cuMemAllocHost", Kind::Alloc),
    api("cuMemHostAlloc", Kind::Alloc),
    api("cuMemCreate", Kind::Alloc),
    api("cuMemFree", Kind::Free),
    api("cuMemFreeAsync", Kind::Free),
    api("cuMemFreeHost", Kind::Free),
    api("cuMemRelease", Kind::Free),
    api("cuGraphAddKernelNode", Kind::NodeCreated),
    api("cuGraphAddMemcpyNode", Kind::NodeCreated),
    api("cuGraphAddMemsetNode", Kind::NodeCreated),
    api("cuGraphAddNode", Kind::NodeCreated),
    api("cuGraphAddChildGraphNode", Kind::NodeCloned),
    api("cuGraphClone", Kind::NodeCloned),
    api("cuGraphInstantiate", Kind::NodeCloned),
    api("cuGraphInstantiateWithFlags", Kind::NodeCloned),
    api("cuGraphInstantiateWithParams", Kind::NodeCloned),
    api("cuGraphExecUpdate", Kind::NodeCloned),
    api("cuGraphExecChildGraphNodeSetParams", Kind::NodeCloned),
    api("cuGraphExecNodeSetParams", Kind::NodeCloned),
    api("cuGraphExecDestroy", Kind::NodeDestroyed),
    api("cuMemcpyWithAttributesAsync", Kind::Copy),
    api("cuMemcpy3DWithAttributesAsync", Kind::Copy),
];

/// The index in [`APIS`] of a driver symbol, such as `cuMemcpyHtoD_v2_ptds`.
pub fn index_of(symbol: &str) -> Option<u16> {
    let name = symbol.split('_').next().filter(|name| !name.is_empty())?;
    let index = APIS.iter().position(|api| api.name == name)?;
    Some(index as u16)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_name_has_one_index_whatever_its_suffixes() {
        for (index, api) in APIS.iter().enumerate().skip(1) {
            assert_eq!(index_of(api.name), Some(index as u16), "{}", api.name);
        }
        assert_eq!(index_of("cuLaunchKernel_ptsz"), Some(1));
        assert_eq!(index_of("cuMemcpyHtoD_v2_ptds"), index_of("cuMemcpyHtoD"));
        assert_eq!(index_of("cuInit"), None);
        assert_eq!(index_of("_v2"), None);
    }
}
