//! The subcommands that send a store or receive one, and the flags that choose back ends.

mod collect;
pub mod flags;
mod push;

pub use self::collect::Collect;
pub use self::push::Push;
