//! CPython 3.10 to 3.15: where an interpreter keeps its frames, and what they mean.
//!
//! The frames themselves are walked in eBPF or the shim, by the [`Interpreter::layout`] that [`detect`] gives.

mod detect;
mod inductor;
mod interleave;
mod interpreter;
mod lines;
mod modules;
mod objects;
mod sources;
mod strings;
mod trampoline;

pub use gpufl_abi::python::{Unsupported, Version};

pub use self::detect::{detect, may_hold_interpreter};
pub use self::inductor::line_map;
pub use self::interleave::{Step, interleave};
pub use self::interpreter::Interpreter;
pub use self::lines::line_number;
pub use self::modules::{BRIEF_NS, ModuleNames, Named};
pub use self::objects::Objects;
pub use self::sources::ReadFile;
pub use self::strings::decode_string;
