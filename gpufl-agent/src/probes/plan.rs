//! Where in a file each kind of probe goes.

use anyhow::ensure;
use gpufl_abi::call::Kind;
use gpufl_abi::control::{Control, SECTION};
use gpufl_abi::maps::{Cookie, Signature};
use gpufl_abi::{BATCH_PROBE, CALL_PROBE, PROVIDER, VERSION, api};
use gpufl_stacks::ObjectFile;
use usdt::attach::Site;

/// A file with more sites than this for one name is not what it claims to be.
const MAX_SITES: usize = 8;
const AUTOGRAD_EXECUTE: &str = "_ZN5torch8autograd6Engine7executeE";
const SUFFIXES: [&str; 6] = ["", "_ptsz", "_ptds", "_v2", "_v2_ptsz", "_v2_ptds"];
const LAUNCHES: [(&str, Signature); 4] = [
    ("cuLaunchKernel", Signature::Launch),
    ("cuLaunchCooperativeKernel", Signature::Launch),
    ("cuLaunchKernelEx", Signature::LaunchConfig),
    ("cuGraphLaunch", Signature::Opaque),
];
/// What tells whether a launch is only captured into a graph.
const CAPTURES: [(&str, Signature); 7] = [
    ("cuStreamBeginCapture", Signature::BeginCapture),
    ("cuStreamBeginCaptureToGraph", Signature::BeginCapture),
    ("cuStreamEndCapture", Signature::EndCapture),
    ("cuStreamDestroy", Signature::EndCapture),
    ("cuEventRecord", Signature::RecordEvent),
    ("cuEventRecordWithFlags", Signature::RecordEvent),
    ("cuStreamWaitEvent", Signature::WaitEvent),
];
const WAITS: [(&str, Signature); 6] = [
    ("cuStreamSynchronize", Signature::Opaque),
    ("cuEventSynchronize", Signature::Opaque),
    ("cuCtxSynchronize", Signature::Opaque),
    ("cuMemcpy", Signature::Opaque),
    ("cuMemcpyDtoH", Signature::Opaque),
    ("cuMemcpyHtoD", Signature::Opaque),
];
const GRAPH_UPDATES: [(&str, Signature); 3] = [
    ("cuGraphExecUpdate", Signature::Opaque),
    ("cuGraphExecChildGraphNodeSetParams", Signature::ChildParams),
    ("cuGraphExecNodeSetParams", Signature::NodeParams),
];

/// What a uprobe does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hook {
    ShimCall,
    SymbolEntry,
    WaitReturn,
    ShimBatch,
    OperatorEntry,
    LaunchReturn,
}

/// What a set of probes is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Purpose {
    Shim,
    /// libcuda's launches, for a process whose shim does not trace.
    Launches,
    /// libcuda's waits and the results of its launches, likewise. They need return probes.
    Waits,
    /// The wait that CUDA 13 added, for a process whose CUPTI is too old to know it.
    NewWaits,
    /// libcuda's updates of graphs, which a shim misses between its sessions.
    GraphUpdates,
    /// The callers of PyTorch's `backward`.
    Backward,
    /// Each block that PyTorch's allocator gives out or takes back.
    Blocks,
    /// That allocator's failures.
    OutOfMemory,
    /// The operands of PyTorch's matrix operators.
    Operators,
}

/// Probes to attach together, in order.
#[derive(Clone, Debug)]
pub struct Plan {
    pub purpose: Purpose,
    pub hooks: Vec<(Hook, Vec<Site>)>,
}

impl Plan {
    /// For a copy of the shim, under whatever name. It is `None` for any other file, and an error
    /// for a shim that this agent cannot follow.
    pub fn shim(object: &ObjectFile) -> anyhow::Result<Option<Self>> {
        let (Some(file), Some(_)) = (object.file(), object.section(".note.stapsdt")) else {
            return Ok(None);
        };
        let mut probes = usdt::probes_in_file(file).unwrap_or_default();
        probes.retain(|probe| probe.provider == PROVIDER);
        if probes.is_empty() {
            return Ok(None);
        }
        if let Some(section) = object.section(SECTION) {
            let mut control = Control::default();
            object.read_at(
                section.offset,
                &mut bytemuck::bytes_of_mut(&mut control)
                    [..std::mem::offset_of!(Control, settings)],
            )?;
            ensure!(
                control.version == VERSION,
                "it speaks version {}, and this agent version {VERSION}. Restart the job with the shim from `gpufl env`",
                control.version
            );
        }
        let site = |probe: &usdt::Probe| {
            let arguments = usdt::parse_arguments(&probe.arguments)?;
            let plain = arguments
                .iter()
                .enumerate()
                .all(|(position, argument)| argument.is_in_call_register(position));
            ensure!(
                plain,
                "this agent cannot read its probe's arguments, {:?}",
                probe.arguments
            );
            Ok(probe.site(0))
        };
        let sites = |name| {
            probes
                .iter()
                .filter(|probe| probe.name == name)
                .take(MAX_SITES)
                .map(site)
                .collect::<anyhow::Result<_>>()
        };
        // The shim starts when the batch probe is attached, so that one comes last.
        let hooks = vec![
            (Hook::ShimCall, sites(CALL_PROBE)?),
            (Hook::ShimBatch, sites(BATCH_PROBE)?),
        ];
        Ok(Some(Self {
            purpose: Purpose::Shim,
            hooks,
        }))
    }

    pub fn launches(libcuda: &ObjectFile) -> Self {
        let functions = [&CAPTURES[..], &LAUNCHES].concat();
        Self {
            purpose: Purpose::Launches,
            hooks: vec![(Hook::SymbolEntry, driver_sites(libcuda, &functions))],
        }
    }

    pub fn waits(libcuda: &ObjectFile) -> Self {
        let sites = driver_sites(libcuda, &WAITS);
        Self {
            purpose: Purpose::Waits,
            hooks: vec![
                (Hook::LaunchReturn, driver_sites(libcuda, &LAUNCHES)),
                (Hook::WaitReturn, sites.clone()),
                (Hook::SymbolEntry, sites),
            ],
        }
    }

    /// `cudaDeviceSynchronize` ends here from CUDA 13 on.
    pub fn new_waits(libcuda: &ObjectFile) -> Self {
        let offset = |name| libcuda.dynamic_symbol(name)?.offset;
        let new =
            offset("cuCtxSynchronize_v2").filter(|&it| Some(it) != offset("cuCtxSynchronize"));
        let mut plan = Self::waits(libcuda);
        for (_, sites) in &mut plan.hooks {
            sites.retain(|site| Some(site.offset) == new);
        }
        plan.purpose = Purpose::NewWaits;
        plan
    }

    pub fn graph_updates(libcuda: &ObjectFile) -> Self {
        Self {
            purpose: Purpose::GraphUpdates,
            hooks: vec![(Hook::SymbolEntry, driver_sites(libcuda, &GRAPH_UPDATES))],
        }
    }

    /// It has no return probe, which would break the C++ exceptions that pass through.
    pub fn backward(libtorch: &ObjectFile) -> Self {
        let cookie = Cookie {
            kind: Kind::Backward as u8,
            ..Cookie::default()
        };
        let offsets = libtorch
            .symbols_with_prefix(AUTOGRAD_EXECUTE)
            .into_iter()
            .filter_map(|symbol| symbol.offset);
        let sites = distinct(offsets.take(MAX_SITES).map(|offset| (offset, cookie)));
        Self {
            purpose: Purpose::Backward,
            hooks: vec![(Hook::SymbolEntry, sites)],
        }
    }
}

fn driver_sites(libcuda: &ObjectFile, functions: &[(&str, Signature)]) -> Vec<Site> {
    let variants = functions
        .iter()
        .flat_map(|function| SUFFIXES.map(|suffix| (function, suffix)));
    distinct(variants.filter_map(|(&(name, signature), suffix)| {
        let api = api::index_of(name);
        let kind = api.map_or(0, |api| match api::APIS[usize::from(api)].kind {
            Kind::Copy => Kind::Wait as u8,
            other => other as u8,
        });
        let offset = libcuda.dynamic_symbol(&format!("{name}{suffix}"))?.offset?;
        Some((
            offset,
            Cookie {
                api: api.unwrap_or(api::UNNAMED),
                kind,
                signature: signature as u8,
                per_thread: suffix.contains("_pt").into(),
            },
        ))
    }))
}

/// Two names for one function must not count its calls twice.
fn distinct(sites: impl Iterator<Item = (u64, Cookie)>) -> Vec<Site> {
    let mut sites: Vec<_> = sites
        .map(|(offset, cookie)| Site {
            offset,
            semaphore_offset: None,
            cookie: bytemuck::cast(cookie),
        })
        .collect();
    sites.sort_by_key(|site| site.offset);
    sites.dedup_by_key(|site| site.offset);
    sites
}
