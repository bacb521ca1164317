//! Tells from a stack what a thread was doing, where that is not the model's own work.

use gpufl_store::{Frame, FrameKind};
use serde::Serialize;

/// Work that frameworks do around a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Activity {
    /// Tracing, compiling or tuning, or building a library's plan for a new shape.
    Compiling,
    /// Importing Python modules.
    Importing,
    /// Making, loading or moving weights.
    Initializing,
    /// Saving a checkpoint.
    Checkpointing,
    /// Starting or stopping a data loader's workers.
    StartingWorkers,
    /// Making a batch, or waiting for one.
    LoadingData,
    /// Python's garbage collector.
    CollectingGarbage,
    /// A server's loop that spins until its next request comes.
    AwaitingRequests,
}

use Activity::*;

/// A part of a Python file's path, and a part of a function's name. Compiled code runs through
/// `torch/_dynamo`, `torch/_inductor` and `triton` at every call, so a package alone says nothing.
const PYTHON: &[(&str, &str, Activity)] = &[
    ("torch/_dynamo/convert_frame.py", "", Compiling),
    ("torch/_dynamo/symbolic_convert.py", "", Compiling),
    ("torch/_inductor/compile_fx.py", "compile", Compiling),
    ("torch/_inductor/async_compile.py", "", Compiling),
    ("torch/_inductor/runtime/benchmarking.py", "", Compiling),
    ("torch/_inductor/runtime/", "precompile", Compiling),
    ("torch/_inductor/runtime/", "autotune_to_one", Compiling),
    ("torch/_inductor/runtime/", "coordinate_descent", Compiling),
    ("torch/_inductor/cudagraph_trees.py", "run_eager", Compiling),
    ("torch/_inductor/cudagraph_trees.py", "_record", Compiling),
    ("torch/_functorch/", "bw_compiler", Compiling),
    ("torch/utils/cpp_extension.py", "_jit_compile", Compiling),
    ("triton/compiler/", "compile", Compiling),
    ("triton/compiler/", "_init_handles", Compiling),
    ("triton/runtime/autotuner.py", "_bench", Compiling),
    ("jax/_src/compiler.py", "", Compiling),
    ("jax/_src/interpreters/", "trace_to_jaxpr", Compiling),
    ("jax/_src/interpreters/", "lower_", Compiling),
    ("<frozen importlib", "", Importing),
    ("torch/nn/init.py", "", Initializing),
    ("torch/nn/modules/module.py", "_apply", Initializing),
    (
        "torch/nn/modules/module.py",
        "load_state_dict",
        Initializing,
    ),
    ("torch/serialization.py", "load", Initializing),
    ("transformers/", "from_pretrained", Initializing),
    ("torch/serialization.py", "save", Checkpointing),
    ("torch/distributed/checkpoint/", "save", Checkpointing),
    ("safetensors/", "save", Checkpointing),
    ("orbax/checkpoint/", "save", Checkpointing),
    ("-packages/", "save_checkpoint", Checkpointing),
    ("-packages/", "save_pretrained", Checkpointing),
    (LOADER, "_get_iterator", StartingWorkers),
    (LOADER, "_shutdown_workers", StartingWorkers),
    (LOADER, "_next_data", LoadingData),
    ("/shm_broadcast.py", "acquire_read", AwaitingRequests),
    ("sglang/srt/managers/", "recv_requests", AwaitingRequests),
];
const LOADER: &str = "torch/utils/data/dataloader.py";

/// A part of the name of a native function, or of its library.
const NATIVE: &[(&str, Activity)] = &[
    ("libnvrtc", Compiling),
    ("nvrtcCompile", Compiling),
    ("libnvJitLink", Compiling),
    ("libnvidia-ptxjitcompiler", Compiling),
    ("libnvidia-nvvm", Compiling),
    ("libnvidia-gpucomp", Compiling),
    ("cudnnBackendFinalize", Compiling),
    ("cudnn::backend::Engine::finalize", Compiling),
    ("cudnnFind", Compiling),
    ("build_plans", Compiling),
    ("cudnn_frontend::time_sorted_plan", Compiling),
    ("xla::gpu::GpuCompiler", Compiling),
    ("Autotuner", Compiling),
    ("AlgorithmPicker", Compiling),
    ("gc_collect_main", CollectingGarbage),
];

impl Activity {
    /// What the outermost frame that is known says: a compiler imports, and an import may compile.
    pub(crate) fn of(frames: &[Frame]) -> Option<Self> {
        frames.iter().find_map(Self::of_frame)
    }

    fn of_frame(frame: &Frame) -> Option<Self> {
        if frame.kind == FrameKind::Python {
            let file = frame.file.as_deref()?;
            let is_known = |(path, function, _): &&(&str, &str, _)| {
                frame.function.contains(function) && file.contains(path)
            };
            return PYTHON.iter().find(is_known).map(|known| known.2);
        }
        let module = frame.module.as_deref().unwrap_or_default();
        let is_known =
            |(name, _): &&(&str, _)| frame.function.contains(name) || module.contains(name);
        let known = NATIVE.iter().find(is_known);
        known
            .filter(|_| frame.kind != FrameKind::Module)
            .map(|known| known.1)
    }

    /// What the thread was doing, to follow "was".
    pub fn phrase(self) -> &'static str {
        match self {
            Compiling => "compiling",
            Importing => "importing",
            Initializing => "setting up weights",
            Checkpointing => "saving a checkpoint",
            StartingWorkers => "restarting loader workers",
            LoadingData => "loading data",
            CollectingGarbage => "collecting garbage",
            AwaitingRequests => "waiting for a request",
        }
    }
}
