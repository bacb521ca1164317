//! Between people and data: escaping, units, times and kernel names.

pub mod escape;
pub mod kernel_name;
pub mod time;
pub mod units;
