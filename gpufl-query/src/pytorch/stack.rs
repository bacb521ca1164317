//! Reads PyTorch's frames in a stack.

use gpufl_store::joins::GRADIENT;
use gpufl_store::{Frame, FrameKind};

/// Hooks and decorators come before a module's `forward`. A deeper one belongs to something else.
const MAX_FORWARD_DEPTH: usize = 7;

/// Whether the work went through PyTorch's libraries.
pub fn is_pytorch(frames: &[Frame]) -> bool {
    frames.iter().any(|frame| {
        let library = frame.module.as_deref().unwrap_or_default();
        frame.kind == FrameKind::Module
            || frame.function.starts_with("at::_ops::")
            || library.starts_with("libtorch")
    })
}

/// Whether a backward stack holds the frames of its forward operator.
pub fn has_forward(frames: &[Frame]) -> bool {
    frames.iter().any(|frame| &*frame.function == GRADIENT)
}

/// The paths of the modules that were being called, outermost first, each with its `forward`.
pub fn modules(frames: &[Frame]) -> impl Iterator<Item = (&Frame, Option<&Frame>)> {
    let is_module = |frame: &Frame| frame.kind == FrameKind::Module;
    let calls = frames.chunk_by(move |_, next| !is_module(next) && next.kind != FrameKind::Marker);
    calls.filter(move |call| is_module(&call[0])).map(|call| {
        let python = call.iter().filter(|frame| frame.kind == FrameKind::Python);
        let is_forward = |frame: &&Frame| frame.function.rsplit('.').next() == Some("forward");
        (&call[0], python.take(MAX_FORWARD_DEPTH).find(is_forward))
    })
}

/// Whether the module at `path` holds the one at `inner`, or is it.
fn holds(path: &str, inner: &str) -> bool {
    (inner.strip_prefix(path)).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

/// If a checkpoint runs modules again after `[gradient]`: the index of that marker, and the first of them.
fn recomputed(frames: &[Frame]) -> Option<(usize, &str)> {
    let gradient = frames.iter().rposition(|it| &*it.function == GRADIENT)?;
    Some((gradient, &modules(&frames[gradient..]).next()?.0.function))
}

/// As [`modules`], without those that only set off a checkpoint: the first gradient that needs its result
/// runs all of it again, whichever module that gradient is of.
pub fn owners(frames: &[Frame]) -> impl Iterator<Item = (&Frame, Option<&Frame>)> {
    let (at, inner) = recomputed(frames).unwrap_or_default();
    let around = modules(&frames[..at]).filter(move |(module, _)| holds(&module.function, inner));
    around.chain(modules(&frames[at..]))
}

/// Whether the work is under a checkpoint. A reentrant one's backward pass has no frames of the modules around it.
pub fn is_in_checkpoint(frames: &[Frame]) -> bool {
    let mut files = frames.iter().filter_map(|it| it.file.as_deref());
    files.any(|file| file.ends_with("torch/utils/checkpoint.py"))
}
