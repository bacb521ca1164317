//! Drains the kernel's buffers or the shims' channels, and does nothing else, so that it never waits for
//! unwinding.

mod backlog;
mod channels;
mod kernel;
mod packing;
mod perf;
mod poll;
mod round;
mod shared_ring;
mod sideband;

use std::time::Duration;

pub use self::backlog::{Backlog, Reservation};
pub use self::channels::Channels;
pub use self::kernel::KernelBuffers;
pub use self::packing::{Packers, Waiting};
pub use self::perf::{PerfEvents, Watch};
use self::poll::Poll;
pub use self::round::{Record, Round};
pub use self::shared_ring::SharedRing;
pub use self::sideband::{Change, Sideband};
use crate::clock;

/// The least time between rounds, which bounds the cost of many wake-ups.
const PAUSE: Duration = Duration::from_micros(200);

/// The same while the later stages are behind, since larger rounds cost them less.
const PAUSE_WHEN_BEHIND: Duration = Duration::from_millis(3);

/// How events reach us.
pub enum Transport {
    Ebpf(Box<KernelBuffers>),
    Channels(Channels),
}

pub struct Capture {
    transport: Transport,
    backlog: Backlog,
    behind: bool,
    watermark: u64,
    poll: Poll,
}

impl Capture {
    pub fn new(transport: Transport, backlog: Backlog) -> Self {
        Self {
            transport,
            backlog,
            behind: false,
            watermark: 0,
            poll: Poll::default(),
        }
    }

    /// Waits until there is reason to drain.
    pub fn wait(&mut self) {
        if !self.behind {
            std::thread::sleep(match self.backlog.is_deep() {
                true => PAUSE_WHEN_BEHIND,
                false => PAUSE,
            });
            let timeout_ms = self.poll.timeout_ms(clock::now());
            match &mut self.transport {
                Transport::Ebpf(buffers) => buffers.wait(timeout_ms),
                Transport::Channels(channels) => channels.wait(timeout_ms),
            }
        }
    }

    pub fn drain(&mut self) -> Round {
        let (now, is_full) = (clock::now(), self.backlog.is_full());
        let (drained, has_more) = match &mut self.transport {
            Transport::Ebpf(it) => (it.drain(is_full, &self.backlog), it.has_more_sideband()),
            Transport::Channels(channels) => (channels.drain(is_full), false),
        };
        self.behind = !is_full && (drained.unread_since.is_some() || has_more);
        let read_until = drained.unread_since.map_or(now, |time| time.min(now));
        self.watermark = self.watermark.max(read_until);
        self.poll.note(&drained.calls, now);
        Round {
            now,
            watermark: self.watermark,
            reservation: self.backlog.reserve(size_of::<Round>() + drained.bytes()),
            drained,
        }
    }
}
