//! Renders what `gpufl-query` works out.
//!
//! `sections` arranges a report or a comparison into a `document`, which `text`, `markdown` and
//! `html` print. [`export`] writes other tools' formats, and [`top`] is the terminal UI. Names come
//! from the profiled program, so each renderer escapes them for its own medium.

pub mod diff;
mod document;
mod error;
mod escape;
pub mod export;
mod fit;
mod flamegraph;
pub mod fleet;
mod html;
mod markdown;
pub mod report;
mod sections;
mod terminal;
mod text;
pub mod top;

pub use self::error::Error;
pub use self::escape::plain;
pub use self::report::summary;
pub use self::terminal::{Screen, show_progress};
