//! gpufl's stored data: Arrow schemas, Parquet writing, reading and retention.
//!
//! ```
//! use gpufl_store::*;
//!
//! # let directory = tempfile::tempdir()?;
//! let now = Timestamp::now();
//! let recording = Recording::new("node-1", "record", now);
//! let mut writer = Writer::open(&directory, recording, WriterOptions::default())?;
//! writer.push(&Loss { time: now, reason: "cupti_dropped", count: 3, detail: None, process: None });
//! writer.finish(now)?;
//!
//! let store = Store::open(&[&directory])?;
//! for batch in store.scan(Table::Losses).columns(&["reason", "count"]).batches()? {
//!     let batch = batch?;
//!     let losses = LossColumns::new(&batch);
//!     assert_eq!((losses.reason.get(0), losses.count.get(0)), ("cupti_dropped", 3));
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

pub mod column;
pub mod coverage_state;
mod directory;
mod error;
mod fault;
mod format;
mod ids;
mod layout;
mod lookup;
mod names;
mod raw_since;
mod read;
mod state;
mod tables;
#[cfg(test)]
mod tests;
mod write;

pub use arrow_array::RecordBatch;

pub use crate::directory::Access;
pub use crate::error::{Error, Result};
pub use crate::ids::{Bits, Date, ProcessId, RecordingId, StackId, Timestamp};
pub use crate::layout::SegmentId;
pub use crate::lookup::{Device, Frame, Labels, Process, Recording, Stack};
pub use crate::names::*;
pub use crate::read::{Batches, Bucket, Outline, Part, Scan, Skipped, Store};
pub use crate::state::StateFile;
pub use crate::tables::*;
pub use crate::write::aggregate::{AGGREGATE_INTERVAL, LONGEST_REST};
pub use crate::write::coverage::CUT_SHORT;
pub use crate::write::{Limits, Line, Replica, Retention, RollupFile, Rollups};
pub use crate::write::{STORE_WRITE_FAILED, Writer, WriterOptions};
