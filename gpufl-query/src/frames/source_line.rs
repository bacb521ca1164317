//! Picks from a stack the one line that its user would change.

use std::fmt;
use std::sync::Arc;

use gpufl_store::{Frame, FrameKind};
use serde::Serialize;

use super::labels::{located, short_path};
use super::meaning::{is_informative, is_runtime, without_offset};
use super::user_code::{is_generated, is_user_code};
use crate::kernel_name::bare_function;

/// Followed by a capital, these begin the functions of CUDA and its libraries.
const API_PREFIXES: &[&str] = &[
    "cu", "cuda", "__cuda", "cublas", "cudnn", "cufft", "curand", "cusolver", "cusparse", "nccl",
];
/// Part of the names of nvcc's launchers.
const DEVICE_STUB: &str = "__device_stub_";

/// A place in the program.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
pub struct SourceLine {
    /// The function, or the marker that says why there is no stack.
    pub function: Arc<str>,
    /// The path of its source file.
    pub file: Option<Arc<str>>,
    /// The line in that file.
    pub line: Option<u32>,
}

impl SourceLine {
    /// The deepest Python frame of the user's, else the deepest that was not generated, else the
    /// deepest native frame outside CUDA that means something, else the marker that says why there is
    /// no stack.
    pub fn of(frames: &[Frame]) -> Self {
        let mut python = frames
            .iter()
            .filter(|frame| frame.kind == FrameKind::Python);
        // After `[graph]` comes the capture's stack, which is nearer to the kernel than the replay's.
        let mut segments = frames.rsplit(|frame| frame.kind == FrameKind::Marker);
        let chosen = (python.clone().rfind(|frame| is_user_code(frame, frames)))
            .or_else(|| python.rfind(|frame| !is_generated(frame, frames)))
            .cloned()
            .or_else(|| segments.find_map(|part| native_caller(part, frames)))
            .or_else(|| frames.first().cloned());
        match chosen {
            Some(frame) => Self::at(&frame),
            None => Self {
                function: "[no stack]".into(),
                file: None,
                line: None,
            },
        }
    }

    /// The place of one frame.
    pub fn at(frame: &Frame) -> Self {
        let function = match frame.kind {
            FrameKind::Native => bare_function(&frame.function).into(),
            _ => frame.function.clone(),
        };
        Self {
            function,
            file: frame.file.clone(),
            line: frame.line,
        }
    }

    /// With the whole path.
    pub fn full(&self) -> String {
        located(&self.function, self.file.as_deref(), self.line)
    }

    /// Without its line, directory and offset, which an edit or a rebuild would change.
    pub fn function_only(&self) -> String {
        let function = self.function.split("+0x").next().unwrap_or_default();
        located(function, self.file.as_deref().map(short_path), None)
    }
}

impl fmt::Display for SourceLine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&located(
            &self.function,
            self.file.as_deref().map(short_path),
            self.line,
        ))
    }
}

/// Whether a function is one of CUDA or its libraries.
pub fn is_api(function: &str) -> bool {
    let name = bare_function(function);
    let name = name.rsplit(' ').next().unwrap_or_default();
    let follows = |prefix: &&str| {
        name.strip_prefix(prefix)
            .is_some_and(|rest| rest.starts_with(char::is_uppercase))
    };
    API_PREFIXES.iter().any(follows) || name.starts_with("libcudart") || name.contains(DEVICE_STUB)
}

/// Whether `caller` is the host function that nvcc generates for a kernel. It has the kernel's name
/// and line, so it would pass for the user's code. A tail call can remove that frame, so the names
/// are compared.
fn is_generated_wrapper(caller: &Frame, launcher: &Frame) -> bool {
    let (caller, launcher) = (
        bare_function(&caller.function),
        bare_function(&launcher.function),
    );
    let name = caller.rsplit("::").next().unwrap_or_default();
    launcher.split_once(DEVICE_STUB).is_some_and(|(_, kernel)| {
        kernel == name || kernel.contains(&format!("{}{name}", name.len()))
    })
}

/// The frame to name for `frames`, which are a part of `stack`.
fn native_caller(frames: &[Frame], stack: &[Frame]) -> Option<Frame> {
    let mut end = frames
        .iter()
        .position(|frame| is_api(&frame.function))
        .unwrap_or(frames.len());
    if end > 1
        && frames
            .get(end)
            .is_some_and(|api| is_generated_wrapper(&frames[end - 1], api))
    {
        end -= 1;
    }
    let callers = &frames[..end];
    let mut own = callers.iter().filter(|frame| !is_runtime(frame));
    // An interpreter that was built with debug information has source files too.
    let is_users = |frame: &&Frame| frame.kind == FrameKind::Native && is_user_code(frame, frames);
    let named = (own.clone().rfind(is_users))
        .or_else(|| own.clone().rfind(|frame| is_informative(frame, stack)));
    let frame = named.or_else(|| own.next_back()).or(callers.last())?;
    // An offset tells the calls of a stripped program apart. A sample's is only where it fell.
    let is_call = end < frames.len();
    Some(if is_call {
        frame.clone()
    } else {
        without_offset(frame)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The source line of frames written as `function` or `function@file`, each at its own depth.
    fn pick(frames: &[&str]) -> String {
        let frame = |(depth, text): (usize, &&str)| {
            let (function, file) = text
                .split_once('@')
                .map_or((*text, None), |(a, b)| (a, Some(b)));
            let kind = match file {
                Some(file) if file.ends_with(".py") || file.starts_with('<') => FrameKind::Python,
                _ if function.starts_with('[') => FrameKind::Marker,
                _ if function.to_lowercase().starts_with("py") => FrameKind::Interpreter,
                _ => FrameKind::Native,
            };
            let is_libc = function.starts_with("libc.") || ["free", "ioctl"].contains(&function);
            Frame {
                module: is_libc.then(|| "libc.so.6".into()),
                file: file.map(Arc::from),
                line: Some(depth as u32),
                ..Frame::new(kind, function)
            }
        };
        SourceLine::of(&frames.iter().enumerate().map(frame).collect::<Vec<_>>()).to_string()
    }

    #[test]
    fn python_lines_outside_packages_come_first() {
        let linear = "linear@/v/lib/python3.12/site-packages/torch/nn/linear.py";
        assert_eq!(
            pick(&["main@/a/train.py", "f@/a/net.py", linear, "at::mm"]),
            "f (net.py:1)"
        );
        assert_eq!(
            pick(&[linear, "at::mm", "cuLaunchKernel"]),
            "linear (torch/nn/linear.py:0)"
        );
    }

    #[test]
    fn generated_code_is_never_the_users() {
        let run = "run@/v/site-packages/torch/_inductor/runtime/triton_heuristics.py";
        for generated in [
            "launcher@<string>",
            "anything@<string>",
            "forward@<eval_with_key>.3",
            "call@/tmp/torchinductor_me/ab/x.py",
            "call@/cache/5k/c5kq3xw7yfmz2hbn6rjd4tlvo2aepsgu7ic5kq3xw7yfmz2hbn6r.py",
        ] {
            assert_eq!(pick(&["f@/a/net.py", run, generated]), "f (net.py:0)");
            assert!(pick(&[run, generated]).starts_with("run "), "{generated}");
        }
        let spawn = "spawn_main@/usr/lib/python3.12/multiprocessing/spawn.py";
        assert!(pick(&["<module>@<string>", spawn, run]).starts_with("run "));
    }

    #[test]
    fn commands_and_notebooks_have_lines() {
        let call = "_call_impl@/v/site-packages/torch/nn/modules/module.py";
        let (command, launcher) = ("<module>@<string>", "launcher@<string>");
        assert_eq!(
            pick(&[command, call, "forward@<string>", call, launcher]),
            "forward (<string>:2)"
        );
        let thread = "_bootstrap@/usr/lib/python3.12/threading.py";
        assert_eq!(pick(&[thread, "work@<string>", call]), "work (<string>:1)");
        for cell in [
            "<stdin>",
            "<python-input-3>",
            "<ipython-input-7-9f1c>",
            "/tmp/ipykernel_41/2893.py",
        ] {
            assert!(pick(&[call, &format!("f@{cell}"), call, launcher]).starts_with("f "));
        }
    }

    #[test]
    fn an_address_gives_way_to_the_nearest_frame_that_means_something() {
        let (libc, unnamed) = ("libc.so.6+0x2a1ca", "python3.12+0x21cb5d");
        let exit = [libc, "Py_RunMain", "Py_FinalizeEx", unnamed];
        for leaf in [unnamed, "PyObject_Free", "pymalloc@obmalloc.c", "free"] {
            assert_eq!(pick(&[&exit[..], &[leaf]].concat()), "Py_FinalizeEx");
        }
        assert_eq!(
            pick(&[libc, "decode", "libz.so+0x10", "std::sort"]),
            "decode"
        );
        let driver = [libc, "libcuda.so.1+0x10", "libcuda.so.1+0x20", "ioctl"];
        assert_eq!(pick(&driver), "libcuda.so.1");
        assert_eq!(pick(&[libc, libc]), "libc.so.6");
        assert_eq!(pick(&[libc, "run", "app+0x10", "cuLaunchKernel"]), "run");
        assert_eq!(pick(&[libc, "app+0x10", "cuLaunchKernel"]), "app+0x10");
    }

    #[test]
    fn a_sample_keeps_its_line_in_a_view() {
        let unnamed = Frame {
            module: Some("libz.so.1".into()),
            ..Frame::new(FrameKind::Native, "libz.so.1+0x10")
        };
        let stack = gpufl_store::Stack::new([Frame::new(FrameKind::Native, "decode"), unnamed]);
        let shown = crate::View::Default.apply_to_sampled(&stack);
        assert_eq!(SourceLine::of(shown.frames()).to_string(), "decode");
    }

    #[test]
    fn native_code_is_named_where_it_calls_cuda() {
        let launch = [
            "main@a.cu",
            "run(int)@a.cu",
            "saxpy(float*)@a.cu",
            "__device_stub__Z5saxpy",
            "cuLaunchKernel",
        ];
        assert_eq!(pick(&launch), "run (a.cu:1)");
        assert_eq!(pick(&[launch[0], launch[1], launch[3]]), "run (a.cu:1)");
        assert_eq!(
            pick(&["main", "cut", "cudaMemcpy", "app+0x10", "cuMemcpyHtoD"]),
            "cut"
        );
        assert_eq!(
            pick(&[
                "replay",
                "cuGraphLaunch",
                "[graph]",
                "build",
                "cuLaunchKernel"
            ]),
            "build"
        );
        assert_eq!(
            pick(&["replay", "cuGraphLaunch", "[graph]", "[capture not seen]"]),
            "replay"
        );
        assert_eq!(pick(&["[stack lost]", "cuLaunchKernel"]), "[stack lost]");
    }
}
