//! How stacks are shown: which frames, under what names, and which line is the user's.

mod source_line;

use gpufl_store::{Frame, FrameKind, Stack};

pub use self::source_line::SourceLine;
use crate::words::kernel_name::{bare_function, shorten};

/// Which frames of a stack to show. Markers always stay.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum View {
    /// Python and native frames, without the interpreter's own
    #[default]
    Default,
    /// Python frames
    Python,
    /// Native frames, without the interpreter's own
    Native,
    /// Everything
    All,
}

impl View {
    pub(crate) fn shows(self, frame: &Frame) -> bool {
        match frame.kind {
            FrameKind::Marker | FrameKind::Device => true,
            FrameKind::Python => self != Self::Native,
            FrameKind::Native => self != Self::Python,
            FrameKind::Interpreter => self == Self::All,
        }
    }

    /// `stack` with only the frames that this view shows.
    pub fn apply(self, stack: &Stack) -> Stack {
        Stack::new(
            stack
                .frames()
                .iter()
                .filter(|frame| self.shows(frame))
                .cloned()
                .collect::<Vec<_>>(),
        )
    }
}

/// Whether a stack goes on into the GPU. It then holds its kernel, which must not follow it again.
pub fn ends_on_device(frames: &[Frame]) -> bool {
    frames
        .last()
        .is_some_and(|frame| frame.kind == FrameKind::Device)
}

/// A frame in full: a native function's name, or `qualname (file:line)`.
pub fn label(frame: &Frame) -> String {
    let file = frame
        .file
        .as_deref()
        .filter(|_| matches!(frame.kind, FrameKind::Python | FrameKind::Device));
    located(&frame.function, file, frame.line)
}

/// A frame for reading, without template arguments, parameters and the start of its path.
pub fn short_label(frame: &Frame) -> String {
    match frame.kind {
        FrameKind::Python => located(
            &frame.function,
            frame.file.as_deref().map(short_path),
            frame.line,
        ),
        FrameKind::Device => located(
            &shorten(&frame.function),
            frame.file.as_deref().map(short_path),
            frame.line,
        ),
        FrameKind::Marker => frame.function.to_string(),
        FrameKind::Native | FrameKind::Interpreter => bare_function(&frame.function),
    }
}

/// A frame without what an edit or a rebuild shifts: its line, its directory and its offset.
pub fn function_label(frame: &Frame) -> String {
    match frame.function.split_once("+0x") {
        Some((library, _)) => library.into(),
        None => short_label(&Frame {
            line: None,
            ..frame.clone()
        }),
    }
}

fn located(function: &str, file: Option<&str>, line: Option<u32>) -> String {
    match (file, line) {
        (Some(file), Some(line)) => format!("{function} ({file}:{line})"),
        (Some(file), None) => format!("{function} ({file})"),
        (None, _) => function.into(),
    }
}

/// A package's file from the package down, and any other by its name alone.
fn short_path(path: &str) -> &str {
    match path.rsplit_once("-packages/") {
        Some((_, in_package)) => in_package,
        None => path.rsplit('/').next().unwrap_or(path),
    }
}

/// Stands in for a stack whose file is damaged or missing.
pub fn not_stored() -> Stack {
    Stack::new([Frame::new(FrameKind::Marker, "[stack not stored]")])
}

/// Whether a reader finds their way by this frame: it is a marker, or their own code.
pub fn is_landmark(frame: &Frame) -> bool {
    frame.kind == FrameKind::Marker || source_line::is_users(frame)
}
