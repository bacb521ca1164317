//! Emit, parse and attach to SystemTap (USDT) probes.
//!
//! A program declares probes with [`probe!`]. With the `trace` feature, a tracer finds them in any
//! ELF file, decodes their arguments, and attaches an eBPF program with the probe's semaphore.

#![cfg_attr(not(feature = "trace"), no_std)]

#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
mod arch;
mod emit;

pub use emit::Semaphore;

#[cfg(feature = "trace")]
mod argument;
#[cfg(feature = "trace")]
pub mod attach;
#[cfg(feature = "trace")]
mod location;
#[cfg(feature = "trace")]
mod note;

#[cfg(feature = "trace")]
pub use argument::{Argument, ArgumentError, parse_arguments};
#[cfg(feature = "trace")]
pub use location::{Base, Location, Register};
#[cfg(feature = "trace")]
pub use note::{NoteError, Probe, parse_note, probes, probes_in_file};
