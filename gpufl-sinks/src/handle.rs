//! Starts a thread for each sink, watches them, and ends them.

use std::fmt;
use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;

use tokio::sync::watch;

use crate::driver::{Driver, Mode};
use crate::sink::Sink;
use crate::{Counters, Error, SinkKind, SinksConfig};

/// How one sink is doing. It displays as a line for people.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SinkStatus {
    /// Which.
    pub sink: SinkKind,
    /// What it has counted since it was started.
    pub counters: Counters,
    /// Why its last attempt failed, if it did. It holds no secrets.
    pub error: Option<String>,
    /// Whether it was told to finish, and came to the end of the store.
    pub finished: bool,
}

impl SinkStatus {
    /// Whether it finished, and lost nothing.
    pub fn is_complete(&self) -> bool {
        self.finished && self.counters.losses().iter().all(|&(_, count)| count == 0)
    }
}

impl fmt::Display for SinkStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {} rows sent", self.sink, self.counters.sent_rows)?;
        for (name, count) in self
            .counters
            .losses()
            .into_iter()
            .filter(|&(_, count)| count > 0)
        {
            write!(f, ", {count} {}", name.replace('_', " "))?;
        }
        match (&self.error, self.finished) {
            (Some(error), _) => write!(f, ", and more to send ({error})"),
            (None, false) => write!(f, ", and more to send"),
            (None, true) => Ok(()),
        }
    }
}

/// The running sinks of one store. Dropping it stops them where they are.
#[derive(Debug)]
pub struct Sinks {
    statuses: Vec<watch::Receiver<SinkStatus>>,
    finishing: watch::Sender<bool>,
    /// Closes when it is dropped.
    stop: watch::Sender<()>,
    /// Closes when the last thread ends.
    running: mpsc::Receiver<()>,
}

impl Sinks {
    /// Starts sending what the store at `directory` holds, and will hold. No server need be up.
    pub fn start(directory: &Path, config: &SinksConfig) -> Result<Self, Error> {
        Self::start_in(Mode::default(), directory, config)
    }

    pub(crate) fn start_in(
        mode: Mode,
        directory: &Path,
        config: &SinksConfig,
    ) -> Result<Self, Error> {
        let (alive, running) = mpsc::channel();
        let (finishing, stop) = (
            watch::Sender::new(mode.patience.is_some()),
            watch::Sender::new(()),
        );
        let mut statuses = Vec::new();
        for (&kind, config) in &config.0 {
            let status = SinkStatus {
                sink: kind,
                counters: Counters::default(),
                error: None,
                finished: false,
            };
            let (status, watcher) = watch::channel(status);
            statuses.push(watcher);
            let driver = Driver::new(
                Sink::new(kind, config, mode.shift_ns)?,
                directory,
                mode,
                status,
            );
            let (alive, finishing, mut stop) =
                (alive.clone(), finishing.subscribe(), stop.subscribe());
            let failed =
                |error: std::io::Error| Error::system(format!("start the {kind} sink"), &error);
            // One each, so that a sink which is reading a backlog holds up no other.
            let runtime = tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build()
                .map_err(failed)?;
            let run = move || {
                runtime.block_on(async {
                    tokio::select! {
                        biased;
                        _ = stop.changed() => {}
                        () = driver.run(finishing) => {}
                    }
                });
                // A name lookup cannot be cancelled, and is not waited for.
                runtime.shutdown_background();
                drop(alive);
            };
            std::thread::Builder::new()
                .name(format!("sink-{kind}"))
                .spawn(run)
                .map_err(failed)?;
        }
        Ok(Self {
            statuses,
            finishing,
            stop,
            running,
        })
    }

    /// Each sink's status now. It never waits for a server.
    pub fn status(&self) -> Vec<SinkStatus> {
        snapshot(&self.statuses)
    }

    /// Sends what is left, for at most `limit`. The store keeps the rest for the next start, or for
    /// `gpufl push`.
    pub fn finish(self, limit: Duration) -> Vec<SinkStatus> {
        self.finishing.send_replace(true);
        let _ = self.running.recv_timeout(limit);
        drop(self.stop);
        // They stop at their next wait, and release their cursors.
        let _ = self.running.recv_timeout(Duration::from_secs(1));
        snapshot(&self.statuses)
    }
}

fn snapshot(statuses: &[watch::Receiver<SinkStatus>]) -> Vec<SinkStatus> {
    statuses
        .iter()
        .map(|status| status.borrow().clone())
        .collect()
}
