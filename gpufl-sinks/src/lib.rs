//! Sends a store to Parca, Pyroscope, OTLP, Arrow Flight and object storage, receives Flight, and
//! reads object storage back.
//!
//! A sink never sees capture. It follows the store's files on a thread of its own, and keeps its
//! place in them, so the store is its queue.

mod collect;
mod config;
mod cursor;
mod download;
mod error;
mod failure;
mod flight;
mod handle;
mod net;
mod profiles;
mod progress;
mod push;
mod secret;
mod sent;
mod sink;
mod status;
mod upload;
mod worker;

pub use crate::collect::{Collector, CollectorConfig};
pub use crate::config::{SinkConfig, SinkKind, SinksConfig};
pub use crate::cursor::Counters;
pub use crate::download::open_bucket;
pub use crate::error::Error;
pub use crate::handle::Sinks;
pub use crate::push::{PushOptions, push};
pub use crate::secret::CredentialSource;
pub use crate::status::SinkStatus;
