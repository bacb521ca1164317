//! Mappings, native unwinding, Python frames and symbols.
//!
//! An [`AddressSpace`] remembers what a process mapped. An [`Unwinder`] turns registers and a copy
//! of the stack into [`Frame`]s, and a [`Symbolizer`] names them. [`python`] describes a process's
//! interpreter, and merges its frames with the native ones.
//!
//! Every file and every byte of a process is untrusted. Files are read with `pread`, a page at a
//! time, and every cache has a fixed size.

mod cache;
mod cubin;
mod demangle;
mod elf;
mod error;
mod open;
pub mod python;
mod space;
mod stack;
mod symbolize;
mod unwind;
pub mod watchdog;
mod x86_64;

pub use cubin::{CubinLines, DeviceLine};
pub use demangle::demangle;
pub use elf::{FileId, ObjectFile, Section, Symbol};
pub use error::Error;
pub use space::{AddressSpace, FileCache, MAX_MAPPINGS, MapRecord, Mapping, Module, parse_maps};
pub use stack::{Check, End, Frame, MAX_FRAMES, Missing, Stack};
pub use symbolize::{Location, Symbolizer};
pub use unwind::Unwinder;
pub use x86_64::Registers;
