//! Mappings, native unwinding, Python frames and symbols.
//!
//! An [`AddressSpace`] remembers what a process mapped. An [`Unwinder`] turns registers and a copy
//! of the stack into [`Frame`]s, and a [`Symbolizer`] names them. [`python`] describes a process's
//! interpreter, and merges its frames with the native ones.
//!
//! Every file and every byte of a process is untrusted. Files are read with `pread`, a page at a
//! time, and every cache has a fixed size.

#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
mod arch;
mod cache;
mod cubin;
mod demangle;
mod elf;
mod error;
mod open;
pub mod python;
mod space;
mod stack;
mod stub;
mod symbolize;
mod unwind;
pub mod watchdog;

pub use cubin::{CubinLines, DeviceLine};
pub use demangle::demangle;
pub use elf::{FileId, ObjectFile, Section, Symbol};
pub use error::Error;
pub use space::{AddressSpace, FileCache, MAX_MAPPINGS, MapRecord, Mapping, Module, parse_maps};
pub use stack::{Check, End, Frame, MAX_FRAMES, Missing, Registers, Stack};
pub use symbolize::{Location, Symbolizer};
pub use unwind::Unwinder;
