//! A live view of a store's last seconds.

mod draw;
mod state;

use std::io;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use gpufl_query::units::duration;
use gpufl_query::{Analysis, Selection, Source};
use gpufl_store::Store;
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyEventKind};

use self::state::{Snapshot, State};
use crate::terminal::Screen;
use crate::{Error, text};

/// How soon a key or a new snapshot is noticed.
const POLL: Duration = Duration::from_millis(100);
const ROWS_IN_TEXT: usize = 10;

/// What to show.
#[derive(Clone, Debug)]
pub struct Top {
    /// The stores.
    pub store: Store,
    /// Which events.
    pub selection: Selection,
    /// How much of the latest time, unless the selection has a start.
    pub last: Duration,
    /// The labels whose values are kept apart.
    pub group_by: Vec<String>,
}

impl Top {
    /// The tables as they are now, as text.
    pub fn render(&self, screen: Screen) -> Result<String, Error> {
        Ok(text::render(
            &self.snapshot()?.into_document(ROWS_IN_TEXT),
            screen,
        ))
    }

    /// Takes over the terminal until the user quits, and reads the stores again after each
    /// `interval`. They are read on another thread, so that keys work in the meantime.
    pub fn show(self, interval: Duration) -> Result<(), Error> {
        let first = self.snapshot()?;
        let (sender, snapshots) = mpsc::channel();
        let (_running, stopped) = mpsc::channel::<()>();
        thread::spawn(move || {
            while stopped.recv_timeout(interval) == Err(RecvTimeoutError::Timeout)
                && sender.send(self.snapshot()).is_ok()
            {}
        });
        let mut terminal = ratatui::try_init()?;
        let result = run(&mut terminal, State::new(first), &snapshots);
        ratatui::try_restore()?;
        Ok(result?)
    }

    fn snapshot(&self) -> Result<Snapshot, gpufl_query::Error> {
        // Labels are not checked, since the process that has one may be yet to start.
        let source = Source::open_latest(&self.store, &self.selection, self.last)?;
        let mut title = format!("gpufl top {}", source.describe());
        if self.selection.since.is_none() {
            title += &format!(": the last {}", duration(self.last.as_nanos() as f64));
        }
        let analysis = Analysis::new(source, &self.group_by)?;
        Ok(Snapshot::new(title, &analysis, !self.group_by.is_empty()))
    }
}

fn run(
    terminal: &mut DefaultTerminal,
    mut state: State,
    snapshots: &mpsc::Receiver<Result<Snapshot, gpufl_query::Error>>,
) -> io::Result<()> {
    let mut changed = true;
    loop {
        for snapshot in snapshots.try_iter() {
            state.update(snapshot);
            changed = true;
        }
        if changed {
            terminal.draw(|frame| draw::draw(frame, &mut state))?;
        }
        changed = event::poll(POLL)?;
        if changed
            && let Event::Key(key) = event::read()?
            && key.kind == KeyEventKind::Press
            && state.press(key).is_break()
        {
            return Ok(());
        }
    }
}
