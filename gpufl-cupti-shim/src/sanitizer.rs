//! Keeps CUPTI from failing LeakSanitizer, which a program with AddressSanitizer runs at its exit.

use std::ffi::{c_char, c_int, c_void};
use std::sync::OnceLock;

use cupti_sys::Library;

use crate::loaded;

/// `__lsan_ignore_object`, if the program has it.
static IGNORE: OnceLock<unsafe extern "C" fn(*const c_void)> = OnceLock::new();

/// Has LeakSanitizer pass over an allocation, and all that it points to.
pub fn ignore<T>(allocation: *mut T) -> *mut T {
    // SAFETY: the function only looks the address up.
    IGNORE.get().inspect(|it| unsafe { it(allocation.cast()) });
    allocation
}

/// Defines a wrapper for each of these functions of the C library, which ignores what that allocates.
macro_rules! allocators {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {
        $(unsafe extern "C" fn $name($($argument: $type),*) -> $result {
            // SAFETY: the arguments are passed on as they are.
            ignore(unsafe { libc::$name($($argument),*) })
        })*

        fn allocators() -> Vec<(&'static str, *const ())> {
            vec![$((stringify!($name), $name as _),)* ("posix_memalign", posix_memalign as _)]
        }
    };
}

allocators! {
    fn malloc(bytes: usize) -> *mut c_void;
    fn calloc(count: usize, bytes: usize) -> *mut c_void;
    fn realloc(old: *mut c_void, bytes: usize) -> *mut c_void;
    fn aligned_alloc(alignment: usize, bytes: usize) -> *mut c_void;
    fn strdup(text: *const c_char) -> *mut c_char;
}

unsafe extern "C" fn posix_memalign(to: *mut *mut c_void, alignment: usize, bytes: usize) -> c_int {
    // SAFETY: the arguments are passed on as they are, and on success `to` has been written.
    unsafe {
        let error = libc::posix_memalign(to, alignment, bytes);
        (error == 0).then(|| ignore(*to));
        error
    }
}

/// Hides CUPTI's allocations from LeakSanitizer, since CUPTI leaks a few. It does nothing in a program without it.
///
/// Older sanitizers also wrap `__tls_get_addr`, to guess the bounds of a library's thread-locals. For a block as
/// small as CUPTI 12's they can guess wrongly, and crash. So CUPTI is pointed at the loader's own function.
pub fn exempt(cupti: &Library) -> Option<()> {
    const THREAD_LOCALS: &str = "__tls_get_addr";
    let program = Library::program()?;
    // SAFETY: that is its signature in `lsan_interface.h`, and a sanitizer is never unloaded.
    let _ = IGNORE.set(unsafe { program.function("__lsan_ignore_object") }?);
    let unwrapped = Library::loaded("libc.so.6".as_ref())?.symbol(THREAD_LOCALS);
    let pairs = (allocators().into_iter())
        .chain(unwrapped.map(|it| (THREAD_LOCALS, it.as_ptr().cast_const().cast())))
        .filter_map(|(name, to)| Some((program.symbol(name)?.addr().get(), to.addr())));
    loaded::redirect_references(cupti, &Vec::from_iter(pairs))
}
