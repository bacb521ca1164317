//! The source line of each stack that an aggregate may yet need.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use crate::{Frame, Stack, StackId};

/// A function, with its file and line where those are known.
pub type Line = (Arc<str>, Option<Arc<str>>, Option<u32>);

/// Fewer lines are not worth a search for the unused ones.
const MIN_LINES: usize = 4096;

#[derive(Default)]
pub(super) struct Lines {
    line_of: Option<fn(&[Frame]) -> Line>,
    by_stack: HashMap<StackId, Line>,
    /// How many were still in use when the others were last forgotten.
    kept: usize,
}

impl Lines {
    pub fn new(line_of: Option<fn(&[Frame]) -> Line>) -> Self {
        Self {
            line_of,
            ..Self::default()
        }
    }

    #[inline]
    pub fn add(&mut self, stack: &Stack) {
        if let Some(line_of) = self.line_of {
            let line = self.by_stack.entry(stack.id());
            line.or_insert_with(|| line_of(stack.frames()));
        }
    }

    pub fn get(&self, stack: StackId) -> Option<&Line> {
        self.by_stack.get(&stack)
    }

    /// Most CPU samples have a stack that never comes again.
    pub fn forget_all_but(&mut self, used: impl Iterator<Item = StackId>) {
        if self.by_stack.len() > MIN_LINES.max(2 * self.kept) {
            let used = HashSet::from_iter(used);
            self.by_stack.retain(|stack, _| used.contains(stack));
            self.kept = self.by_stack.len();
        }
    }
}
