//! `--kernel`, with the C library's regular expressions and the C++ library's demangler. Rust's would
//! make the shim several times larger, for every job.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};
use std::path::Path;
use std::ptr::null_mut;
use std::sync::OnceLock;

use cupti_sys::Library;

use super::tools::Outcome;
use crate::{Map, new_map};

const MAX_REMEMBERED: usize = 1 << 16;

type Demangle =
    unsafe extern "C" fn(*const c_char, *mut c_char, *mut usize, *mut c_int) -> *mut c_char;

pub struct Filter(Option<Pattern>);

struct Pattern {
    compiled: Box<libc::regex_t>,
    /// By the name's hash.
    verdicts: RefCell<Map<u64, bool>>,
}

// SAFETY: a compiled pattern belongs to no thread.
unsafe impl Send for Pattern {}

impl Filter {
    pub fn new(pattern: &[u8]) -> Outcome<Self> {
        if pattern.is_empty() {
            return Ok(Self(None));
        }
        let source = CString::new(pattern).map_err(|error| error.to_string())?;
        // SAFETY: `regcomp` fills the zeroed struct.
        unsafe {
            let mut compiled = Box::new(std::mem::zeroed());
            if libc::regcomp(
                &mut *compiled,
                source.as_ptr(),
                libc::REG_EXTENDED | libc::REG_NOSUB,
            ) != 0
            {
                return Err("--kernel is not a POSIX extended regular expression".into());
            }
            Ok(Self(Some(Pattern {
                compiled,
                verdicts: RefCell::new(new_map()),
            })))
        }
    }

    pub fn selects_all(&self) -> bool {
        self.0.is_none()
    }

    pub fn selects(&self, mangled: &[u8]) -> bool {
        let Some(pattern) = &self.0 else { return true };
        let mut verdicts = pattern.verdicts.borrow_mut();
        if verdicts.len() >= MAX_REMEMBERED {
            verdicts.clear();
        }
        *verdicts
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
            let text = if readable.is_null() {
                name.as_ptr()
            } else {
                readable
            };
            let result = libc::regexec(&*self.compiled, text, 0, null_mut(), 0);
            libc::free(readable.cast());
            result == 0
        }
    }
}

impl Drop for Pattern {
    fn drop(&mut self) {
        // SAFETY: it was compiled, and is not used again.
        unsafe { libc::regfree(&mut *self.compiled) };
    }
}
