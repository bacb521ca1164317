//! The end of sending, for `record` and `agent`.

use std::time::Duration;

use gpufl_sinks::Sinks;

/// Well inside the time that systemd and Kubernetes allow for stopping.
const TIMEOUT: Duration = Duration::from_secs(10);

/// Sends what is left, and says how each sink did. Call it once the store is finished.
pub fn finish(sinks: Sinks, how_to_go_on: &str) {
    for status in sinks.finish(TIMEOUT) {
        if status.finished {
            tracing::info!("{status}");
        } else {
            tracing::warn!("{status}. Nothing is lost: {how_to_go_on}");
        }
    }
}
