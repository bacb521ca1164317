//! Which frames of a stack are shown.

use std::str::FromStr;

use gpufl_store::{Frame, FrameKind, Stack};

use super::meaning::{is_informative, unnamed_library, without_offset};

/// Which frames of a stack to show. Markers always stay.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum View {
    /// Python and native frames, without the interpreter's own.
    #[default]
    Default,
    /// Python frames.
    Python,
    /// Native frames, without the interpreter's own.
    Native,
    /// Everything.
    All,
}

impl View {
    fn shows(self, frame: &Frame) -> bool {
        match frame.kind {
            FrameKind::Marker | FrameKind::Device => true,
            FrameKind::Python | FrameKind::Module => self != Self::Native,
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

    /// Like [`Self::apply`], for time that CPU samples explain. A sample can fall on any address, so
    /// each run of frames without symbols becomes its library. One that finds no Python code running
    /// keeps the interpreter's frames that say why.
    pub fn apply_to_sampled(self, stack: &Stack) -> Stack {
        if self == Self::All {
            return stack.clone();
        }
        let all = stack.frames();
        let explains =
            |frame: &Frame| frame.kind == FrameKind::Interpreter && is_informative(frame, all);
        let mut shown = Vec::from_iter(all.iter().filter(|it| self.shows(it) || explains(it)));
        shown.dedup_by(|a, b| unnamed_library(a).is_some_and(|it| unnamed_library(b) == Some(it)));
        Stack::new(Vec::from_iter(shown.into_iter().map(without_offset)))
    }
}

impl FromStr for View {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "default" => Ok(Self::Default),
            "python" => Ok(Self::Python),
            "native" => Ok(Self::Native),
            "all" => Ok(Self::All),
            _ => Err("expected default, python, native or all"),
        }
    }
}

/// Stands in for a stack whose file is damaged or missing.
pub fn not_stored() -> Stack {
    Stack::new([Frame::new(FrameKind::Marker, "[stack not stored]")])
}
