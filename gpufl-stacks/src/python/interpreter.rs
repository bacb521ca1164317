//! What is known about the CPython in one process.

use std::ops::Range;

use gpufl_abi::python::Layout;

use super::Version;
use super::trampoline::Trampolines;
use crate::{FileId, Frame};

/// The interpreter in one process.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interpreter {
    /// Its version.
    pub version: Version,
    /// Where it keeps things. The addresses are the process's own, with the bias added.
    pub layout: Layout,
    /// The load bias of the file that holds it.
    pub bias: u64,
    pub(super) file: FileId,
    /// The file offsets of the evaluation loop.
    pub(super) evaluation_loop: Range<u64>,
    /// What `-X perf` would put between its frames, if the build has that option.
    pub(crate) trampolines: Option<Trampolines>,
}

impl Interpreter {
    /// Whether a native frame lies in the file that holds the interpreter.
    pub fn owns(&self, frame: &Frame) -> bool {
        let file = frame.module.as_ref().and_then(|module| module.file());
        file.is_some_and(|file| file.id() == self.file)
    }

    /// Whether a native frame is one of its evaluation loop.
    pub fn evaluates(&self, frame: &Frame) -> bool {
        self.owns(frame) && self.evaluation_loop.contains(&frame.offset)
    }
}
