//! ELF files, read lazily and never trusted.

mod file;
mod handle;
mod reader;
mod source;
mod symbols;

pub use self::file::{ObjectFile, Section};
pub(crate) use self::handle::Stamp;
pub(crate) use self::reader::{BoundedSection, Reader};
pub use self::source::FileId;
pub(crate) use self::source::Source;
pub use self::symbols::Symbol;
pub(crate) use self::symbols::SymbolTable;
