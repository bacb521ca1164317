//! gpufl's stored data: Arrow schemas, Parquet writing, reading and retention.
//!
//! The Writer and the reader (`Store`) have these signatures:
//!
//! ```text
//! # gpufl-store API (everything is re-exported at the crate root; row types: gpufl-store/src/tables/*.rs, lookup.rs)
//! 
//! ## Writing
//! Rows BORROW lookups (&Process, &Stack, &Device; keep them in Rc or a map); the Writer stores each before first use on each date. It fills host and recording_id.
//!     let recording = Recording::new(host, "record", now);            // .settings: Labels
//!     let mut options = WriterOptions::default();                      // pub fields: create_new: bool, access: Access{owner: Option<u32>, group: Option<u32>, file_mode: u32 (0o640)}, retention: Option<Retention>, segment_bytes, segment_age
//!     let mut w = Writer::open(dir, recording, options)?;              // create_new: dir must be absent or empty, else Error::Exists
//!     let stack = Stack::new(vec![Frame::new(FrameKind::Native, "main")]);   // hashes once; cheap to clone
//!     let process = Process { id: ProcessId::new(boot_id, pid, birth), pid, name, start, labels };
//!     w.push(&Kernel { .., process: &process, stack: &stack, device: &device });  // infallible. Also Transfer, GraphReplay, Wait (table syncs), Allocation, UntimedLaunch, CpuSample, Range, ResourceName, Coverage, Loss, DeviceMetric, ProcessMetric, HostMetric
//!     w.aggregate(&Contribution {..});                                 // only gpu-idle / stalls
//!     w.flush(now)?;   // each second. An Err (disk full) is for logging: go on; dropped rows become losses `store_write_failed`
//!     w.finish(now)?;  // everything to Parquet
//!     range_path([(domain, name), ..]) -> String ("a > b@NCCL", RANGE_SEPARATOR); transfer_operation(direction); Timestamp(i64 ns UTC), Timestamp::now()
//! Coverage rows are closed intervals (start, duration_ns): write one at each state change, at exit, and every ~10 s.
//! 
//! ## Reading
//!     let store = Store::open(&[dir, ..])?;                            // Send + Sync; every scan lists files afresh
//!     let scan = store.scan(Table::Kernels).columns(&["start", "name"]).since(t).until(t);   // time only PRUNES (keeps rows that overlap): filter rows yourself
//!     for batch in scan.batches()? { let batch = batch?; let c = KernelColumns::new(&batch); for i in 0..batch.num_rows() { c.start.get(i); c.duration_ns.get(i) /*Option*/; c.name.get(i); c.name.key(i) /* + key_count(), text(key) */ } }
//!     let parts: Vec<Part> = scan.parts()?;   // one per file, in (date, recording, sequence) order; Send + Sync; part.bytes() for progress; part.batches() -> impl Iterator<Item = Result<RecordBatch>>
//!     store.stacks()? -> HashMap<StackId, Stack>; store.processes()? -> HashMap<ProcessId, (Process, host String)>; store.devices()? -> HashMap<String, Device>; store.recordings()? -> Vec<Recording>
//!         (on a live store load lookups AFTER scanning events; or scan Table::Stacks yourself: StackColumns::get(row))
//!     store.raw_since()? -> Option<Timestamp>  // raw events are complete from here (a multiple of AGGREGATE_INTERVAL); use aggregates before it
//!     store.skipped() -> Vec<Skipped{path, reason}>  // damaged or foreign files met so far; print them
//! Errors (Error, thiserror): wrong path, not a store, newer format.
//! Aggregates = what the Writer derives: gpu-time: kernels (op = name) + transfers (op = transfer_operation) + graph_replays (op = GRAPH_REPLAY), null durations add 0; launches: kernels + graph_replays + untimed_launches (op = name); sync-wait: syncs; transfer-bytes: transfers except memsets; alloc-bytes: allocations not freed; cpu-time: period_ns. All times weight.
//! ```

pub mod column;
mod ids;
mod lookup;
mod names;
mod tables;

pub use arrow_array::RecordBatch;

pub use crate::ids::{Bits, Date, ProcessId, RecordingId, StackId, Timestamp};
pub use crate::lookup::{Device, Frame, Labels, Process, Recording, Stack};
pub use crate::names::*;
pub use crate::tables::*;
