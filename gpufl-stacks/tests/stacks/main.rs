//! Tests against real compilers, processes and interpreters. They are one binary, to link once.

mod cubin;
mod files;
mod fuzz;
mod harness;
mod history;
mod memory;
mod python;
mod python_layouts;
mod python_walker;
mod symbols;
mod unwinding;
