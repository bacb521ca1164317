//! Tells the frames that mean something to a user from bare addresses and plumbing.

use gpufl_store::{Frame, FrameKind};

use super::user_code::{is_generated, is_user_code};

/// Files and functions that every call passes through.
const PLUMBING_FILES: &[&str] = &[
    "torch/nn/modules/module.py",
    "torch/nn/modules/container.py",
    "torch/utils/_contextlib.py",
    "torch/utils/_device.py",
    "torch/_ops.py",
    "torch/_tensor.py",
    "torch/autograd/__init__.py",
    "torch/autograd/graph.py",
];
const PLUMBING_PREFIXES: &[&str] = &[
    "c10::",
    "absl::",
    "tsl::",
    "at::_ops::",
    "torch::autograd::",
    "pybind11::",
    "std::",
    "_",
    "operator ",
];
/// How the names of the C and C++ runtimes' libraries begin.
const RUNTIME_LIBRARIES: &[&str] = &[
    "libc.so",
    "libc-",
    "libm.so",
    "libpthread",
    "libstdc++",
    "libgcc_s",
    "ld-",
];

/// Whether a frame of `stack` says what the program was doing.
pub fn is_informative(frame: &Frame, stack: &[Frame]) -> bool {
    match frame.kind {
        FrameKind::Python => {
            let file = frame.file.as_deref().unwrap_or_default();
            // A library's closures are nearly all decorators.
            let is_wrapper = frame.function.contains(".<locals>.");
            is_user_code(frame, stack)
                || !is_wrapper
                    && !is_generated(frame, stack)
                    && !PLUMBING_FILES.iter().any(|name| file.ends_with(name))
        }
        FrameKind::Native => {
            unnamed_library(frame).is_none()
                && !PLUMBING_PREFIXES
                    .iter()
                    .any(|it| frame.function.starts_with(it))
        }
        // With no Python code running, the interpreter starts or ends, as in `Py_FinalizeEx`.
        FrameKind::Interpreter => {
            frame.function.starts_with("Py_")
                && !stack.iter().any(|it| it.kind == FrameKind::Python)
        }
        FrameKind::Module | FrameKind::Marker | FrameKind::Device => false,
    }
}

/// The library of a frame that has no symbol. It is named `library+0xoffset`, until a view drops the offset.
pub fn unnamed_library(frame: &Frame) -> Option<&str> {
    let name = &*frame.function;
    let is_library = frame.module.as_deref() == Some(name) && name.contains(".so");
    (name.split_once("+0x").map(|it| it.0)).or(is_library.then_some(name))
}

/// Whether a frame is in the C or C++ runtime, which is at both ends of most stacks.
pub fn is_runtime(frame: &Frame) -> bool {
    let library = frame.module.as_deref().unwrap_or_default();
    RUNTIME_LIBRARIES.iter().any(|it| library.starts_with(it))
}

/// `frame`, named for its library if it has no symbol.
pub fn without_offset(frame: &Frame) -> Frame {
    Frame {
        function: unnamed_library(frame).map_or_else(|| frame.function.clone(), Into::into),
        ..frame.clone()
    }
}
