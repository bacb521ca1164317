//! The names under which frames are shown.

use gpufl_store::{Frame, FrameKind};

use super::meaning::without_offset;
use crate::kernel_name::bare_function;

/// A frame in full: a native function's name, or `qualname (file:line)`.
pub fn label(frame: &Frame) -> String {
    let file = frame
        .file
        .as_deref()
        .filter(|_| matches!(frame.kind, FrameKind::Python | FrameKind::Device));
    located(&frame.function, file, frame.line)
}

/// A frame for reading, without template arguments, parameters and the start of its path. The
/// function of a device frame stays whole, since `ShortNames` names kernels.
pub fn short_label(frame: &Frame) -> String {
    match frame.kind {
        FrameKind::Python | FrameKind::Device => located(
            &frame.function,
            frame.file.as_deref().map(short_path),
            frame.line,
        ),
        FrameKind::Marker | FrameKind::Module => frame.function.to_string(),
        FrameKind::Native | FrameKind::Interpreter => bare_function(&frame.function),
    }
}

/// A frame without its line, directory and offset, which an edit or a rebuild would change.
pub fn function_label(frame: &Frame) -> String {
    short_label(&Frame {
        line: None,
        ..without_offset(frame)
    })
}

pub fn located(function: &str, file: Option<&str>, line: Option<u32>) -> String {
    match (file, line) {
        (Some(file), Some(line)) => format!("{function} ({file}:{line})"),
        (Some(file), None) => format!("{function} ({file})"),
        (None, _) => function.into(),
    }
}

/// The path below `site-packages` for an installed file, and the file name for any other.
pub fn short_path(path: &str) -> &str {
    match path.rsplit_once("-packages/") {
        Some((_, in_package)) => in_package,
        None => path.rsplit('/').next().unwrap_or(path),
    }
}

/// The innermost PyTorch module that was being called. Its path names those around it.
pub fn innermost_module(frames: &[Frame]) -> Option<&Frame> {
    frames.iter().rfind(|frame| frame.kind == FrameKind::Module)
}
