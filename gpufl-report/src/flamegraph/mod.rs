//! Turns profiles and comparisons into folded stacks and flame graphs.

pub mod diff;
pub mod folded;
pub mod path;
