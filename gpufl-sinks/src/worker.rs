//! The loop that every sink runs: find what is new, send it, note it, and wait.

use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use gpufl_store::{Access, Part, StateFile, Store, Table, Timestamp};
use tokio::sync::watch;

use crate::cursor::Position;
use crate::failure::{Failure, FailureKind};
use crate::progress::Progress;
use crate::sink::{Protocol, Sink};
use crate::{Error, SinkStatus};

const FIRST_BACKOFF: Duration = Duration::from_millis(250);
const MAX_BACKOFF: Duration = Duration::from_secs(60);
/// The longest backoff while the caller waits for the sink to finish.
const MAX_FINAL_BACKOFF: Duration = Duration::from_secs(2);
/// How often the whole store is listed. Other passes list only the dates around today, since a
/// store may hold months.
const FULL_LISTING_PERIOD: Duration = Duration::from_secs(600);
const DAY: Duration = Duration::from_secs(86_400);

/// What differs between `push` and an agent.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Mode {
    /// Added to the time of every profile.
    pub shift_ns: i64,
    /// Start from the beginning, whatever was sent before.
    pub again: bool,
    /// Give up after this long without progress. Only `push` ever gives up.
    pub retry_for: Option<Duration>,
}

impl Mode {
    pub fn is_push(&self) -> bool {
        self.retry_for.is_some()
    }
}

pub(crate) struct Worker {
    sink: Sink,
    directory: PathBuf,
    mode: Mode,
    progress: Progress,
    loaded: bool,
    last_full_listing: Option<Instant>,
}

impl Worker {
    pub fn new(
        sink: Sink,
        directory: &Path,
        mode: Mode,
        status: watch::Sender<SinkStatus>,
    ) -> Self {
        if sink.endpoint.exposes_credentials() {
            tracing::warn!(
                "{}: credentials will cross the network unencrypted; use https://",
                sink.endpoint.kind
            );
        }
        let progress = Progress::new(status);
        Self {
            sink,
            directory: directory.into(),
            mode,
            progress,
            loaded: false,
            last_full_listing: None,
        }
    }

    /// Runs until a pass that began with `finishing` set has sent everything, or cannot.
    pub async fn run(mut self, mut finishing: watch::Receiver<bool>) {
        let sink = self.sink.endpoint.kind;
        let mut backoff = FIRST_BACKOFF;
        loop {
            let (is_last, began) = (*finishing.borrow_and_update(), Instant::now());
            let failure = self.pass(is_last).await.err();
            let message = failure
                .as_ref()
                .map(|failure| self.sink.endpoint.sanitize(&failure.message));
            let mut before = None;
            self.progress.status.send_modify(|status| {
                before = std::mem::replace(&mut status.error, message.clone());
                status.finished = is_last && failure.is_none();
            });
            let (at_least, pause) = match (failure, message) {
                (Some(failure), Some(message)) => {
                    self.progress.cursor.counters.failures += 1;
                    self.progress.publish();
                    self.last_full_listing = None;
                    if is_last && failure.kind == FailureKind::Blocked {
                        return;
                    }
                    let wait = failure.wait();
                    let limit = self.mode.retry_for.unwrap_or(Duration::MAX);
                    let left = limit.saturating_sub(self.progress.last_advance.elapsed());
                    if wait >= left {
                        let why = match left.is_zero() {
                            true => "it has taken nothing for",
                            false => "it asks for a wait that would pass",
                        };
                        let error = format!("{message}; {why} the {limit:?} of --retry-for");
                        let status = &self.progress.status;
                        return status.send_modify(|status| status.error = Some(error));
                    }
                    if before.is_none() {
                        tracing::warn!("{sink}: {message}; trying again");
                    }
                    if self.progress.last_advance >= began {
                        backoff = FIRST_BACKOFF;
                    }
                    let pause = jittered(backoff.min(if is_last {
                        MAX_FINAL_BACKOFF
                    } else {
                        MAX_BACKOFF
                    }));
                    backoff = MAX_BACKOFF.min(2 * backoff);
                    (wait, pause.min(left - wait))
                }
                _ if is_last => return,
                _ => {
                    if before.is_some() {
                        tracing::info!("{sink}: caught up");
                    }
                    backoff = FIRST_BACKOFF;
                    (
                        Duration::ZERO,
                        self.sink
                            .endpoint
                            .config
                            .interval()
                            .saturating_sub(began.elapsed()),
                    )
                }
            };
            // A request to finish ends our own backoff, but not a wait that the server asked for.
            tokio::time::sleep(at_least).await;
            let _ = tokio::time::timeout(pause, finishing.changed()).await;
        }
    }

    /// Locks and loads the cursor. If two agents share a store, the one that has the lock sends
    /// both agents' data.
    fn load(&mut self) -> Result<(), Failure> {
        let file = match StateFile::lock(
            &self.directory,
            &self.sink.state_name(),
            access(&self.directory)?,
        ) {
            Ok(Some(file)) => Some(file),
            Ok(None) => {
                return Err(Failure::blocked(
                    "another gpufl is sending this store there",
                ));
            }
            Err(error) if !self.mode.is_push() => return Err(error.into()),
            Err(error) => {
                tracing::warn!("{error}; sending everything, and keeping no note of it");
                None
            }
        };
        if let Some(file) = file.as_ref().filter(|_| !self.mode.again)
            && let Some(json) = file.load()?
        {
            let damaged = |error| {
                format!(
                    "{} is damaged ({error}); remove it to send everything again",
                    file.path().display()
                )
            };
            self.progress.cursor =
                serde_json::from_slice(&json).map_err(|error| Failure::blocked(damaged(error)))?;
            // The status counts from here, but keeps the failures from before the cursor was
            // loaded.
            self.progress.base = self.progress.cursor.counters;
            self.progress.cursor.counters.failures +=
                self.progress.status.borrow().counters.failures;
        }
        (self.progress.file, self.loaded) = (file, true);
        Ok(())
    }

    async fn pass(&mut self, is_last: bool) -> Result<(), Failure> {
        // If someone emptied the store, make the cursor's file again, and go on from the cursor in
        // memory.
        if self.progress.file.take_if(|file| file.is_gone()).is_some() {
            (self.loaded, self.last_full_listing) = (false, None);
        }
        if !self.loaded {
            self.load()?;
        }
        let store = Store::unchecked(&[&self.directory]);
        let full = is_last
            || self
                .last_full_listing
                .is_none_or(|last| last.elapsed() >= FULL_LISTING_PERIOD);
        for parts in self.list(&store, full)? {
            for part in parts {
                if !self.progress.position(&part).done {
                    self.send(&store, &part, is_last).await?;
                }
            }
        }
        let Sink { endpoint, protocol } = &mut self.sink;
        if let (Protocol::Profiles(sink), Some(true)) = (protocol, endpoint.config.idle) {
            sink.send_idle(
                endpoint,
                (&store, &self.directory),
                is_last,
                &mut self.progress,
            )
            .await?;
        }
        Ok(())
    }

    /// The parts of each of the sink's tables.
    fn list(&mut self, store: &Store, full: bool) -> Result<Vec<Vec<Part>>, Failure> {
        let (tables, now) = (self.sink.tables(), Timestamp::now());
        if !full {
            let dates = now.before(DAY).date()..=now.after(DAY).date();
            return tables
                .into_iter()
                .map(|table| Ok(store.scan(table).dates(dates.clone()).parts()?))
                .collect();
        }
        let recordings = store.scan(Table::Recordings).parts()?;
        let recordings: HashSet<_> = recordings
            .iter()
            .map(|part| part.segment().recording)
            .collect();
        let expired = self.progress.cursor.counters.expired_files;
        let mut lists = Vec::new();
        for table in tables {
            let (first, second) = (store.scan(table).parts()?, store.scan(table).parts()?);
            self.progress
                .cursor
                .reconcile(table, &first, &second, &recordings);
            lists.push(second);
        }
        if let count @ 1.. = self.progress.cursor.counters.expired_files - expired {
            tracing::warn!(
                "{}: {count} files expired before they were sent",
                self.sink.endpoint.kind
            );
        }
        self.progress.save();
        self.last_full_listing = Some(Instant::now());
        Ok(lists)
    }

    async fn send(&mut self, store: &Store, part: &Part, is_last: bool) -> Result<(), Failure> {
        let (Sink { endpoint, protocol }, progress) = (&mut self.sink, &mut self.progress);
        let path = self.directory.join(part.relative_path());
        match protocol {
            Protocol::Profiles(sink) => sink.send(endpoint, store, part, progress).await?,
            Protocol::Flight(sink) => sink.send(endpoint, part, progress).await?,
            Protocol::Upload(_) if !part.is_finished() => {
                if is_last && self.mode.is_push() {
                    tracing::warn!(
                        "upload: {} is still open, and only finished files are copied",
                        part.segment()
                    );
                }
                return Ok(());
            }
            Protocol::Upload(sink) => match part.finished_rows() {
                Ok(Some(rows)) => sink.send(endpoint, &path, part, rows, progress).await?,
                // Reading the damaged file adds it to `Store::skipped`, which is checked below.
                Err(gpufl_store::Error::Unreadable { .. }) => drop(part.batches().next()),
                gone_or_failed => drop(gone_or_failed?),
            },
        }
        // A file that retention has just deleted is not marked as done, so the next listing counts
        // it as expired.
        if part.is_finished() && !progress.position(part).done && path.exists() {
            if let Some(skipped) = store.skipped().iter().find(|skipped| skipped.path == path) {
                tracing::warn!("{}: skipping {skipped}", endpoint.kind);
                progress.cursor.counters.unreadable_files += 1;
            }
            progress.set(
                part,
                Position {
                    done: true,
                    ..Position::default()
                },
            );
        }
        Ok(())
    }
}

/// The cursor is as private as the store, and has the same owner even when root sends.
fn access(directory: &Path) -> Result<Access, Failure> {
    let store = directory.metadata().map_err(|cause| Error::File {
        path: directory.into(),
        cause,
    })?;
    let is_root = nix::unistd::geteuid().is_root();
    let (owner, group) = (
        is_root.then_some(store.uid()),
        is_root.then_some(store.gid()),
    );
    Ok(Access {
        owner,
        group,
        file_mode: store.mode() & 0o644 | 0o600,
    })
}

/// From half of `pause` to all of it, so that a fleet's agents do not all retry at once.
fn jittered(pause: Duration) -> Duration {
    pause.mul_f64(0.5 + fastrand::f64() / 2.0)
}
