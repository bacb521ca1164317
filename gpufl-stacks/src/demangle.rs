//! Readable names for C++ and Rust symbols, at a bounded cost.

mod worker;

use std::borrow::Cow;
use std::fmt::{self, Write};
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use cpp_demangle::{BorrowedSymbol, DemangleOptions, ParseOptions};

use self::worker::Worker;

const MAX_MANGLED_BYTES: usize = 16 << 10;
const MAX_NAME_BYTES: usize = 16 << 10;
/// Deep enough for the templates of PyTorch and CUTLASS, which the crate's defaults refuse.
const RECURSION_LIMIT: u32 = 256;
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

#[derive(Clone, Copy)]
enum Form {
    Full,
    Short,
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

/// The worker's job. A request is a [`Form`] and a name, and an empty answer means failure.
fn demangle_cpp(request: &[u8]) -> Vec<u8> {
    let text = Bounded::collect(|output| {
        let (&form, name) = request.split_first().ok_or(fmt::Error)?;
        let mut options = DemangleOptions::new().recursion_limit(RECURSION_LIMIT);
        if form == Form::Short as u8 {
            options = options.no_params().no_return_type();
        }
        let parsing = ParseOptions::default().recursion_limit(RECURSION_LIMIT);
        let symbol = BorrowedSymbol::new_with_options(name, &parsing).map_err(|_| fmt::Error)?;
        symbol.structured_demangle(output, &options)
    });
    text.into_bytes()
}

/// Stops a name that grows exponentially through substitutions.
#[derive(Default)]
struct Bounded {
    text: String,
    is_full: bool,
}

impl Bounded {
    /// What `write` writes, or nothing if it fails for a reason of its own.
    fn collect(write: impl FnOnce(&mut Self) -> fmt::Result) -> String {
        let mut output = Self::default();
        if write(&mut output).is_err() && !output.is_full {
            output.text.clear();
        }
        output.text
    }
}

impl Write for Bounded {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        if !self.is_full && self.text.len() + text.len() <= MAX_NAME_BYTES {
            self.text.push_str(text);
            return Ok(());
        }
        if !std::mem::replace(&mut self.is_full, true) {
            self.text.push('…');
        }
        Err(fmt::Error)
    }
}
