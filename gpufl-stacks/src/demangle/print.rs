//! Prints a demangled name, up to a limit on its length.

use std::fmt::{self, Write};

use cpp_demangle::{BorrowedSymbol, DemangleOptions, ParseOptions};

const MAX_NAME_BYTES: usize = 16 << 10;
/// Deep enough for the templates of PyTorch and CUTLASS, which the crate's defaults refuse.
const RECURSION_LIMIT: u32 = 256;

#[derive(Clone, Copy)]
pub(super) enum Form {
    Full,
    Short,
}

/// Runs in the worker process. A request is a [`Form`] and a name, and an empty answer means failure.
pub(super) fn demangle_cpp(request: &[u8]) -> Vec<u8> {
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
pub(super) struct Bounded {
    text: String,
    is_full: bool,
}

impl Bounded {
    /// What `write` writes, or nothing if it fails for a reason of its own.
    pub fn collect(write: impl FnOnce(&mut Self) -> fmt::Result) -> String {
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
