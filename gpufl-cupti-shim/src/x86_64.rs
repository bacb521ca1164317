//! What is specific to x86-64: the registers, and stand-ins for functions that std and the unwinder
//! take from a glibc newer than 2.28. `build.rs` has the linker send their callers here.

use std::ffi::{c_char, c_int, c_void};

use gpufl_abi::call::Registers;

/// `R_X86_64_64`, `R_X86_64_GLOB_DAT` and `R_X86_64_JUMP_SLOT`, which each store a symbol's address.
pub const POINTER_RELOCATIONS: [u32; 3] = [1, 6, 7];

/// The calling function's registers. They serve for unwinding until it returns.
#[inline(always)]
pub fn registers() -> Registers {
    let (ip, sp, fp);
    // SAFETY: it only copies registers. Without `nostack`, the function's frame is set up by then.
    unsafe {
        std::arch::asm!(
            "mov rcx, rbp",
            "lea rax, [rip]",
            "mov rdx, rsp",
            out("rcx") fp,
            out("rax") ip,
            out("rdx") sp,
            options(nomem, preserves_flags),
        );
    }
    Registers { ip, sp, fp }
}

/// The registers of the code that a signal interrupted.
pub fn interrupted(context: &libc::ucontext_t) -> Registers {
    let register = |index: c_int| context.uc_mcontext.gregs[index as usize] as u64;
    Registers {
        ip: register(libc::REG_RIP),
        sp: register(libc::REG_RSP),
        fp: register(libc::REG_RBP),
    }
}

/// Defines a stand-in for any function whose arguments are all integers. It calls `$on_entry` with its
/// caller's [`Registers`], as if that were still in the call instruction, and jumps to the result.
macro_rules! entry_stub {
    ($name:ident, $on_entry:ident) => {
        #[unsafe(naked)]
        extern "C" fn $name() {
            std::arch::naked_asm!(
                ".cfi_startproc",
                "endbr64",
                "mov rax, [rsp]; dec rax",
                "lea r11, [rsp + 8]",
                ".irp register, rdi, rsi, rdx, rcx, r8, r9, rbp, r11, rax",
                r"push \register; .cfi_adjust_cfa_offset 8",
                ".endr",
                "mov rdi, rsp",
                "call {}",
                "add rsp, 24; .cfi_adjust_cfa_offset -24",
                ".irp register, r9, r8, rcx, rdx, rsi, rdi",
                r"pop \register; .cfi_adjust_cfa_offset -8",
                ".endr",
                "jmp rax",
                ".cfi_endproc",
                sym $on_entry,
            )
        }
    };
}
pub(crate) use entry_stub;

/// Defines `__wrap_NAME`. A `no_mangle` function would be exported to the program.
macro_rules! replace {
    ($($name:ident),*) => {$(
        std::arch::global_asm!(
            concat!(".pushsection .text.__wrap_", stringify!($name), ", \"ax\""),
            concat!(".globl __wrap_", stringify!($name)),
            concat!(".hidden __wrap_", stringify!($name)),
            concat!("__wrap_", stringify!($name), ": jmp {}"),
            ".popsection",
            sym $name,
        );
    )*};
}

replace!(stat64, fstat64, gettid, _dl_find_object);

unsafe extern "C" fn stat64(path: *const c_char, out: *mut libc::stat64) -> c_int {
    // SAFETY: the kernel checks the pointers, and on x86-64 its struct is glibc's.
    unsafe { libc::syscall(libc::SYS_stat, path, out) as c_int }
}

unsafe extern "C" fn fstat64(descriptor: c_int, out: *mut libc::stat64) -> c_int {
    // SAFETY: as above.
    unsafe { libc::syscall(libc::SYS_fstat, descriptor, out) as c_int }
}

extern "C" fn gettid() -> libc::pid_t {
    // SAFETY: the call takes no arguments.
    unsafe { libc::syscall(libc::SYS_gettid) as libc::pid_t }
}

/// The start of glibc's `struct dl_find_object`. On x86-64 the unwinder reads only `eh_frame`.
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
