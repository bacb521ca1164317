//! What is specific to arm64: registers, the calling convention, and signed return addresses.

use core::mem::offset_of;

use aya_ebpf::bindings::{pt_regs, user_pt_regs};
use aya_ebpf::helpers::generated::{bpf_get_current_task_btf, bpf_task_pt_regs};
use gpufl_abi::call::Registers;
use gpufl_abi::ring::trampoline_tag;
use gpufl_abi::torch::MAX_ARGUMENTS;

use crate::maps::config;
use crate::memory::{self, volatile};
use crate::task;

const FRAME_POINTER: usize = 29;
const LINK_REGISTER: usize = 30;
const REGISTER_ARGUMENTS: usize = 8;
/// The C library's struct for a thread ends at the thread pointer, and is smaller than this.
const MAX_PTHREAD_BYTES: u64 = 3072;

/// The registers at a probe.
#[derive(Clone, Copy)]
pub struct Probe<'a>(&'a user_pt_regs);

impl Probe<'_> {
    #[inline(always)]
    pub fn new(context: *mut pt_regs) -> Self {
        // SAFETY: a probe's context starts with these registers, for as long as the program runs.
        Self(unsafe { &*context.cast() })
    }

    /// At a function's entry: the registers of its caller, as if still in the call instruction.
    #[inline(always)]
    pub fn caller(self) -> Option<Registers> {
        Some(Registers {
            ip: true_return(volatile(&self.0.regs[LINK_REGISTER])).wrapping_sub(1),
            sp: volatile(&self.0.sp),
            fp: volatile(&self.0.regs[FRAME_POINTER]),
        })
    }

    /// At a function's entry or a USDT probe: an integer argument.
    #[inline(always)]
    pub fn argument<const INDEX: usize>(self) -> u64 {
        match INDEX.checked_sub(REGISTER_ARGUMENTS) {
            None => volatile(&self.0.regs[INDEX]),
            Some(word) => memory::user(volatile(&self.0.sp) + 8 * word as u64).unwrap_or(0),
        }
    }

    /// At a function's return: its integer result.
    #[inline(always)]
    pub fn result(self) -> u64 {
        self.argument::<0>()
    }

    /// At a function's entry: the integer arguments in registers, and if asked those on the stack.
    /// Returns whether they could be read.
    #[inline(always)]
    pub fn arguments(self, to: &mut [u64; MAX_ARGUMENTS], with_stack: bool) -> bool {
        (to[0], to[1]) = (self.argument::<0>(), self.argument::<1>());
        (to[2], to[3]) = (self.argument::<2>(), self.argument::<3>());
        (to[4], to[5]) = (self.argument::<4>(), self.argument::<5>());
        (to[6], to[7]) = (self.argument::<6>(), self.argument::<7>());
        let (rest, from) = (&mut to[REGISTER_ARGUMENTS..], volatile(&self.0.sp));
        // SAFETY: `rest` has the size given.
        !with_stack
            || unsafe { memory::copy_user(rest.as_mut_ptr().cast(), from, size_of_val(rest)) }
    }
}

/// Where the kernel makes a call return that has a return probe, or zero.
#[inline(always)]
fn trampoline() -> u64 {
    let area = memory::kernel(task::address_space(), config!(kernel.mm_uprobes_area));
    memory::kernel(area, config!(kernel.area_address))
}

/// Where the link register leads, even if a return probe has taken the caller out of it.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn true_return(link: u64) -> u64 {
    let link = without_signature(link);
    match link == trampoline() {
        true => memory::kernel(task::probed_return(), config!(kernel.return_address)),
        false => link,
    }
}

/// Whether the call that `caller` made returns to the kernel's trampoline.
#[inline(always)]
pub fn returns_to_probe(caller: &Registers) -> bool {
    is_probed_call(caller.sp, caller.ip.wrapping_add(1)) != 0
}

/// The callee chooses where it keeps its return address, so this asks the kernel's records.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn is_probed_call(sp: u64, return_address: u64) -> u32 {
    let mut probed = task::probed_return();
    for _ in 0..task::MAX_PROBED_RETURNS {
        if probed == 0 {
            break;
        }
        let field = |offset| memory::kernel::<u64>(probed, offset);
        if field(config!(kernel.return_slot)) == sp {
            return (field(config!(kernel.return_address)) == return_address).into();
        }
        probed = field(config!(kernel.return_next));
    }
    0
}

/// The detail of a [`gpufl_abi::ring::Content::ReturnAddress`] with this key, if it is to be sent.
#[inline(always)]
pub fn return_detail(_sp: u64) -> Option<u32> {
    Some(trampoline_tag(trampoline()))
}

/// A value from the stack, as it is compared.
#[inline(always)]
pub fn without_signature(value: u64) -> u64 {
    value & config!(address_mask)
}

/// Whether `pthread_self()` gives `id` on the thread that has this thread pointer.
#[inline(always)]
pub fn is_pthread(id: u64, thread_pointer: u64) -> bool {
    id != 0 && thread_pointer.wrapping_sub(id) < MAX_PTHREAD_BYTES
}

/// One of the registers with which the current thread last left user space.
#[inline(always)]
fn user_register(offset: usize) -> u64 {
    // SAFETY: both helpers accept the current task.
    let saved = unsafe { bpf_task_pt_regs(bpf_get_current_task_btf()) } as u64;
    memory::kernel(saved, offset as u32)
}

/// The link register with which the current thread last left user space.
#[inline(always)]
pub fn user_link_register() -> u64 {
    true_return(user_register(8 * LINK_REGISTER))
}

/// The registers with which the current thread last left user space.
#[inline(always)]
pub fn user_registers() -> Registers {
    Registers {
        ip: user_register(offset_of!(user_pt_regs, pc)),
        sp: user_register(offset_of!(user_pt_regs, sp)),
        fp: user_register(8 * FRAME_POINTER),
    }
}
