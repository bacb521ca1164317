//! Ways to read the process's own memory: with plain loads, and with reads that cannot fault.

use std::fs::File;
use std::os::fd::{AsRawFd, IntoRawFd};

use bytemuck::Pod;
use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::unistd::pipe2;

use crate::channel;

const LINE_BYTES: usize = 1024;
const LINES: usize = 32;

pub trait Memory {
    fn copy(&mut self, address: u64, to: &mut [u8]) -> Option<()>;

    #[inline(always)]
    fn field<T: Pod>(&mut self, object: u64, offset: u16) -> Option<T> {
        let mut value = T::zeroed();
        let address = (object != 0).then(|| object.wrapping_add(offset.into()))?;
        self.copy(address, bytemuck::bytes_of_mut(&mut value))?;
        Some(value)
    }

    /// As [`Memory::field`], of an object that may have been freed.
    fn doubtful_field<T: Pod>(&mut self, object: u64, offset: u16) -> Option<T> {
        self.field(object, offset)
    }
}

pub struct Plain(());

impl Plain {
    /// # Safety
    /// It must be given only null, and objects that are alive.
    pub unsafe fn new() -> Self {
        Self(())
    }
}

impl Memory for Plain {
    #[inline(always)]
    fn copy(&mut self, address: u64, to: &mut [u8]) -> Option<()> {
        let from = std::ptr::with_exposed_provenance(address as usize);
        // SAFETY: by the promise of whoever made `self`.
        unsafe { to.as_mut_ptr().copy_from_nonoverlapping(from, to.len()) };
        Some(())
    }

    /// With eBPF it gives nothing, so the call goes by the probe.
    #[cold]
    fn doubtful_field<T: Pod>(&mut self, object: u64, offset: u16) -> Option<T> {
        channel::current()?;
        let (mut value, address) = (T::zeroed(), object.wrapping_add(offset.into()));
        checked_copy(
            crate::thread::id(),
            address,
            bytemuck::bytes_of_mut(&mut value),
        )?;
        Some(value)
    }
}

/// Has Linux copy the memory, which costs about a microsecond. `tid` is the calling thread's.
pub fn checked_copy(tid: u32, address: u64, to: &mut [u8]) -> Option<()> {
    (direct_copy(tid, address, to).unwrap_or_else(|| file_copy(address, to))).then_some(())
}

/// As [`checked_copy`], for a page of a stack. The top of a fiber's is unknown, so the page may lie past it.
pub fn copy_page(tid: u32, address: u64, to: &mut [u8], is_fiber: bool) -> Option<()> {
    direct_copy(tid, address, to)
        .unwrap_or_else(|| (!is_fiber || is_ordinary(address)) && file_copy(address, to))
        .then_some(())
}

/// Whether a page can be read, and is no guard page and no device's. It is false before Linux 5.14.
fn is_ordinary(address: u64) -> bool {
    // SAFETY: neither call changes what memory holds.
    unsafe {
        let page = address & !(libc::getauxval(libc::AT_PAGESZ) - 1);
        let page = std::ptr::without_provenance_mut(page as usize);
        libc::madvise(page, 1, libc::MADV_POPULATE_READ) == 0
    }
}

/// Whether `process_vm_readv` copied it all, or `None` where that call cannot be used.
fn direct_copy(tid: u32, address: u64, to: &mut [u8]) -> Option<bool> {
    // A seccomp filter may kill for that call, and a thread can gain a filter at any time.
    // SAFETY: it takes no pointers.
    (unsafe { libc::syscall(libc::SYS_prctl, libc::PR_GET_SECCOMP, 0, 0, 0, 0) } == 0)
        .then_some(())?;
    let piece = |start| libc::iovec {
        iov_base: start,
        iov_len: to.len(),
    };
    let from = piece(std::ptr::with_exposed_provenance_mut(address as usize));
    let local = libc::iovec {
        iov_base: to.as_mut_ptr().cast(),
        ..from
    };
    // SAFETY: it writes only to `to`. A sanitizer would check the arguments of glibc's wrapper.
    let copied = unsafe {
        libc::syscall(
            libc::SYS_process_vm_readv,
            tid,
            &local,
            1usize,
            &from,
            1usize,
            0usize,
        )
    };
    match Errno::result(copied) {
        Ok(_) | Err(Errno::EFAULT) => Some(copied == to.len() as i64),
        Err(_) => None,
    }
}

/// Keeps `/proc/self/mem` open during `reads`, if no channel does. A thread with a seccomp filter then needs no pipes.
pub fn with_file<T>(reads: impl FnOnce() -> T) -> T {
    let is_missing = channel::MEMORY.get().is_none();
    let Some(Ok(file)) = is_missing.then(|| File::open("/proc/thread-self/mem")) else {
        return reads();
    };
    channel::MEMORY.set(file.into());
    let result = reads();
    channel::MEMORY.close();
    result
}

/// Whether it copied all, with only the calls that any program uses on files. Unlike `process_vm_readv`, those
/// also read a device's mappings, and `/proc/self/mem` reads guard pages.
fn file_copy(address: u64, to: &mut [u8]) -> bool {
    let Some(file) = channel::MEMORY.get() else {
        return pipe_copy(address, to);
    };
    let (file, len) = (file.as_raw_fd(), to.len());
    // SAFETY: it writes only to `to`. glibc's wrapper would act on a pending `pthread_cancel`.
    unsafe { libc::syscall(libc::SYS_pread64, file, to.as_mut_ptr(), len, address) == len as i64 }
}

/// A process that is not dumpable cannot open its own memory, but a write to a pipe still fails where a load
/// would fault. Each copy has its own pipe, so that threads and signal handlers need no lock.
fn pipe_copy(address: u64, to: &mut [u8]) -> bool {
    let Ok((reader, writer)) = pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK) else {
        return false;
    };
    let (reader, writer) = (reader.into_raw_fd(), writer.into_raw_fd());
    // SAFETY: it writes only to `to`, and closes its own descriptors. glibc's wrappers would act on a pending
    // `pthread_cancel`.
    unsafe {
        let is_whole = to
            .chunks_mut(libc::PIPE_BUF)
            .enumerate()
            .all(|(index, to)| {
                let (from, len) = (
                    address.wrapping_add((index * libc::PIPE_BUF) as u64),
                    to.len(),
                );
                libc::syscall(libc::SYS_write, writer, from, len) == len as i64
                    && libc::syscall(libc::SYS_read, reader, to.as_mut_ptr(), len) == len as i64
            });
        libc::syscall(libc::SYS_close, writer);
        libc::syscall(libc::SYS_close, reader);
        is_whole
    }
}

/// Reads by [`checked_copy`], and keeps what lies around each address.
#[derive(Clone, Copy, bytemuck::Zeroable)]
pub struct Checked {
    tid: u32,
    /// The address of each line, or zero.
    starts: [u64; LINES],
    lines: [[u8; LINE_BYTES]; LINES],
}

impl Checked {
    /// Forgets what was read.
    pub fn fresh(&mut self, tid: u32) -> &mut Self {
        (self.tid, self.starts) = (tid, [0; LINES]);
        self
    }
}

impl Memory for Checked {
    fn copy(&mut self, address: u64, to: &mut [u8]) -> Option<()> {
        let offset = address as usize % LINE_BYTES;
        let (start, index) = (
            address - offset as u64,
            address as usize / LINE_BYTES % LINES,
        );
        if offset + to.len() > LINE_BYTES || start == 0 {
            return checked_copy(self.tid, address, to);
        }
        if self.starts[index] != start {
            self.starts[index] = 0;
            checked_copy(self.tid, start, &mut self.lines[index])?;
            self.starts[index] = start;
        }
        to.copy_from_slice(&self.lines[index][offset..][..to.len()]);
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous, mprotect, munmap};

    use super::*;

    #[test]
    fn a_pipe_copies_more_than_it_holds_and_stops_at_a_guard_page() {
        const BYTES: usize = 1 << 17;
        let bytes = Vec::from_iter((0..BYTES).map(|index| (index % 251) as u8));
        let (length, access) = (2 * BYTES, ProtFlags::PROT_READ | ProtFlags::PROT_WRITE);
        // SAFETY: the mapping is new, and is used only here.
        unsafe {
            let start = mmap_anonymous(
                None,
                length.try_into().unwrap(),
                access,
                MapFlags::MAP_PRIVATE,
            )
            .unwrap();
            start.cast::<u8>().as_ptr().copy_from(bytes.as_ptr(), BYTES);
            mprotect(start.byte_add(BYTES), BYTES, ProtFlags::PROT_NONE).unwrap();
            let (address, mut copy) = (start.addr().get() as u64, vec![0; BYTES - 1]);
            assert!(pipe_copy(address + 1, &mut copy));
            assert!(copy == bytes[1..]);
            for bad in [address + 2, 0, u64::MAX] {
                assert!(!pipe_copy(bad, &mut copy), "{bad:#x}");
            }
            munmap(start, length).unwrap();
        }
    }
}
