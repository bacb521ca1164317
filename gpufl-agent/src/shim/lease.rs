//! Keeps an engine running in the shims of processes that we did not start.
//!
//! The engine's settings carry an expiry time, which is moved on for as long as we live. So a
//! profiler that is killed does not leave the engine on.

use std::time::{Duration, Instant};

use gpufl_abi::engine::EngineSettings;
use gpufl_store::Timestamp;

use super::control::ControlAddress;
use super::requests::Requests;

const LIFETIME: Duration = Duration::from_secs(10);
const RENEWAL_INTERVAL: Duration = Duration::from_millis(250);

pub struct EngineLease {
    settings: EngineSettings,
    renewed: Option<Instant>,
    requests: Requests,
}

impl EngineLease {
    pub fn new(settings: EngineSettings) -> Self {
        Self {
            settings,
            renewed: None,
            requests: Requests::default(),
        }
    }

    /// Asks for the `shims` only if a renewal is due.
    pub fn renew(&mut self, shims: impl FnOnce() -> Vec<ControlAddress>) {
        let is_fresh = self
            .renewed
            .is_some_and(|it| it.elapsed() < RENEWAL_INTERVAL);
        if self.settings.engine == 0 || is_fresh {
            return;
        }
        self.renewed = Some(Instant::now());
        self.settings.expires_ns = Timestamp::now().after(LIFETIME).0 as u64;
        let settings = self.settings;
        self.requests.send(shims(), Duration::ZERO, move |address| {
            let Ok(shim) = address.open() else { return };
            // A job under `gpufl record` has an engine that never expires, and keeps it.
            let is_taken = shim.read().is_ok_and(|control| {
                control.settings.engine.engine != 0 && control.settings.engine.expires_ns == 0
            });
            if !is_taken {
                // The process may have ended.
                let _ = shim.set_engine(&settings);
            }
        });
    }
}
