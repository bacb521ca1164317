//! The arithmetic under the analysis. Nothing here reads or prints.

pub mod intervals;
pub mod occupancy;
pub mod sketch;
pub mod sums;
