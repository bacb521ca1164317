//! Tells the user's own code from installed and generated code.

use gpufl_store::{Frame, FrameKind};

/// Parts of the paths of installed code.
const LIBRARY_PATHS: &[&str] = &[
    "/site-packages/",
    "/dist-packages/",
    "/lib/python3",
    "/lib64/python3",
    "/usr/include/",
    "/include/c++/",
    "/include/cuda",
    "/include/crt/",
    "/usr/local/cuda",
    "/rustc/",
    "/.cargo/",
    "sysdeps/",
    "/csu/",
    "/nptl/",
];
/// Parts of the paths of what Inductor, FX, vLLM, Triton, TensorFlow and nvcc generate.
const GENERATED_PATHS: &[&str] = &[
    "/torchinductor_",
    "fx_generated_",
    "/torch_compile_cache/",
    "/.triton/cache/",
    "/__autograph_generated_file",
    "/tmpxft_",
];
/// How prompts and notebooks name what was typed into them.
const TYPED_INPUT: &[&str] = &[
    "<stdin",
    "<console>",
    "<python-input-",
    "<ipython-input-",
    "<command-",
];
/// The file of `python -c`, and also of whatever a library passes to `exec`.
const STRING: &str = "<string>";
/// The functions that Inductor, Triton and `dataclasses` make with `exec`.
const EXEC_FUNCTIONS: &[&str] = &["launcher", "dynamic_func", "__create_fn__"];
/// Inductor names a file `c` and 51 digits of base 32.
const INDUCTOR_KEY_LENGTH: usize = 52;

/// Whether a frame of `stack` is from the user's own code, and not from installed or generated code.
pub fn is_user_code(frame: &Frame, stack: &[Frame]) -> bool {
    frame.file.as_deref().is_some_and(|file| {
        !LIBRARY_PATHS.iter().any(|part| file.contains(part)) && !is_generated(frame, stack)
    })
}

/// Whether a frame of `stack` is from code that nobody wrote, and so nobody can edit.
pub fn is_generated(frame: &Frame, stack: &[Frame]) -> bool {
    match frame.file.as_deref() {
        None => false,
        Some(STRING) => {
            let outer = frame.function.split('.').next().unwrap_or_default();
            EXEC_FUNCTIONS.contains(&outer) || !may_be_command(stack)
        }
        Some(file) if file.starts_with('<') => {
            !TYPED_INPUT.iter().any(|name| file.starts_with(name))
        }
        Some(file) => {
            GENERATED_PATHS.iter().any(|part| file.contains(part)) || is_inductor_file(file)
        }
    }
}

/// Whether the program may have been given to `python -c`. `multiprocessing` starts its workers that
/// way too, with a line of its own. The root of another thread does not say.
fn may_be_command(stack: &[Frame]) -> bool {
    let python = stack.iter().filter(|frame| frame.kind == FrameKind::Python);
    let mut files = python.filter_map(|frame| frame.file.as_deref());
    match files.next() {
        Some(STRING) => !files
            .next()
            .is_some_and(|file| file.ends_with("/spawn.py") || file.ends_with("/forkserver.py")),
        root => root.is_some_and(|file| file.ends_with("/threading.py")),
    }
}

/// The cache can be anywhere, so its files are known by their names.
fn is_inductor_file(path: &str) -> bool {
    let name = path.rsplit('/').next().unwrap_or(path);
    let key = name.split('.').next().unwrap_or(name);
    key.len() == INDUCTOR_KEY_LENGTH
        && key.starts_with('c')
        && key.bytes().all(|c| matches!(c, b'a'..=b'z' | b'2'..=b'7'))
}
