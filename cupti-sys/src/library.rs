//! A handle from `dlopen`.

use std::ffi::{CStr, CString, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::NonNull;

/// A reference to a shared library, released on drop. It never adds to the global symbol scope.
#[derive(Debug)]
pub struct Library(NonNull<c_void>);

impl Library {
    /// Loads a library, or gives the loader's message.
    ///
    /// # Safety
    /// The library's constructors run.
    pub unsafe fn load(path: &Path) -> Result<Self, String> {
        Self::open(path, libc::RTLD_NOW)
    }

    /// A library that is already in the process, by path or by `SONAME`.
    pub fn loaded(path: &Path) -> Option<Self> {
        Self::open(path, libc::RTLD_LAZY | libc::RTLD_NOLOAD).ok()
    }

    /// The program, with every library whose symbols are global.
    pub fn program() -> Option<Self> {
        // SAFETY: a null name loads nothing.
        NonNull::new(unsafe { libc::dlopen(std::ptr::null(), libc::RTLD_LAZY) }).map(Self)
    }

    fn open(path: &Path, flags: c_int) -> Result<Self, String> {
        let path = CString::new(path.as_os_str().as_bytes()).map_err(|error| error.to_string())?;
        // SAFETY: the path is a C string. Code runs only for `load`, whose caller allows it.
        let handle = unsafe { libc::dlopen(path.as_ptr(), flags | libc::RTLD_LOCAL) };
        NonNull::new(handle).map(Self).ok_or_else(take_error)
    }

    /// The address of a symbol of the library or of its dependencies.
    pub fn symbol(&self, name: &str) -> Option<NonNull<c_void>> {
        let name = CString::new(name).ok()?;
        // SAFETY: the handle is open, and the name is a C string.
        let address = NonNull::new(unsafe { libc::dlsym(self.0.as_ptr(), name.as_ptr()) });
        if address.is_none() {
            // The program must not find our failure in its own `dlerror`.
            take_error();
        }
        address
    }

    /// A symbol, as the function pointer type `F`.
    ///
    /// # Safety
    /// `F` must be the function's type.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Option<F> {
        const { assert!(size_of::<F>() == size_of::<usize>()) };
        // SAFETY: the sizes are equal, and the caller vouches for the type.
        self.symbol(name)
            .map(|address| unsafe { std::mem::transmute_copy(&address) })
    }

    /// The address that it was loaded at, and the tags and values of its dynamic section.
    pub fn dynamic_section(&self) -> Option<(u64, &[[u64; 2]])> {
        // The start of a `struct link_map`.
        let mut map = std::ptr::null::<[u64; 3]>();
        // SAFETY: the handle is open, and the section ends with a tag of zero.
        unsafe {
            libc::dlinfo(
                self.0.as_ptr(),
                libc::RTLD_DI_LINKMAP,
                (&raw mut map).cast(),
            );
            let &[base, _, start] = map.as_ref()?;
            let start = std::ptr::with_exposed_provenance::<[u64; 2]>(start as usize);
            let len = (0..)
                .take_while(|&index| (*start.add(index))[0] != 0)
                .count();
            Some((base, std::slice::from_raw_parts(start, len)))
        }
    }

    /// Keeps the library loaded until the process ends.
    pub fn keep(self) {
        std::mem::forget(self);
    }
}

impl Drop for Library {
    fn drop(&mut self) {
        // SAFETY: the handle is open, and is not used again.
        unsafe { libc::dlclose(self.0.as_ptr()) };
    }
}

fn take_error() -> String {
    // SAFETY: `dlerror` gives null, or a C string that lasts until this thread's next such call.
    unsafe {
        let message = libc::dlerror();
        if message.is_null() {
            return String::new();
        }
        let message = CStr::from_ptr(message).to_string_lossy().into_owned();
        // This frees glibc's copy. Otherwise a check for leaks can find that while the thread is ending.
        libc::dlerror();
        message
    }
}
