//! Reading memory, and the few tricks that keep the compiler's output within the verifier's sight.

use core::arch::asm;
use core::mem::MaybeUninit;

use aya_ebpf::helpers::generated::{
    bpf_copy_from_user, bpf_probe_read_kernel, bpf_probe_read_user,
};
use bytemuck::Pod;

/// Copies `len` bytes of the process's memory. It fails on a page that is not resident.
///
/// # Safety
/// `to` must have room for `len` bytes.
#[inline(always)]
pub unsafe fn copy_user(to: *mut u8, from: u64, len: usize) -> bool {
    // SAFETY: the helper checks `from`, and the caller vouches for `to`.
    unsafe { bpf_probe_read_user(to.cast(), len as u32, from as *const _) == 0 }
}

/// Reads one value from the process.
#[inline(always)]
pub fn user<T: Pod>(address: u64) -> Option<T> {
    let mut value = MaybeUninit::<T>::uninit();
    // SAFETY: `value` has the size given, the helper fills it, and any bytes are a `T`.
    unsafe {
        copy_user(value.as_mut_ptr().cast(), address, size_of::<T>()).then(|| value.assume_init())
    }
}

/// Reads a field of a kernel struct, or zeroes.
#[inline(always)]
pub fn kernel<T: Pod>(base: u64, offset: u32) -> T {
    let mut value = MaybeUninit::<T>::uninit();
    let address = base.wrapping_add(offset.into());
    // SAFETY: the helper checks the address, and fills `value` even when it fails.
    unsafe {
        bpf_probe_read_kernel(
            value.as_mut_ptr().cast(),
            size_of::<T>() as u32,
            address as *const _,
        );
        value.assume_init()
    }
}

/// Makes a page of the process resident. Only a sleepable program may call it.
#[inline(always)]
pub fn touch(address: u64) -> bool {
    let mut byte = 0u8;
    // SAFETY: the helper checks the address, and `byte` has the size given.
    unsafe { bpf_copy_from_user((&raw mut byte).cast(), 1, address as *const _) == 0 }
}

/// A global function's pointer argument, which the verifier takes to be nullable.
#[inline(always)]
pub fn checked<'a, T>(pointer: *const T) -> Option<&'a T> {
    // SAFETY: the verifier refuses a caller that passes anything but null or a whole `T`.
    unsafe { pointer.as_ref() }
}

/// As [`checked`]. Callers pass a reference that they do not use during the call.
#[inline(always)]
pub fn checked_mut<'a, T>(pointer: *mut T) -> Option<&'a mut T> {
    // SAFETY: as above.
    unsafe { pointer.as_mut() }
}

/// An address as a number. The verifier still takes a cast for a pointer, but not a copy that a
/// helper has made.
#[inline(always)]
pub fn address_of<T>(value: &T) -> u64 {
    let address = core::ptr::from_ref(value);
    kernel((&raw const address).expose_provenance() as u64, 0)
}

/// `*to = *from`, a word at a time. The compiler would load it all first, and spill to the stack.
#[inline(always)]
pub fn assign<T: Pod>(to: &mut T, from: &T) {
    const { assert!(align_of::<T>() == 8) };
    let (to, from) = (
        core::ptr::from_mut(to).cast::<u64>(),
        core::ptr::from_ref(from).cast::<u64>(),
    );
    for word in 0..size_of::<T>() / 8 {
        // SAFETY: the word is inside both values, and aligned.
        unsafe { to.add(word).write_volatile(from.add(word).read_volatile()) };
    }
}

/// Reads a value that changes behind the compiler's back.
#[inline(always)]
pub fn volatile<T: Copy>(value: &T) -> T {
    // SAFETY: a reference is valid for reads.
    unsafe { core::ptr::read_volatile(value) }
}

/// Adds to a counter that other programs may be adding to.
#[inline(always)]
pub fn atomic_add(counter: &mut u64, amount: u64) {
    // SAFETY: the reference is valid and aligned.
    unsafe { asm!("lock *(u64 *)({0} + 0) += {1}", in(reg) counter, in(reg) amount) };
}

/// `value.min(MAX)`, in a form whose bound the verifier sees. The compiler would compare one
/// register and use its copy, or drop a comparison that it can prove needless.
#[inline(always)]
pub fn at_most<const MAX: usize>(mut value: usize) -> usize {
    // SAFETY: it touches one register.
    unsafe {
        asm!("if {0} <= {max} goto +1", "{0} = {max}", inout(reg) value, max = const MAX, options(pure, nomem));
        core::hint::assert_unchecked(value <= MAX);
    }
    value
}
