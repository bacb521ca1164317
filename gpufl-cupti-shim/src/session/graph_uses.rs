//! Notices the uses of graphs that `cuptiFinalize` is not known to survive, however safe its moment is.
//!
//! A graph that was made and replayed in one session can fault at its next replay afterwards, as the backward
//! graph of `torch.cuda.make_graphed_callables` does. What sets that graph apart is not known. So only the
//! use that the soaks cover counts as safe: one thread captures, makes and replays one graph at a time.

use crate::Map;

/// An executable graph that was made in this session.
struct Made {
    thread: u64,
    was_replayed: bool,
}

/// Threads go by their serial numbers.
#[derive(Default)]
pub struct GraphUses {
    made: Map<usize, Made>,
    /// The threads that have begun a capture.
    capturers: Map<u64, ()>,
    /// Whether another has added to one, as PyTorch's thread for the backward pass does.
    has_shared_capture: bool,
    has_replayed: bool,
    is_unsafe: bool,
}

impl GraphUses {
    pub fn is_unsafe(&self) -> bool {
        self.is_unsafe
    }

    pub fn begin_capture(&mut self, thread: u64) {
        self.capturers.insert(thread, ());
    }

    pub fn add_to_capture(&mut self, thread: u64) {
        // A capture that began before the session may be this thread's own.
        self.has_shared_capture |=
            !self.capturers.is_empty() && !self.capturers.contains_key(&thread);
    }

    pub fn make(&mut self, exec: usize, thread: u64) {
        let was_replayed = false;
        self.made.insert(
            exec,
            Made {
                thread,
                was_replayed,
            },
        );
    }

    pub fn destroy(&mut self, exec: usize) {
        self.made.remove(&exec);
    }

    pub fn replay(&mut self, exec: usize, thread: u64) {
        self.has_replayed = true;
        let Some(made) = self.made.get_mut(&exec).filter(|_| !self.is_unsafe) else {
            return;
        };
        self.is_unsafe = made.thread != thread || self.has_shared_capture;
        if !std::mem::replace(&mut made.was_replayed, true) {
            let is_in_use = |it: &&Made| it.was_replayed && it.thread == thread;
            self.is_unsafe |= self.made.values().filter(is_in_use).count() > 1;
        }
    }

    /// Uploading graphs after a traced replay leaves one pointing at CUPTI's memory.
    pub fn upload(&mut self) {
        self.is_unsafe |= self.has_replayed;
    }
}
