//! The ranges that a thread has pushed, and the `RangePath` that eBPF reads at each launch.

use std::cell::{Cell, RefCell};

use gpufl_abi::batch::{DropReason, RangeKind};
use gpufl_abi::call::{MAX_RANGE_PATH, RangePath};

use super::event::Event;
use super::names::Handle;
use super::shared::{Opened, is_usable};
use crate::losses;

/// The most ranges open on a thread. It bounds a program that pushes and never pops.
pub const MAX_DEPTH: usize = 512;

struct Pushed {
    opened: Opened,
    /// The length of its part of [`Stack::text`].
    len: usize,
}

struct Stack {
    pushed: Vec<Pushed>,
    /// `domain NUL name NUL` for each range.
    text: Vec<u8>,
    /// Pushes past [`MAX_DEPTH`] that are not popped yet.
    excess: u64,
}

thread_local! {
    static STACK: RefCell<Stack> = const {
        RefCell::new(Stack { pushed: Vec::new(), text: Vec::new(), excess: 0 })
    };
    // Apart from the stack, so that reading it registers no destructor and allocates nothing.
    static PATH: Cell<RangePath> = const {
        Cell::new(RangePath { hash: 0, text: 0, len: 0, reserved: 0 })
    };
}

/// The address of this thread's `RangePath`. eBPF keeps it for the thread's CPU samples.
#[inline(always)]
pub fn path_address() -> u64 {
    PATH.with(|path| path.as_ptr().expose_provenance() as u64)
}

/// Shows the hash and the text of this thread's open ranges.
pub fn with_path<T>(read: impl FnOnce(u64, &[u8]) -> T) -> T {
    let path = PATH.get();
    let text = match path.hash {
        0 => &[][..],
        // SAFETY: the text is the stack's, which only this thread's next push or pop changes.
        _ => unsafe {
            let start = std::ptr::with_exposed_provenance(path.text as usize);
            std::slice::from_raw_parts(start, path.len as usize)
        },
    };
    read(path.hash, text)
}

/// What tells this thread's open ranges from any others.
pub fn path_hash() -> u64 {
    PATH.get().hash
}

/// Does nothing on a thread that is ending, or from a signal handler that interrupted it.
fn with_stack(change: impl FnOnce(&mut Stack)) {
    let _ = STACK.try_with(|stack| {
        if let Ok(mut stack) = stack.try_borrow_mut() {
            change(&mut stack);
            stack.publish();
        }
    });
}

pub fn push(domain: Handle, event: &Event) {
    with_stack(|stack| stack.push(domain, event));
}

pub fn pop(domain: Handle) {
    with_stack(|stack| {
        if stack.excess != 0 {
            stack.excess -= 1;
        // Each domain nests by itself. With none open, the push came before the agent did.
        } else if let Some(index) = stack.last_of(domain) {
            stack.close(index);
        }
    });
}

/// Forgets the open ranges when no agent listens, since pushes and pops now go unseen.
#[inline]
pub fn lapse() {
    if path_hash() != 0 {
        with_stack(|stack| {
            stack
                .pushed
                .iter()
                .for_each(|pushed| pushed.opened.abandon());
            stack.clear();
        });
    }
}

/// Leaves the open ranges to the parent, after a fork.
pub fn forget_ranges() {
    if path_hash() != 0 {
        with_stack(Stack::clear);
    }
}

impl Stack {
    fn push(&mut self, domain: Handle, event: &Event) {
        if self.pushed.len() == MAX_DEPTH {
            self.excess += 1;
            return losses::count(DropReason::NvtxFull, 1);
        }
        let mut opened = Opened::new(RangeKind::PushPop, domain, event);
        opened.range.depth =
            (self.last_of(domain)).map_or(0, |outer| self.pushed[outer].opened.range.depth + 1);
        let start = self.text.len();
        for part in [domain.text(), &event.name] {
            self.text.extend_from_slice(part);
            self.text.push(0);
        }
        let len = self.text.len() - start;
        self.pushed.push(Pushed { opened, len });
    }

    fn last_of(&self, domain: Handle) -> Option<usize> {
        (self.pushed.iter()).rposition(|pushed| pushed.opened.domain == domain)
    }

    fn close(&mut self, index: usize) {
        let Pushed { opened, len } = self.pushed.remove(index);
        let after: usize = self.pushed[index..].iter().map(|pushed| pushed.len).sum();
        let end = self.text.len() - after;
        let name = &self.text[end - len + opened.domain.text().len() + 1..end - 1];
        opened.close(name);
        self.text.drain(end - len..end);
    }

    fn clear(&mut self) {
        self.pushed.clear();
        self.text.clear();
        self.excess = 0;
    }

    /// Shows as many of the outermost ranges as fit.
    fn publish(&self) {
        let mut len = self.text.len();
        let mut innermost = self.pushed.iter().rev();
        while len > MAX_RANGE_PATH {
            len -= innermost.next().map_or(len, |pushed| pushed.len);
        }
        PATH.set(match &self.text[..len] {
            [] => RangePath::default(),
            text => RangePath {
                hash: xxhash_rust::xxh3::xxh3_64(text).max(1),
                text: text.as_ptr().expose_provenance() as u64,
                len: len as u32,
                reserved: 0,
            },
        });
    }
}

/// Ranges that are still open end with their thread.
impl Drop for Stack {
    fn drop(&mut self) {
        PATH.set(RangePath::default());
        crate::guard::catch(|| {
            while !self.pushed.is_empty() && is_usable() {
                self.close(self.pushed.len() - 1);
            }
        });
    }
}
