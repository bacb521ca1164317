//! What a terminal can show, and the progress line on stderr.

use std::env;
use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use terminal_size::{Width, terminal_size_of};

const COLUMNS_WITHOUT_TERMINAL: usize = 120;
const MIN_COLUMNS: usize = 40;
/// Work that ends sooner shows no progress.
const PROGRESS_DELAY: Duration = Duration::from_millis(700);
const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

/// What the terminal can show.
#[derive(Clone, Copy, Debug)]
pub struct Screen {
    pub(crate) columns: usize,
    pub(crate) styled: bool,
}

impl Screen {
    /// What `stream` can show. `COLUMNS` and `NO_COLOR` overrule it.
    pub fn of(stream: Option<impl AsFd + IsTerminal>) -> Self {
        let terminal = stream.filter(IsTerminal::is_terminal);
        let asked = env::var("COLUMNS").ok().and_then(|text| text.parse().ok());
        let measured = || {
            terminal
                .as_ref()
                .and_then(terminal_size_of)
                .map(|(Width(width), _)| width)
        };
        let columns = asked
            .or_else(measured)
            .map_or(COLUMNS_WITHOUT_TERMINAL, usize::from);
        let plain = env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty())
            || env::var("TERM").is_ok_and(|term| term == "dumb");
        Self {
            columns: columns.max(MIN_COLUMNS),
            styled: terminal.is_some() && !plain,
        }
    }

    pub(crate) fn bold(self, text: &str) -> String {
        self.style(1, text)
    }

    pub(crate) fn faint(self, text: &str) -> String {
        self.style(2, text)
    }

    fn style(self, code: u8, text: &str) -> String {
        match self.styled {
            true => format!("\x1b[{code}m{text}\x1b[0m"),
            false => text.into(),
        }
    }
}

/// Shows the progress of a long `task`, if stderr is a terminal. It is a
/// [`StartProgress`](gpufl_query::StartProgress).
pub fn show_progress(task: &'static str, total_bytes: u64) -> Box<dyn FnMut(u64)> {
    let due = io::stderr()
        .is_terminal()
        .then(|| Instant::now() + PROGRESS_DELAY);
    let mut line = Progress {
        task,
        total_bytes,
        done_bytes: 0,
        due,
        shown: false,
    };
    Box::new(move |bytes| line.advance(bytes))
}

/// A line on stderr that erases itself when it is dropped.
struct Progress {
    task: &'static str,
    total_bytes: u64,
    done_bytes: u64,
    due: Option<Instant>,
    shown: bool,
}

impl Progress {
    fn advance(&mut self, bytes: u64) {
        self.done_bytes += bytes;
        if self.due.is_some_and(|due| due <= Instant::now()) {
            let percent = self.done_bytes * 100 / self.total_bytes.max(1);
            let _ = write!(io::stderr(), "\r{}: {percent}%", self.task);
            (self.due, self.shown) = (Some(Instant::now() + PROGRESS_INTERVAL), true);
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
