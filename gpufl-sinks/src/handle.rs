//! Starts a thread for each sink, watches them, and ends them.

use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;

use tokio::sync::watch;

use crate::sink::Sink;
use crate::worker::{Mode, Worker};
use crate::{Error, SinkStatus, SinksConfig};

/// The running sinks of one store. Dropping it stops them where they are.
#[derive(Debug)]
pub struct Sinks {
    statuses: Vec<watch::Receiver<SinkStatus>>,
    finishing: watch::Sender<bool>,
    /// Dropping it stops the threads.
    stop: watch::Sender<()>,
    /// Closes when the last thread ends.
    running: mpsc::Receiver<()>,
}

impl Sinks {
    /// Checks `config`, and the files that it names, without contacting a server.
    pub fn check(config: &SinksConfig) -> Result<(), Error> {
        for (&kind, config) in &config.0 {
            config.check(kind)?;
            Sink::new(kind, config, 0)?;
        }
        Ok(())
    }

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
        let (finishing, stop) = (watch::Sender::new(mode.is_push()), watch::Sender::new(()));
        let mut statuses = Vec::new();
        for (&kind, config) in &config.0 {
            let (status, watcher) = watch::channel(SinkStatus::new(kind));
            statuses.push(watcher);
            let worker = Worker::new(
                Sink::new(kind, config, mode.shift_ns)?,
                directory,
                mode,
                status,
            );
            let (alive, finishing, mut stop) =
                (alive.clone(), finishing.subscribe(), stop.subscribe());
            let failed =
                |error: std::io::Error| Error::system(format!("start the {kind} sink"), &error);
            // Each sink has its own runtime, so one that is reading a backlog blocks no other.
            let runtime = tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build()
                .map_err(failed)?;
            let run = move || {
                runtime.block_on(async {
                    tokio::select! {
                        biased;
                        _ = stop.changed() => {}
                        () = worker.run(finishing) => {}
                    }
                });
                // A DNS lookup cannot be cancelled, so do not wait for one.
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
