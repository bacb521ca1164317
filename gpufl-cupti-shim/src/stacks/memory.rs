//! Ways to read the process's own memory: with plain loads, and with reads that cannot fault.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use bytemuck::Pod;
use nix::errno::Errno;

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

/// `/proc/self/mem`, which no seccomp filter can tell from another file. Unlike [`strict_copy`], it also
/// reads guard pages and a device's mappings.
impl Memory for File {
    fn copy(&mut self, address: u64, to: &mut [u8]) -> Option<()> {
        self.read_exact_at(to, address).ok()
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

    /// With eBPF it gives nothing, so the call goes by the probe. The shim then needs no `process_vm_readv`,
    /// which a seccomp filter may kill for.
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
    match strict_copy(tid, address, to) {
        Ok(()) => Some(()),
        Err(Errno::EFAULT) => None,
        // The default seccomp filters of older container runtimes refuse that call.
        Err(_) => {
            let (file, len) = (channel::MEMORY.get()?.as_raw_fd(), to.len());
            // SAFETY: it writes only to `to`. glibc's wrapper would act on a pending `pthread_cancel`.
            let copied =
                unsafe { libc::syscall(libc::SYS_pread64, file, to.as_mut_ptr(), len, address) };
            (copied == len as i64).then_some(())
        }
    }
}

/// As [`checked_copy`], but never through `/proc/self/mem`, which would read on through a guard page.
pub fn strict_copy(tid: u32, address: u64, to: &mut [u8]) -> nix::Result<()> {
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
    match Errno::result(copied)? == to.len() as i64 {
        true => Ok(()),
        false => Err(Errno::EFAULT),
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
