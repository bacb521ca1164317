//! `--kernel`, with the C++ library's demangler. Rust's would make the shim much larger, for every job.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_int};
use std::path::Path;
use std::ptr::null_mut;
use std::sync::OnceLock;

use cupti_sys::Library;
use regex_lite::Regex;

use crate::{Map, new_map};

const MAX_REMEMBERED: usize = 1 << 16;

type Demangle =
    unsafe extern "C" fn(*const c_char, *mut c_char, *mut usize, *mut c_int) -> *mut c_char;

pub struct Filter(Option<Pattern>);

struct Pattern {
    regex: Regex,
    /// By the name's hash.
    matches: RefCell<Map<u64, bool>>,
}

impl Filter {
    pub fn new(pattern: &[u8]) -> Result<Self, String> {
        if pattern.is_empty() {
            return Ok(Self(None));
        }
        let regex = Regex::new(&String::from_utf8_lossy(pattern));
        Ok(Self(Some(Pattern {
            regex: regex.map_err(|error| format!("--kernel: {error}"))?,
            matches: RefCell::new(new_map()),
        })))
    }

    pub fn selects_all(&self) -> bool {
        self.0.is_none()
    }

    pub fn selects(&self, mangled: &[u8]) -> bool {
        let Some(pattern) = &self.0 else { return true };
        let mut matches = pattern.matches.borrow_mut();
        if matches.len() >= MAX_REMEMBERED {
            matches.clear();
        }
        *matches
            .entry(xxhash_rust::xxh3::xxh3_64(mangled))
            .or_insert_with(|| pattern.matches(mangled))
    }
}

/// It is looked up at the first C++ kernel, by when a program has loaded the library of its choice.
/// Without it, patterns are tried on mangled names, which hold each identifier as it is.
fn demangler() -> Option<Demangle> {
    static FOUND: OnceLock<Option<Demangle>> = OnceLock::new();
    // SAFETY: this is the C++ runtime, the symbol has its ABI's signature, and the library is kept.
    *FOUND.get_or_init(|| unsafe {
        let library = Library::load(Path::new("libstdc++.so.6")).ok()?;
        let function = library.function("__cxa_demangle");
        library.keep();
        function
    })
}

impl Pattern {
    fn matches(&self, mangled: &[u8]) -> bool {
        let Ok(name) = CString::new(mangled) else {
            return false;
        };
        // SAFETY: both names are C strings, and the demangler's is ours to free.
        unsafe {
            let demangle = mangled.starts_with(b"_Z").then(demangler).flatten();
            let readable = demangle.map_or(null_mut(), |demangle| {
                demangle(name.as_ptr(), null_mut(), null_mut(), &mut 0)
            });
            let text = match readable.is_null() {
                true => &name,
                false => CStr::from_ptr(readable),
            };
            let is_match = self.regex.is_match(&text.to_string_lossy());
            libc::free(readable.cast());
            is_match
        }
    }
}
