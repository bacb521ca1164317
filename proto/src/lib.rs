//! The protobuf formats that gpufl writes: their messages, and an encoder for pprof.

mod generated;
pub mod pprof_encoder;

pub use prost::Message;

pub use self::generated::{otlp, parca, perfetto, pprof, pyroscope, rpc};
