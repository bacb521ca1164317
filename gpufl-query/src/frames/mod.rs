//! How stacks are shown: which frames, under what names, and which line is the user's.

mod joined;
mod labels;
mod meaning;
mod source_line;
mod user_code;
mod view;

pub(crate) use self::joined::is_backward;
pub use self::joined::{driver_function, without_capture, without_compiled};
pub use self::labels::{function_label, innermost_module, label, short_label};
pub use self::meaning::is_informative;
pub use self::source_line::SourceLine;
pub(crate) use self::source_line::is_api;
pub use self::user_code::is_user_code;
pub use self::view::View;
pub(crate) use self::view::not_stored;
