//! The parts of a stack that was joined from several.

use std::sync::Arc;

use gpufl_store::{Frame, FrameKind, joins};

/// A stack up to its call into CUDA, without the model's lines that a compiler added after that.
pub fn without_compiled(frames: &[Frame]) -> &[Frame] {
    let marker = frames.iter().rposition(|it| it.kind == FrameKind::Marker);
    match marker {
        Some(at) if &*frames[at].function == joins::COMPILED => &frames[..at],
        _ => frames,
    }
}

/// A graph's replay without its capture, which was long before.
pub fn without_capture(frames: &[Frame]) -> &[Frame] {
    let graph = frames.iter().position(|it| &*it.function == joins::GRAPH);
    &frames[..graph.unwrap_or(frames.len())]
}

/// The function of CUDA that a stack called. For a graph's work, that is its launch.
pub fn driver_function(frames: &[Frame]) -> Option<Arc<str>> {
    let leaf = without_compiled(without_capture(frames)).last()?;
    Some(leaf.function.clone())
}

/// Whether a stack is in PyTorch's backward pass. One whose caller is not known has no marker, and only
/// the engine's frames show it.
pub fn is_backward<'a>(frames: impl IntoIterator<Item = &'a Frame>) -> bool {
    frames.into_iter().any(|frame| {
        &*frame.function == joins::BACKWARD
            || frame.function.starts_with("torch::autograd::Engine::")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_driver_function_is_the_last_before_what_was_joined_on() {
        let frame = |name: &str| match name.starts_with('[') {
            true => Frame::new(FrameKind::Marker, name),
            false => Frame::new(FrameKind::Native, name),
        };
        for (stack, called) in [
            ("step;[backward];cuLaunchKernel", "cuLaunchKernel"),
            ("cuLaunchKernel;[compiled];forward", "cuLaunchKernel"),
            (
                "cuGraphLaunch;[graph];cuLaunchKernel;[compiled];forward",
                "cuGraphLaunch",
            ),
        ] {
            let frames = Vec::from_iter(stack.split(';').map(frame));
            assert_eq!(driver_function(&frames).as_deref(), Some(called));
        }
    }

    #[test]
    fn the_marker_or_the_engine_shows_a_backward_pass() {
        let is = |kind, function| is_backward(&[Frame::new(kind, function)]);
        let native = |function| is(FrameKind::Native, function);
        assert!(is(FrameKind::Marker, joins::BACKWARD));
        assert!(native("torch::autograd::Engine::evaluate_function"));
        // A forward operator passes through autograd too, and anything may be called `backward`.
        assert!(!native("torch::autograd::VariableType::mm"));
        assert!(!native("cudnn::backend::Engine::finalize"));
        assert!(!is(FrameKind::Python, "backward"));
    }
}
