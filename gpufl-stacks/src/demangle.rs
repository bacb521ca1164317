//! Readable names for C++ and Rust symbols, at a bounded cost.

use std::borrow::Cow;
use std::fmt::{self, Write};

use cpp_demangle::{BorrowedSymbol, DemangleOptions, ParseOptions};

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
pub fn demangle(name: &str) -> Cow<'_, str> {
    try_demangle(name, DemangleOptions::new()).map_or(name.into(), Cow::Owned)
}

/// A frame's name: no parameters, return type, version or clone suffix.
pub(crate) fn function_name(symbol: &str) -> String {
    let end = SUFFIXES
        .iter()
        .filter_map(|suffix| symbol.find(suffix))
        .min();
    let name = &symbol[..end.filter(|&end| end > 0).unwrap_or(symbol.len())];
    let options = DemangleOptions::new().no_params().no_return_type();
    try_demangle(name, options).unwrap_or_else(|| name.to_owned())
}

fn try_demangle(name: &str, options: DemangleOptions) -> Option<String> {
    // Without this, a C function called `f` would come out as the type `float`.
    if name.len() > MAX_MANGLED_BYTES || !(name.starts_with("_Z") || name.starts_with("_R")) {
        return None;
    }
    let mut output = Bounded::default();
    let result = match rustc_demangle::try_demangle(name) {
        Ok(symbol) => write!(output, "{symbol:#}"),
        Err(_) => {
            let parsing = ParseOptions::default().recursion_limit(RECURSION_LIMIT);
            BorrowedSymbol::new_with_options(name.as_bytes(), &parsing)
                .ok()?
                .structured_demangle(&mut output, &options.recursion_limit(RECURSION_LIMIT))
        }
    };
    (result.is_ok() || output.is_full).then_some(output.text)
}

/// Stops a name that grows exponentially through substitutions.
#[derive(Default)]
struct Bounded {
    text: String,
    is_full: bool,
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
