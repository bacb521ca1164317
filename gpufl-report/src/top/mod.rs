//! A live view of a store's last seconds.

mod draw;
mod state;

use std::io;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyEventKind};

pub use self::state::Snapshot;
use self::state::State;
use crate::Error;

/// How soon a key or a new snapshot is noticed.
const POLL: Duration = Duration::from_millis(100);

/// Takes over the terminal until the user quits. `take` runs on a thread of its own, so that keys
/// work while a large store is read.
pub fn show(
    first: Snapshot,
    interval: Duration,
    take: impl Fn() -> Result<Snapshot, Error> + Send + 'static,
) -> Result<(), Error> {
    let (sender, snapshots) = mpsc::channel();
    let (_running, stopped) = mpsc::channel::<()>();
    thread::spawn(move || {
        while stopped.recv_timeout(interval) == Err(RecvTimeoutError::Timeout)
            && sender.send(take()).is_ok()
        {}
    });
    let mut terminal = ratatui::try_init()?;
    let result = run(&mut terminal, State::new(first), &snapshots);
    ratatui::try_restore()?;
    Ok(result?)
}

fn run(
    terminal: &mut DefaultTerminal,
    mut state: State,
    snapshots: &mpsc::Receiver<Result<Snapshot, Error>>,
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
