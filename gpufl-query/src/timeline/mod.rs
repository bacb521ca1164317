//! When each GPU was busy, idle or not observed, and what its idle time is charged to.
//!
//! Events are swept once in order of start, so only those that are still out of order are held.

pub mod blind;
mod exposure;
mod gaps;
mod model;
mod queue;
mod recorder;
mod registry;
mod strangers;
mod sweep;
mod threads;

pub use self::gaps::IDLE_CAUSES;
pub use self::model::{
    DeviceTime, Event, Occurrences, ProcessUsage, Symptom, Timeline, busy_share,
};
pub use self::recorder::{GapPart, Recorder};
pub use self::sweep::Sweep;
