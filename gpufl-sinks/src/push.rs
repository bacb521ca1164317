//! Sends a store once.

use std::path::Path;
use std::time::Duration;

use gpufl_store::{Store, Timestamp};

use crate::profiles::end_of_aggregates;
use crate::worker::Mode;
use crate::{Error, SinkStatus, Sinks, SinksConfig};

/// How [`push`] sends.
#[derive(Clone, Copy, Debug)]
pub struct PushOptions {
    /// Move profiles in time so that the recording ends now.
    pub as_now: bool,
    /// Send everything, even what the back end was sent before.
    pub again: bool,
    /// Give up on a back end that has taken nothing for this long.
    pub retry_for: Duration,
}

/// Sends the store at `directory`, and returns when every sink has finished or given up.
pub fn push(
    directory: &Path,
    config: &SinksConfig,
    options: PushOptions,
) -> Result<Vec<SinkStatus>, Error> {
    let store = Store::open(&[directory])?;
    let end = match options.as_now {
        true => end_of_aggregates(&store)?,
        false => None,
    };
    let mode = Mode {
        shift_ns: end.map_or(0, |end| Timestamp::now().0.saturating_sub(end.0)),
        again: options.again,
        retry_for: Some(options.retry_for),
    };
    Ok(Sinks::start_in(mode, directory, config)?.finish(Duration::MAX))
}
