//! Merges Python frames with native ones, by their places on the C stack.

use gpufl_abi::python::Frame as PythonFrame;

use super::Interpreter;
use crate::{End, Frame};

/// One frame of a merged stack. An index points into the slice that the frame came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// A native frame.
    Native(usize),
    /// A native frame in the file that holds the interpreter.
    Interpreter(usize),
    /// A Python frame.
    Python(usize),
    /// Frames are missing here, because the stack was too deep.
    Truncated,
    /// Native frames are missing here, because unwinding failed.
    Failed,
}

/// Merges two stacks that are leaf first into one that runs from root to leaf.
///
/// Python frames follow the native frame that evaluates them. If one stack was cut short, a marker
/// takes the place of its missing frames, and the other stack's remaining frames go on the root
/// side of the marker.
pub fn interleave(
    interpreter: Option<&Interpreter>,
    native: &[Frame],
    native_end: End,
    python: &[PythonFrame],
    python_truncated: bool,
) -> Vec<Step> {
    let mut merge = Merge {
        interpreter,
        native,
        next_native: 0,
        native_gap: match native_end {
            End::Root => None,
            End::Truncated => Some(Step::Truncated),
            End::Failed => Some(Step::Failed),
        },
        steps: Vec::with_capacity(native.len() + python.len() + 2),
    };
    let mut next_python = 0;
    for call in python.split_inclusive(|frame| frame.anchor != 0) {
        let evaluator = match call.last().map_or(0, |frame| frame.anchor) {
            0 => merge.next_evaluator(next_python > 0),
            anchor => native.partition_point(|frame| frame.stack.end <= anchor),
        };
        merge.take_native(evaluator);
        merge
            .steps
            .extend((next_python..next_python + call.len()).map(Step::Python));
        next_python += call.len();
    }
    if python_truncated {
        merge.steps.push(Step::Truncated);
    }
    merge.take_native(native.len());
    merge.steps.dedup();
    merge.steps.reverse();
    merge.steps
}

struct Merge<'a> {
    interpreter: Option<&'a Interpreter>,
    native: &'a [Frame],
    next_native: usize,
    native_gap: Option<Step>,
    /// Leaf first.
    steps: Vec<Step>,
}

impl Merge<'_> {
    /// Takes the native frames before `end`.
    fn take_native(&mut self, end: usize) {
        for index in self.next_native..end {
            self.steps.push(match self.own_frame(index) {
                Some(_) => Step::Interpreter(index),
                None => Step::Native(index),
            });
        }
        self.next_native = self.next_native.max(end);
        if self.next_native == self.native.len() {
            self.steps.extend(self.native_gap.take());
        }
    }

    /// The native frame that runs Python frames whose anchor was cut off with the rest of them.
    fn next_evaluator(&self, follows_another: bool) -> usize {
        let mut candidates = self.next_native + usize::from(follows_another)..self.native.len();
        let is_in_loop =
            |&index: &usize| (self.interpreter).is_some_and(|it| it.evaluates(&self.native[index]));
        let in_loop = candidates.clone().find(is_in_loop);
        in_loop
            .or_else(|| candidates.find(|&index| self.own_frame(index).is_some()))
            .unwrap_or(self.native.len())
    }

    /// The interpreter, if the frame at `index` is its own.
    fn own_frame(&self, index: usize) -> Option<&Interpreter> {
        (self.interpreter).filter(|interpreter| interpreter.owns(&self.native[index]))
    }
}
