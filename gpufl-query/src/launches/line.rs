//! Reduces a launch's stack to what stays the same from one step to the next.

use std::hash::{BuildHasher, Hash};

use foldhash::fast::FixedState;
use gpufl_store::{Frame, FrameKind, joins};

use super::activity::Activity;
use crate::frames::{innermost_module, is_backward};

/// Below these, the frames change when a function is compiled again.
const COMPILED_PATHS: [&str; 3] = ["torch/_functorch/", "torch/_inductor/", "/torchinductor_"];
/// A user's own optimizer is this near to the frame in which PyTorch wraps its `step`.
const OPTIMIZER_DEPTH: usize = 3;
/// Parts of the names of functions that generate tokens, in lower case.
const GENERATING: [&str; 3] = ["generate", "prefill", "decode"];
/// Parts of the names of optimizers' kernels, in lower case.
const OPTIMIZER_KERNELS: [&str; 4] = ["adam", "sgd", "lamb_", "optimizer"];

/// What a call asks of the GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Kind {
    /// A kernel, a memset, or a copy that stays on GPUs.
    Kernel,
    Graph,
    /// A copy to or from the host.
    HostCopy,
    Wait,
}

/// The part of a step that a call belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Role {
    Forward,
    Backward,
    Optimizer,
    Other,
}

/// A path through the program to a call. Its kernels may change with the shapes of their inputs.
#[derive(Debug)]
pub struct Line {
    /// The Python frames, or the native ones where there are none.
    pub frames: Vec<Frame>,
    pub is_python: bool,
    pub kind: Kind,
    pub role: Role,
    /// How many of the frames lead up to its pass or its optimizer. All of them, without either.
    pub outside_model: usize,
    pub activity: Option<Activity>,
    /// Whether its kernel, or a function above the model, is named for generating tokens.
    pub generates: bool,
    /// The same for equal lines.
    pub key: u64,
}

/// What tells a call from the others on its line.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub key: u64,
    /// A hash of its innermost module, in a forward pass whose stacks name it.
    pub module: Option<u64>,
}

fn hash(value: impl Hash) -> u64 {
    FixedState::default().hash_one(value)
}

fn is_marker(frame: &Frame, name: &str) -> bool {
    frame.kind == FrameKind::Marker && &*frame.function == name
}

fn is_in(frame: &Frame, path: &str) -> bool {
    (frame.file.as_deref()).is_some_and(|file| file.contains(path))
}

/// A function's name without its class.
fn method(frame: &Frame) -> &str {
    frame.function.rsplit('.').next().unwrap_or_default()
}

/// A closure runs the whole step under the optimizer. So a call must be near to PyTorch's own frames, or
/// in the file of the `step` that they wrap.
fn is_in_optimizer(frames: &[Frame]) -> bool {
    let Some(at) = frames.iter().rposition(|it| is_in(it, "torch/optim/")) else {
        return false;
    };
    let mut own = (frames[at + 1..].iter()).filter(|it| !is_in(it, "torch/utils/_contextlib.py"));
    let step = own.next().filter(|it| method(it) == "step");
    frames.len() - at <= OPTIMIZER_DEPTH
        || step.is_some_and(|step| own.all(|it| it.file == step.file))
}

/// Where the outermost module begins. A module that calls `generate` holds whole steps, so it does
/// not count.
fn model_start(frames: &[Frame]) -> Option<usize> {
    let name = |at: &usize| method(&frames[*at]);
    let from = (0..frames.len()).rfind(|at| name(at) == "generate");
    (from.unwrap_or(0)..frames.len()).find(|at| match name(at) {
        "_call_impl" | "_wrapped_call_impl" => at + 1 < frames.len(),
        name => name == "forward",
    })
}

/// The frames of the call itself. Modules, a gradient's forward frames and a graph's capture are
/// added to them in only some recordings, and lines must not depend on that. The interpreter's own
/// frames change as it specializes code, and between the first turns of a `sum`.
fn own_frames(stack: &[Frame]) -> Vec<&Frame> {
    let (mut own, mut backward) = (Vec::new(), None);
    for frame in stack
        .iter()
        .take_while(|frame| !is_marker(frame, joins::GRAPH))
    {
        if is_marker(frame, joins::GRADIENT) {
            own.truncate(backward.take().unwrap_or(own.len()));
        } else if !matches!(frame.kind, FrameKind::Module | FrameKind::Interpreter) {
            own.push(frame);
            backward = is_marker(frame, joins::BACKWARD)
                .then_some(own.len())
                .or(backward);
        }
    }
    own
}

impl Line {
    /// The line of a call, and the call itself.
    pub fn of(stack: &[Frame], operation: &str, kind: Kind) -> (Self, Call) {
        let is_graph = stack.iter().any(|frame| is_marker(frame, joins::GRAPH));
        let kind = if is_graph { Kind::Graph } else { kind };
        let own = Vec::from_iter(own_frames(stack).into_iter().cloned());
        let is_python = own.iter().any(|frame| frame.kind == FrameKind::Python);
        let frames = own.iter();
        let frames = frames.filter(|frame| !is_python || frame.kind == FrameKind::Python);
        let frames =
            frames.take_while(|frame| !COMPILED_PATHS.iter().any(|path| is_in(frame, path)));
        let frames = Vec::from_iter(frames.cloned());

        let model = model_start(&frames);
        // A Hadamard transform is no Adam.
        let name = operation.to_lowercase().replace("hadamard", "");
        let role = if is_backward(&own) {
            Role::Backward
        } else if model.is_some() {
            Role::Forward
        } else if is_in_optimizer(&frames)
            || !is_graph && OPTIMIZER_KERNELS.iter().any(|part| name.contains(part))
        {
            Role::Optimizer
        } else {
            Role::Other
        };
        let activity = Activity::of(&own);
        let entry = match role {
            Role::Backward => {
                let caller = own
                    .iter()
                    .take_while(|frame| !is_marker(frame, joins::BACKWARD));
                Some(
                    caller
                        .filter(|frame| !is_python || frame.kind == FrameKind::Python)
                        .count(),
                )
            }
            Role::Optimizer => frames.iter().position(|frame| is_in(frame, "torch/optim/")),
            _ => model,
        };
        let outside_model = entry.unwrap_or(usize::MAX).min(frames.len());
        let callers = frames[..outside_model].iter();
        let mut callers = callers.map(|frame| method(frame).to_lowercase());
        // Kernels also generate random numbers and decode images.
        let generates = role == Role::Other && !is_graph && name.contains("prefill")
            || callers.any(|caller| GENERATING.iter().any(|part| caller.contains(part)));
        let module = innermost_module(stack).filter(|_| role == Role::Forward && !is_graph);
        let module = module.map(|frame| hash(&frame.function));
        let line = Self {
            generates,
            key: hash((&frames, kind, role, activity, generates)),
            outside_model,
            activity,
            frames,
            is_python,
            kind,
            role,
        };
        // The kernels of a graph start in any order, so the first does not identify it.
        let operation = (!is_graph).then_some(operation);
        // Equal layers differ only in their module. With it, a call comes once in each pass.
        let key = hash((own, module, operation));
        (line, Call { key, module })
    }

    /// The frames that called its pass or its optimizer.
    pub fn callers(&self) -> &[Frame] {
        &self.frames[..self.outside_model]
    }

    /// The frames up to the outermost `forward`, if that has called another.
    pub fn submodule_callers(&self) -> Option<&[Frame]> {
        let places = self.outside_model..self.frames.len();
        let mut forwards = places.filter(|at| method(&self.frames[*at]) == "forward");
        let outermost = forwards.next()?;
        forwards.next().map(|_| &self.frames[..=outermost])
    }

    /// Whether it can be a part of every step. Tuning and loading weights are loops too.
    pub fn is_step_work(&self) -> bool {
        use Activity::*;
        !matches!(
            self.activity,
            Some(Compiling | Importing | Initializing | Checkpointing)
        )
    }
}
