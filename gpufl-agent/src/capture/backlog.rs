//! Bounds the memory of what was captured and is not yet stored.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

#[derive(Clone)]
pub struct Backlog {
    bytes: Arc<AtomicUsize>,
    limit: usize,
}

/// Bytes that count against the backlog's limit until this is dropped.
pub struct Reservation {
    backlog: Backlog,
    bytes: usize,
}

impl Backlog {
    pub fn new(limit: usize) -> Self {
        Self {
            bytes: Arc::default(),
            limit,
        }
    }

    /// Whether it holds more than a steady flow needs.
    pub fn is_deep(&self) -> bool {
        self.bytes.load(Relaxed) >= self.limit / 8
    }

    pub fn is_full(&self) -> bool {
        self.bytes.load(Relaxed) >= self.limit
    }

    /// Whether even the perf buffers must wait. Their records are small and costly to lose, so they
    /// may exceed the limit by a quarter.
    pub fn is_overfull(&self) -> bool {
        self.bytes.load(Relaxed) >= self.limit + self.limit / 4
    }

    pub fn reserve(&self, bytes: usize) -> Reservation {
        self.bytes.fetch_add(bytes, Relaxed);
        Reservation {
            backlog: self.clone(),
            bytes,
        }
    }
}

impl Reservation {
    pub fn is_backlog_deep(&self) -> bool {
        self.backlog.is_deep()
    }

    pub fn resize(&mut self, bytes: usize) {
        *self = self.backlog.reserve(bytes);
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.backlog.bytes.fetch_sub(self.bytes, Relaxed);
    }
}
