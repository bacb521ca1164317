//! The libraries that are already in the process.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use cupti_sys::Library;

use crate::arch::POINTER_RELOCATIONS;

/// Their paths, in the order that they were loaded.
pub fn paths() -> Vec<PathBuf> {
    unsafe extern "C" fn visit(info: *mut libc::dl_phdr_info, _: usize, out: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid `info`, and `out` is the vector below.
        unsafe { (*out.cast::<Vec<PathBuf>>()).extend(path_from((*info).dlpi_name)) };
        0
    }
    let mut paths: Vec<PathBuf> = Vec::new();
    // SAFETY: `visit` expects this vector, which outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut paths).cast()) };
    paths
}

fn holder_of(address: usize) -> Option<libc::Dl_info> {
    // SAFETY: `Dl_info` is plain data, and `dladdr` only compares the address.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(address as *const c_void, &mut info) != 0).then_some(info)
    }
}

/// The base address of the library that holds `address`.
pub fn base_of(address: usize) -> Option<usize> {
    Some(holder_of(address)?.dli_fbase as usize)
}

/// The library that holds `address`. It is `None` for an address in the program itself.
pub fn library_of(address: usize) -> Option<Library> {
    // SAFETY: the name is a C string of the loader's.
    let name = unsafe { CStr::from_ptr(holder_of(address)?.dli_fname) };
    Library::loaded(OsStr::from_bytes(name.to_bytes()).as_ref())
}

/// Has `dlsym` give `to` for the function `name`, which is at `address`. It changes the library's table of
/// symbols, in this process's memory only, and does nothing where the kernel forbids that.
pub fn redirect_symbol(name: &str, address: usize, to: usize) -> Option<()> {
    const RTLD_DL_SYMENT: c_int = 1;
    // SAFETY: the outputs are plain data, and on success point into the library's tables.
    let (place, value) = unsafe {
        let (mut info, mut entry): (libc::Dl_info, _) = (std::mem::zeroed(), std::ptr::null_mut());
        let found = libc::dladdr1(
            address as *const c_void,
            &mut info,
            &mut entry,
            RTLD_DL_SYMENT,
        );
        let symbol = entry
            .cast::<libc::Elf64_Sym>()
            .as_ref()
            .filter(|_| found != 0)?;
        if path_from(info.dli_sname)? != Path::new(name) {
            return None;
        }
        let value = symbol
            .st_value
            .wrapping_add(to.wrapping_sub(address) as u64);
        ((&raw const symbol.st_value).addr() as u64, value)
    };
    overwrite(place, value)
}

/// Changes each pointer that the loader has filled in for the library, from the first address of a pair to the second.
pub fn redirect_references(library: &Library, pairs: &[(usize, usize)]) -> Option<()> {
    let (base, dynamic) = library.dynamic_section()?;
    redirect_pointers(base, dynamic, pairs)
}

/// Does the same for the program, and for each library whose file name does not start with `except`.
///
/// It opens none of them. If a constructor is what starts CUDA, that would run the others too early.
pub fn redirect_everywhere(except: &str, pairs: &[(usize, usize)]) {
    type Request<'a> = (&'a str, &'a [(usize, usize)]);
    unsafe extern "C" fn visit(
        info: *mut libc::dl_phdr_info,
        _: usize,
        data: *mut c_void,
    ) -> c_int {
        // SAFETY: `data` is the request below. The loader passes a valid `info`, and keeps its object mapped.
        unsafe {
            let ((except, pairs), info) = (*data.cast::<Request>(), &*info);
            let path = path_from(info.dlpi_name).unwrap_or_default();
            let headers = std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into());
            if let Some(header) = headers.iter().find(|it| it.p_type == libc::PT_DYNAMIC)
                && !file_name(&path).starts_with(except)
            {
                let start = info.dlpi_addr.wrapping_add(header.p_vaddr) as usize;
                let start = std::ptr::with_exposed_provenance::<[u64; 2]>(start);
                let all = std::slice::from_raw_parts(start, header.p_memsz as usize / 16);
                let used = all.iter().take_while(|[tag, _]| *tag != 0).count();
                redirect_pointers(info.dlpi_addr, &all[..used], pairs);
            }
        }
        0
    }
    let mut request: Request = (except, pairs);
    // SAFETY: `visit` expects this request, which outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut request).cast()) };
}

/// `dynamic` is the dynamic section of the object at `base`, which must stay loaded.
fn redirect_pointers(base: u64, dynamic: &[[u64; 2]], pairs: &[(usize, usize)]) -> Option<()> {
    /// The tags that give the address and the size of each table of relocations.
    const TABLES: [(u64, u64); 2] = [(7, 8), (23, 2)];
    let entry = |tag| Some(dynamic.iter().find(|entry| entry[0] == tag)?[1]);
    for (start, bytes) in TABLES
        .into_iter()
        .filter_map(|(at, len)| entry(at).zip(entry(len)))
        .filter(|&(_, bytes)| bytes > 0)
    {
        // The loader adds the base to these addresses, where the section is writable.
        let start = if start < base { start + base } else { start };
        let start = std::ptr::with_exposed_provenance::<libc::Elf64_Rela>(start as usize);
        // SAFETY: the loader has read this table, and has written a word at the place of each pointer.
        unsafe {
            let table = std::slice::from_raw_parts(start, bytes as usize / size_of_val(&*start));
            for pointer in table
                .iter()
                .filter(|it| POINTER_RELOCATIONS.contains(&(it.r_info as u32)))
            {
                let place = base + pointer.r_offset;
                let found =
                    std::ptr::with_exposed_provenance::<usize>(place as usize).read_unaligned();
                if let Some(&(_, to)) = pairs.iter().find(|(from, _)| *from == found) {
                    overwrite(place, to as u64)?;
                }
            }
        }
    }
    Some(())
}

/// Writes a word, even to a page that is read-only.
fn overwrite(place: u64, value: u64) -> Option<()> {
    let memory = std::fs::File::options()
        .write(true)
        .open("/proc/thread-self/mem");
    memory.ok()?.write_all_at(&value.to_ne_bytes(), place).ok()
}

/// The path that this program was started by, with its symbolic links intact.
pub fn started_as() -> Option<PathBuf> {
    // SAFETY: the entry is zero, or a C string that lasts as long as the process.
    unsafe { path_from(libc::getauxval(libc::AT_EXECFN) as *const _) }
}

pub fn file_name(path: &Path) -> &str {
    path.file_name().and_then(OsStr::to_str).unwrap_or_default()
}

/// # Safety
/// `text` must be null or a C string.
unsafe fn path_from(text: *const libc::c_char) -> Option<PathBuf> {
    // SAFETY: by the caller's promise.
    let bytes = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_bytes())?;
    (!bytes.is_empty()).then(|| OsStr::from_bytes(bytes).into())
}
