//! What to do about each driver function, by callback id.

use std::sync::OnceLock;

use cupti_sys::callback::{CAPTURE_CALLBACKS, DRIVER_CALLBACKS, LIFECYCLE_CALLBACKS};
use gpufl_abi::api::{self, APIS, UNNAMED};
use gpufl_abi::batch::Memory;
use gpufl_abi::call::Kind;

/// A driver function that copies, changes or destroys many nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GraphCall {
    Instantiate,
    Update,
    SetChild,
    SetNode,
    DestroyExec,
    Other,
}

/// When a copy makes its thread wait for the GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blocks {
    Never,
    Always,
    /// "Async" is a request, which the driver cannot grant for ordinary host memory.
    OnPageable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// A launch or a memset.
    Work,
    /// `is_linear` says that its parameters begin with destination, source and bytes.
    Copy {
        blocks: Blocks,
        is_linear: bool,
    },
    Wait,
    /// Its parameters begin with where to put the address, and bytes.
    Alloc(Memory),
    AllocPitch,
    /// Its parameters begin with the address.
    Free(Memory),
    /// It only makes a node.
    AddNode,
    Graph(GraphCall),
    UploadGraph,
    BeginCapture,
    EndCapture,
    /// It may make or destroy a context, a stream or a module, and is followed only so that no session ends in it.
    Lifecycle,
}

#[derive(Clone, Copy, Debug)]
pub struct Route {
    /// The index in [`APIS`].
    pub api: u16,
    pub kind: Kind,
    pub role: Role,
    /// Whether it launches an executable graph. A launch on several GPUs has the same kind.
    pub is_replay: bool,
}

impl Role {
    /// Whether it must not meet a change of CUPTI's kinds, or an engine at work.
    #[inline(always)]
    pub fn submits_work(self) -> bool {
        matches!(self, Self::Work | Self::Copy { .. } | Self::BeginCapture)
    }

    /// Whether it is reported as a call, and so needs a weight.
    #[inline(always)]
    pub fn is_reported(self) -> bool {
        !matches!(
            self,
            Self::AddNode
                | Self::Graph(_)
                | Self::UploadGraph
                | Self::BeginCapture
                | Self::EndCapture
                | Self::Lifecycle
        )
    }
}

static ROUTES: OnceLock<Vec<Option<Route>>> = OnceLock::new();

/// Builds the table, so that no callback has to.
pub fn prepare() {
    ROUTES.get_or_init(|| {
        let mut routes = Vec::new();
        for &(symbol, id) in &[DRIVER_CALLBACKS, CAPTURE_CALLBACKS, LIFECYCLE_CALLBACKS].concat() {
            let api = api::index_of(symbol).unwrap_or(UNNAMED);
            let role = match api {
                UNNAMED if symbol.starts_with("cuStreamBegin") => Role::BeginCapture,
                UNNAMED if symbol.starts_with("cuStreamEnd") => Role::EndCapture,
                UNNAMED if symbol.starts_with("cuGraphUpload") => Role::UploadGraph,
                UNNAMED => Role::Lifecycle,
                _ => role(APIS[usize::from(api)]),
            };
            let kind = APIS[usize::from(api)].kind;
            routes.resize(routes.len().max(id as usize + 1), None);
            routes[id as usize] = Some(Route {
                api,
                kind,
                role,
                is_replay: symbol.starts_with("cuGraphLaunch"),
            });
        }
        routes
    });
}

#[inline(always)]
pub fn route(id: u32) -> Option<&'static Route> {
    ROUTES.get()?.get(id as usize)?.as_ref()
}

fn role(api: api::Api) -> Role {
    match (api.kind, api.name) {
        (Kind::Copy, name) => copy_role(name.trim_start_matches("cuMemcpy")),
        (Kind::Wait, _) => Role::Wait,
        (_, "cuMemAllocPitch") => Role::AllocPitch,
        (_, "cuMemAllocManaged") => Role::Alloc(Memory::Managed),
        (_, "cuMemAllocHost" | "cuMemHostAlloc") => Role::Alloc(Memory::Pinned),
        (Kind::Alloc, _) => Role::Alloc(Memory::Device),
        (_, "cuMemFreeHost") => Role::Free(Memory::Pinned),
        (Kind::Free, _) => Role::Free(Memory::Device),
        (Kind::NodeCreated, _) => Role::AddNode,
        (_, "cuGraphExecUpdate") => Role::Graph(GraphCall::Update),
        (_, "cuGraphExecChildGraphNodeSetParams") => Role::Graph(GraphCall::SetChild),
        (_, "cuGraphExecNodeSetParams") => Role::Graph(GraphCall::SetNode),
        (_, "cuGraphExecDestroy") => Role::Graph(GraphCall::DestroyExec),
        (_, name) if name.contains("Instantiate") => Role::Graph(GraphCall::Instantiate),
        (Kind::NodeCloned, _) => Role::Graph(GraphCall::Other),
        _ => Role::Work,
    }
}

fn copy_role(variant: &str) -> Role {
    let shape = variant.trim_end_matches("Async");
    let is_linear = matches!(shape, "" | "HtoD" | "DtoH" | "DtoD" | "WithAttributes");
    let stays_on_gpus = matches!(shape, "DtoD" | "DtoA" | "AtoD" | "AtoA" | "Peer" | "3DPeer");
    let blocks = match (stays_on_gpus, shape == variant, is_linear) {
        (false, true, _) => Blocks::Always,
        (false, false, true) => Blocks::OnPageable,
        _ => Blocks::Never,
    };
    Role::Copy { blocks, is_linear }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn callbacks_and_apis_cover_each_other() {
        prepare();
        let api_of = |&(symbol, id): &(&str, u32)| route(id).expect(symbol).api;
        let mut followed: Vec<u16> = DRIVER_CALLBACKS.iter().map(api_of).collect();
        followed.sort_unstable();
        followed.dedup();
        assert_eq!(followed, (1..APIS.len() as u16).collect::<Vec<_>>());
    }

    #[test]
    fn copies_block_as_the_driver_does() {
        for (variant, blocks, is_linear) in [
            ("", Blocks::Always, true),
            ("2D", Blocks::Always, false),
            ("DtoD", Blocks::Never, true),
            ("DtoHAsync", Blocks::OnPageable, true),
            ("PeerAsync", Blocks::Never, false),
            ("BatchAsync", Blocks::Never, false),
            ("WithAttributesAsync", Blocks::OnPageable, true),
        ] {
            assert_eq!(
                copy_role(variant),
                Role::Copy { blocks, is_linear },
                "{variant}"
            );
        }
    }
}
