//! Turns a store's tables into profiles, reports and comparisons. It renders nothing.
//!
//! A [`Source`] is a store seen through a [`Selection`]. `scan` reads its events once: `totals` sums
//! them by call site, while `timeline` sweeps them for busy and idle time. A [`Profile`], an
//! [`Analysis`] with its [`report`] and findings, and a [`diff`] are all made from those sums.
//! `steps` finds loops in the `launches` that the sweep logs, and a second scan sums their steady state.
//! A [`trace`] has the single events of chosen steps. Exports that need them all read [`rows`].

mod analysis;
mod coverage;
pub mod diff;
mod error;
mod findings;
pub mod fleet;
pub mod frames;
mod gpu_activity;
mod inside;
mod kernel_name;
mod key;
mod launches;
mod losses;
mod math;
mod memory;
mod metrics;
mod nccl;
mod profile;
mod pytorch;
pub mod report;
mod scan;
mod selection;
mod shapes;
mod short_names;
mod source;
mod steps;
#[cfg(test)]
mod testing;
mod time;
mod timeline;
mod totals;
pub mod trace;
pub mod units;

pub use self::analysis::{Analysis, History, Series};
pub use self::error::Error;
pub use self::frames::View;
pub use self::math::sums::{group_by, total};
pub use self::profile::{Profile, Query, Sample, profile};
pub use self::pytorch::operator_name;
pub use self::selection::{Match, Selection};
pub use self::short_names::ShortNames;
pub use self::source::{RANGE_KEY, Source, StartProgress, rows};
pub use self::time::{Moment, parse_length, rfc3339};
pub use self::timeline::IDLE_CAUSES;
