//! Which frames of a stack are shown.

use std::str::FromStr;

use gpufl_store::{Frame, FrameKind, Stack};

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
