//! Stand-ins for functions that std and the unwinder take from a glibc newer than 2.28. `build.rs` has
//! the linker send their callers here.

use std::ffi::{c_char, c_int, c_void};

use crate::arch;

/// Defines `__wrap_NAME`. A `no_mangle` function would be exported to the program.
macro_rules! replace {
    ($($name:ident),*) => {$(
        std::arch::global_asm!(
            concat!(".pushsection .text.__wrap_", stringify!($name), ", \"ax\""),
            concat!(".globl __wrap_", stringify!($name)),
            concat!(".hidden __wrap_", stringify!($name)),
            ".balign 4",
            concat!("__wrap_", stringify!($name), ": ", arch::jump!(), " {}"),
            ".popsection",
            sym $name,
        );
    )*};
}

replace!(stat64, fstat64, gettid, _dl_find_object);

unsafe extern "C" fn stat64(path: *const c_char, out: *mut libc::stat64) -> c_int {
    // SAFETY: the kernel checks the pointers, and on both processors its struct is glibc's.
    unsafe { libc::syscall(libc::SYS_newfstatat, libc::AT_FDCWD, path, out, 0) as c_int }
}

unsafe extern "C" fn fstat64(descriptor: c_int, out: *mut libc::stat64) -> c_int {
    // SAFETY: as above.
    unsafe { libc::syscall(libc::SYS_fstat, descriptor, out) as c_int }
}

extern "C" fn gettid() -> libc::pid_t {
    // SAFETY: the call takes no arguments.
    unsafe { libc::syscall(libc::SYS_gettid) as libc::pid_t }
}

/// The start of glibc's `struct dl_find_object`. The unwinder reads only `eh_frame`.
#[repr(C)]
struct FoundObject {
    unused: [usize; 4],
    eh_frame: usize,
}

/// Finds the unwind tables of the object that holds `address`. Zero means success.
unsafe extern "C" fn _dl_find_object(address: usize, found: *mut FoundObject) -> c_int {
    struct Search {
        address: u64,
        eh_frame: Option<u64>,
    }
    unsafe extern "C" fn visit(
        info: *mut libc::dl_phdr_info,
        _: usize,
        data: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a valid `info` with its headers, and `data` is the search below.
        let (base, headers, search) = unsafe {
            let headers = std::slice::from_raw_parts((*info).dlpi_phdr, (*info).dlpi_phnum.into());
            ((*info).dlpi_addr, headers, &mut *data.cast::<Search>())
        };
        let of_type = |kind| headers.iter().filter(move |header| header.p_type == kind);
        let offset = search.address.wrapping_sub(base);
        let holds = |load: &libc::Elf64_Phdr| offset.wrapping_sub(load.p_vaddr) < load.p_memsz;
        if !of_type(libc::PT_LOAD).any(holds) {
            return 0;
        }
        let table = of_type(libc::PT_GNU_EH_FRAME).next();
        search.eh_frame = table.map(|header| base.wrapping_add(header.p_vaddr));
        1
    }
    let mut search = Search {
        address: address as u64,
        eh_frame: None,
    };
    // SAFETY: `visit` expects this search, and the unwinder passes a writable `found`.
    unsafe {
        libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast());
        let Some(eh_frame) = search.eh_frame else {
            return -1;
        };
        found.write(FoundObject {
            unused: [0; 4],
            eh_frame: eh_frame as usize,
        });
    }
    0
}

#[cfg(test)]
mod tests {
    use crate::guard;

    #[test]
    fn the_linked_in_unwinder_catches_a_panic() {
        assert_eq!(
            guard::catch(|| std::panic::resume_unwind(Box::new(()))),
            None::<()>
        );
    }

    #[test]
    fn the_stand_ins_answer_as_glibc_does() {
        // SAFETY: the struct is plain data, and the path is a C string.
        unsafe {
            let mut status: libc::stat64 = std::mem::zeroed();
            assert_eq!(libc::stat64(c"/".as_ptr(), &mut status), 0);
            assert_eq!(status.st_mode & libc::S_IFMT, libc::S_IFDIR);
            assert_eq!(libc::fstat64(-1, &mut status), -1);
        }
        assert_eq!(
            std::io::Error::last_os_error().raw_os_error(),
            Some(libc::EBADF)
        );
    }
}
