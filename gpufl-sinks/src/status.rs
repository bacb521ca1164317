//! What a sink reports about itself.

use std::fmt;

use crate::{Counters, SinkKind};

/// How one sink is doing. It displays as a line for people.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SinkStatus {
    /// Which sink.
    pub sink: SinkKind,
    /// What it has counted since it was started.
    pub counters: Counters,
    /// Why its last attempt failed, if it did. It holds no secrets.
    pub error: Option<String>,
    /// Whether it was told to finish, and came to the end of the store.
    pub finished: bool,
}

impl SinkStatus {
    pub(crate) fn new(sink: SinkKind) -> Self {
        Self {
            sink,
            counters: Counters::default(),
            error: None,
            finished: false,
        }
    }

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
