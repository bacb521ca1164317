//! Records each request's outcome in the cursor, saves the cursor, and updates the sink's status.

use std::time::{Duration, Instant};

use gpufl_store::{Part, StateFile};
use tokio::sync::watch;

use crate::SinkStatus;
use crate::cursor::{Counters, Cursor, Position};
use crate::failure::{Failure, FailureKind};
use crate::net::Endpoint;

const DROP_LOG_PERIOD: Duration = Duration::from_secs(60);
/// How long one request may keep failing with no clear cause, before its data is dropped.
const UNEXPLAINED_TIMEOUT: Duration = Duration::from_secs(600);

/// The cursor, where it is kept, and who watches it.
pub(crate) struct Progress {
    pub cursor: Cursor,
    /// `None` in a store that cannot be written.
    pub file: Option<StateFile>,
    save_failed: bool,
    /// The counters when the cursor was loaded.
    pub base: Counters,
    pub status: watch::Sender<SinkStatus>,
    pub last_advance: Instant,
    last_drop_log: Option<Instant>,
    /// Since when every answer has been [`FailureKind::Unexplained`].
    unexplained_since: Option<Instant>,
}

impl Progress {
    pub fn new(status: watch::Sender<SinkStatus>) -> Self {
        Self {
            cursor: Cursor::default(),
            file: None,
            save_failed: false,
            base: Counters::default(),
            status,
            last_advance: Instant::now(),
            last_drop_log: None,
            unexplained_since: None,
        }
    }

    pub fn position(&self, part: &Part) -> Position {
        self.cursor.position(part)
    }

    pub fn set(&mut self, part: &Part, position: Position) {
        self.cursor.set(part, position);
        self.save();
    }

    /// Moves past `rows` rows if the server took them or never will. Any other failure comes back.
    pub fn record_outcome(
        &mut self,
        endpoint: &Endpoint,
        outcome: Result<(), Failure>,
        rows: u64,
        advance: impl FnOnce(&mut Cursor),
    ) -> Result<(), Failure> {
        let unexplained_since = self.unexplained_since.take();
        let counters = &mut self.cursor.counters;
        match outcome.as_ref().map_err(|failure| failure.kind) {
            Ok(()) => counters.sent_rows += rows,
            Err(FailureKind::TooOld) => counters.too_old_rows += rows,
            Err(FailureKind::Refused | FailureKind::TooLarge) => counters.refused_rows += rows,
            Err(FailureKind::Unexplained(_)) => {
                let since = unexplained_since.unwrap_or_else(Instant::now);
                if since.elapsed() < UNEXPLAINED_TIMEOUT {
                    self.unexplained_since = Some(since);
                    return outcome;
                }
                counters.refused_rows += rows;
            }
            Err(FailureKind::Transient(_) | FailureKind::Blocked) => return outcome,
        }
        if let Err(failure) = outcome
            && self
                .last_drop_log
                .is_none_or(|last| last.elapsed() > DROP_LOG_PERIOD)
        {
            tracing::warn!(
                "{}: dropping what the server refuses: {}",
                endpoint.kind,
                endpoint.sanitize(&failure.message)
            );
            self.last_drop_log = Some(Instant::now());
        }
        self.last_advance = Instant::now();
        advance(&mut self.cursor);
        self.save();
        Ok(())
    }

    /// A failure to save, as on a full disk, does not stop sending. A stale cursor only means that
    /// some data is sent again after a restart.
    pub fn save(&mut self) {
        let json = serde_json::to_vec(&self.cursor).expect("a cursor is plain data");
        let saved = self.file.as_ref().map_or(Ok(()), |file| file.save(&json));
        if let (Err(error), false) = (&saved, self.save_failed) {
            tracing::warn!("{error}");
        }
        self.save_failed = saved.is_err();
        self.publish();
    }

    pub fn publish(&self) {
        let (now, base) = (self.cursor.counters, self.base);
        self.status.send_modify(|status| {
            status.counters = Counters {
                sent_rows: now.sent_rows - base.sent_rows,
                refused_rows: now.refused_rows - base.refused_rows,
                too_old_rows: now.too_old_rows - base.too_old_rows,
                expired_files: now.expired_files - base.expired_files,
                unreadable_files: now.unreadable_files - base.unreadable_files,
                failures: now.failures - base.failures,
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{SinkConfig, SinkKind};

    #[test]
    fn a_request_that_keeps_failing_without_a_reason_is_counted_and_passed() {
        let config = serde_json::json!({ "url": "http://127.0.0.1:1" });
        let config: SinkConfig = serde_json::from_value(config).unwrap();
        let endpoint = Endpoint::new(SinkKind::Pyroscope, &config).unwrap();
        let mut progress = Progress::new(watch::Sender::new(SinkStatus::new(endpoint.kind)));
        let fail = |progress: &mut Progress| {
            let failure = Failure {
                kind: FailureKind::Unexplained(Duration::ZERO),
                message: "HTTP 500".into(),
            };
            let recorded = progress.record_outcome(&endpoint, Err(failure), 7, |_| ());
            (recorded.is_ok(), progress.cursor.counters.refused_rows)
        };
        assert_eq!(fail(&mut progress), (false, 0));
        *progress.unexplained_since.as_mut().unwrap() -= UNEXPLAINED_TIMEOUT;
        assert_eq!(fail(&mut progress), (true, 7));
        assert_eq!(fail(&mut progress), (false, 7), "the next starts afresh");
    }
}
