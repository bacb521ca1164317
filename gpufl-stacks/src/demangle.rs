//! Readable names for C++ and Rust symbols, at a bounded cost.

mod print;
mod worker;

use std::borrow::Cow;
use std::fmt::Write;
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use self::print::{Bounded, Form};
use self::worker::Worker;

const MAX_MANGLED_BYTES: usize = 16 << 10;
/// What compilers append to the name of a part or a copy of a function.
const SUFFIXES: [&str; 8] = [
    ".cold",
    ".part.",
    ".isra.",
    ".constprop.",
    ".lto_priv.",
    ".llvm.",
    ".localalias",
    "@",
];

/// The full readable form of a C++ or Rust symbol, with its parameters. Any other name comes back
/// as it is. A result over 16 KiB is cut, and ends in `…`.
///
/// The first C++ name starts a child process, which does this work and ends with its parent.
pub fn demangle(name: &str) -> Cow<'_, str> {
    try_demangle(name, Form::Full).map_or(name.into(), Cow::Owned)
}

/// A frame's name: no parameters, return type, version or clone suffix.
pub(crate) fn function_name(symbol: &str) -> String {
    let end = SUFFIXES
        .iter()
        .filter_map(|suffix| symbol.find(suffix))
        .min();
    let name = &symbol[..end.filter(|&end| end > 0).unwrap_or(symbol.len())];
    try_demangle(name, Form::Short).unwrap_or_else(|| name.to_owned())
}

fn try_demangle(name: &str, form: Form) -> Option<String> {
    static WORKER: Mutex<Worker> = Mutex::new(Worker::new());
    // Without this, a C function called `f` would come out as the type `float`.
    if name.len() > MAX_MANGLED_BYTES || !(name.starts_with("_Z") || name.starts_with("_R")) {
        return None;
    }
    let text = match rustc_demangle::try_demangle(name) {
        Ok(symbol) => Bounded::collect(|output| write!(output, "{symbol:#}")),
        Err(_) => {
            let request = [&[form as u8], name.as_bytes()].concat();
            let mut worker = WORKER.lock().unwrap_or_else(PoisonError::into_inner);
            String::from_utf8(worker.call(&request, Instant::now())?).ok()?
        }
    };
    (!text.is_empty()).then_some(text)
}
