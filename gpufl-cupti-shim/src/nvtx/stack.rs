//! The ranges that a thread has pushed or started, and the `RangePath` that eBPF reads at each launch.

use std::cell::{Cell, RefCell};

use gpufl_abi::batch::RangeKind;
use gpufl_abi::call::{FRAMES_DOMAIN, MAX_RANGE_PATH, RangePath};

use super::event::Event;
use super::names::Handle;
use super::shared::{self, Opened, is_usable};

/// The most ranges open on a thread. It bounds a program that pushes and never pops.
pub const MAX_DEPTH: usize = 512;
/// The most started ranges in a path. A server may have one open for each of its requests.
const MAX_STARTED: usize = 16;

enum Open {
    Pushed(Opened),
    /// Any thread may end it, so [`shared::Shared`] has it under this id.
    Started(u64),
}

struct Stack {
    /// Each range, and the length of its part of `text`.
    ranges: Vec<(Open, usize)>,
    /// `domain NUL name NUL` for each range.
    text: Vec<u8>,
    /// Pushes past [`MAX_DEPTH`] that are not popped yet.
    excess: u64,
}

thread_local! {
    static STACK: RefCell<Stack> = const {
        RefCell::new(Stack { ranges: Vec::new(), text: Vec::new(), excess: 0 })
    };
    // Apart from the stack, so that reading it registers no destructor and allocates nothing.
    static PATH: Cell<RangePath> = const {
        Cell::new(RangePath { hash: 0, text: 0, len: 0, reserved: 0 })
    };
    static SEEN_ENDS: Cell<u64> = const { Cell::new(0) };
}

/// Takes the ranges that other threads have ended out of this thread's path.
#[inline(always)]
pub fn refresh() {
    let ends = shared::ended_elsewhere();
    if SEEN_ENDS.replace(ends) != ends && path_hash() != 0 && is_usable() {
        with_stack(Stack::refresh);
    }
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
        // SAFETY: the text is the stack's, which only this thread changes.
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
    refresh();
    with_stack(|stack| stack.push(domain, event));
}

pub fn pop(domain: Handle) {
    with_stack(|stack| {
        if stack.excess != 0 {
            stack.excess -= 1;
        // Each domain nests by itself. A pop with none open is the program's mistake.
        } else if let Some((index, _)) = stack.last_of(domain) {
            stack.close(index);
        }
    });
}

pub fn start(id: u64, domain: Handle, name: &[u8]) {
    refresh();
    with_stack(|stack| {
        let is_started = |range: &&(Open, usize)| matches!(range.0, Open::Started(_));
        if stack.ranges.iter().filter(is_started).count() < MAX_STARTED {
            stack.add(Open::Started(id), &[domain.text(), name]);
        }
    });
}

/// Takes a started range out of this thread's path, and says whether it was there.
pub fn end(id: u64) -> bool {
    let mut index = None;
    with_stack(|stack| {
        let is_it = |range: &(Open, usize)| matches!(range.0, Open::Started(it) if it == id);
        index = stack.ranges.iter().rposition(is_it);
        index.inspect(|&index| stack.close(index));
    });
    index.is_some()
}

/// Leaves the open ranges to the parent, after a fork.
pub fn forget_ranges() {
    if path_hash() != 0 {
        with_stack(Stack::clear);
    }
}

impl Stack {
    fn push(&mut self, domain: Handle, event: &Event) {
        if self.ranges.len() >= MAX_DEPTH || self.excess != 0 {
            self.excess += 1;
            return shared::count_lost_range();
        }
        let mut opened = Opened::new(RangeKind::PushPop, domain, event);
        opened.range.depth = (self.last_of(domain)).map_or(0, |(_, outer)| outer.range.depth + 1);
        let parts = [
            domain.text(),
            &event.name,
            FRAMES_DOMAIN.as_bytes(),
            event.frames,
        ];
        let count = if event.frames.is_empty() { 2 } else { 4 };
        self.add(Open::Pushed(opened), &parts[..count]);
    }

    fn add(&mut self, open: Open, parts: &[&[u8]]) {
        let start = self.text.len();
        for part in parts {
            self.text.extend_from_slice(part);
            self.text.push(0);
        }
        self.ranges.push((open, self.text.len() - start));
    }

    /// The innermost pushed range of a domain, and its index.
    fn last_of(&self, domain: Handle) -> Option<(usize, &Opened)> {
        (self.ranges.iter().enumerate().rev()).find_map(|(index, range)| match &range.0 {
            Open::Pushed(opened) if opened.domain == domain => Some((index, opened)),
            _ => None,
        })
    }

    fn close(&mut self, index: usize) {
        let (open, len) = self.ranges.remove(index);
        let after: usize = self.ranges[index..].iter().map(|range| range.1).sum();
        let end = self.text.len() - after;
        if let Open::Pushed(opened) = open {
            let mut parts = self.text[end - len..end].split(|&byte| byte == 0);
            opened.close(parts.nth(1).unwrap_or_default());
        }
        self.text.drain(end - len..end);
    }

    #[cold]
    fn refresh(&mut self) {
        for index in (0..self.ranges.len()).rev() {
            if matches!(self.ranges[index].0, Open::Started(id) if !shared::lock().is_open(id)) {
                self.close(index);
            }
        }
    }

    fn clear(&mut self) {
        self.ranges.clear();
        self.text.clear();
        self.excess = 0;
    }

    /// Shows as many of the outermost ranges as fit.
    fn publish(&self) {
        let mut len = self.text.len();
        let mut innermost = self.ranges.iter().rev();
        while len > MAX_RANGE_PATH {
            len -= innermost.next().map_or(len, |range| range.1);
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

/// Ranges that are still pushed end with their thread.
impl Drop for Stack {
    fn drop(&mut self) {
        PATH.set(RangePath::default());
        crate::guard::catch(|| {
            while !self.ranges.is_empty() && is_usable() {
                self.close(self.ranges.len() - 1);
            }
        });
    }
}
