//! The formats that hold single events, where a profile holds their sums.

pub mod ndjson;
pub mod perfetto;
pub mod pprof;
