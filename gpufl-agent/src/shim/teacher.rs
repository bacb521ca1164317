//! Writes to the shims' inboxes, on a thread of its own: a write to a stuck job can block.

use std::io;
use std::sync::mpsc::{SyncSender, sync_channel};

use gpufl_abi::recognition::Pattern;

use super::ControlAddress;

/// Past this many messages in the queue, new ones are dropped. Their stacks stay on the probe.
const QUEUE_LENGTH: usize = 4096;

/// See [`gpufl_abi::recognition`].
#[derive(Clone)]
pub enum Message {
    Pattern(Box<Pattern>),
    Confirm(u64),
    /// The shim's patterns and keys no longer hold.
    Forget,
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
                });
                if let Err(error) = written {
                    tracing::debug!("cannot teach process {} a stack: {error}", address.pid);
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
