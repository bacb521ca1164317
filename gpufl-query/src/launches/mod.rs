//! Each process's launches in the order that it made them, kept in bounded memory for finding steps.

mod activity;
mod line;
mod log;
mod long_gaps;
mod model;
mod thin;

pub use self::activity::Activity;
pub use self::line::{Kind, Line, Role};
pub use self::log::Log;
pub use self::long_gaps::{GapLog, IdlePart};
pub use self::model::{Launch, Sequence};
