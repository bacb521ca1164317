//! Gives shims their budget and teaches them stacks. It has a thread of its own, since a write to a
//! stuck job can block.

use std::io;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::Duration;

use gpufl_abi::recognition::Pattern;
use gpufl_store::Timestamp;

use super::ControlAddress;
use crate::budget::Budget;

/// How long a request for exactness outlives its maker.
const LEASE: Duration = Duration::from_secs(5);
/// Past this many messages in the queue, new ones are dropped. Their stacks stay on the probe, and
/// budgets are sent again anyway.
const QUEUE_LENGTH: usize = 4096;

/// For stacks, see [`gpufl_abi::recognition`].
#[derive(Clone)]
pub enum Message {
    Pattern(Box<Pattern>),
    Confirm(u64),
    /// The shim's patterns and keys no longer hold.
    Forget,
    /// [`Budget::Off`] expires, so it must be repeated within [`LEASE`].
    Budget(Budget),
}

/// Its thread ends after it is dropped.
pub struct Teacher(SyncSender<(ControlAddress, Message)>);

impl Teacher {
    pub fn start() -> io::Result<Self> {
        let (sender, queue) = sync_channel::<(ControlAddress, Message)>(QUEUE_LENGTH);
        let run = move || {
            for (address, message) in queue {
                let written = address.open().and_then(|shim| match message {
                    Message::Pattern(pattern) => shim.teach(*pattern),
                    Message::Confirm(key) => shim.confirm(key),
                    Message::Forget => shim.forget_stacks(),
                    Message::Budget(Budget::Ppm(ppm)) => shim.set_budget(ppm),
                    Message::Budget(Budget::Off) => {
                        shim.stay_exact_until(Timestamp::now().after(LEASE).0 as u64)
                    }
                });
                if let Err(error) = written {
                    tracing::debug!(
                        "cannot write to the shim of process {}: {error}",
                        address.pid
                    );
                }
            }
        };
        std::thread::Builder::new()
            .name("teach".into())
            .spawn(run)?;
        Ok(Self(sender))
    }

    pub fn send(&self, shims: impl IntoIterator<Item = ControlAddress>, message: &Message) {
        for shim in shims {
            let _ = self.0.try_send((shim, message.clone()));
        }
    }
}
