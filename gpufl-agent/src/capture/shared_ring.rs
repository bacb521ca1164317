//! The ring of a process's channel, mapped here.

use std::fs::File;
use std::ptr::NonNull;

use anyhow::ensure;
use gpufl_abi::channel::Ring;
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::mman::{self, MapFlags, ProtFlags};

#[derive(Debug, PartialEq, Eq)]
pub struct SharedRing(NonNull<Ring>);

// SAFETY: a ring is made to be shared.
unsafe impl Send for SharedRing {}
// SAFETY: the same.
unsafe impl Sync for SharedRing {}

impl SharedRing {
    pub(super) fn map(file: &File) -> anyhow::Result<Self> {
        let seals = SealFlag::from_bits_retain(fcntl(file, FcntlArg::F_GET_SEALS)?);
        let is_whole = file.metadata()?.len() == size_of::<Ring>() as u64;
        ensure!(
            is_whole && seals.contains(SealFlag::F_SEAL_SHRINK),
            "its shim is of another version"
        );
        let (len, access) = (
            size_of::<Ring>().try_into()?,
            ProtFlags::PROT_READ | ProtFlags::PROT_WRITE,
        );
        // SAFETY: the mapping is new, and the file cannot shrink under it.
        let ring = unsafe { mman::mmap(None, len, access, MapFlags::MAP_SHARED, file, 0) };
        Ok(Self(ring?.cast()))
    }
}

impl std::ops::Deref for SharedRing {
    type Target = Ring;

    fn deref(&self) -> &Ring {
        // SAFETY: it is mapped until we are dropped, and any bytes are a ring.
        unsafe { self.0.as_ref() }
    }
}

impl Drop for SharedRing {
    fn drop(&mut self) {
        // SAFETY: nothing borrows the mapping any more.
        let _ = unsafe { mman::munmap(self.0.cast(), size_of::<Ring>()) };
    }
}
