//! Turns documents and profiles into bytes.

pub mod document;
pub mod flamegraph;
pub mod markdown;
pub mod page;
pub mod path;
pub mod text;
