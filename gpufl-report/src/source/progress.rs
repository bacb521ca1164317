//! A line on stderr that says how far long work has come.

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

/// Work that ends sooner shows nothing.
const PATIENCE: Duration = Duration::from_millis(700);
const REFRESH: Duration = Duration::from_millis(100);

/// Shows itself only on a terminal, and erases itself when dropped.
pub struct Progress {
    task: &'static str,
    total_bytes: u64,
    done_bytes: u64,
    due: Option<Instant>,
    shown: bool,
}

impl Progress {
    pub fn new(wanted: bool, task: &'static str, total_bytes: u64) -> Self {
        let due = (wanted && io::stderr().is_terminal()).then(|| Instant::now() + PATIENCE);
        Self {
            task,
            total_bytes,
            done_bytes: 0,
            due,
            shown: false,
        }
    }

    pub fn advance(&mut self, bytes: u64) {
        self.done_bytes += bytes;
        if self.due.is_some_and(|due| due <= Instant::now()) {
            let percent = self.done_bytes * 100 / self.total_bytes.max(1);
            let _ = write!(io::stderr(), "\r{}: {percent}%", self.task);
            (self.due, self.shown) = (Some(Instant::now() + REFRESH), true);
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.shown {
            let _ = write!(io::stderr(), "\r\x1b[K");
        }
    }
}
