//! Sends a store to Parca, Pyroscope, OTLP, Arrow Flight and object storage, and receives Flight.
//!
//! A sink never sees capture. It follows the store's files on a thread of its own, and keeps its
//! place in them, so the store is its queue.

mod collect;
mod config;
mod cursor;
mod driver;
mod error;
mod failure;
mod flight;
mod handle;
mod net;
mod profiles;
mod progress;
mod push;
mod secret;
mod sink;
mod upload;
pub mod values;

pub use crate::collect::CollectArgs;
pub use crate::config::{SinkArgs, SinkConfig, SinkKind, SinksConfig};
pub use crate::cursor::Counters;
pub use crate::error::Error;
pub use crate::handle::{SinkStatus, Sinks};
pub use crate::push::PushArgs;
