//! What is specific to x86-64: registers, and the calling convention.

use aya_ebpf::bindings::pt_regs;
use aya_ebpf::helpers::generated::{bpf_get_current_task_btf, bpf_task_pt_regs};
use gpufl_abi::call::Registers;
use gpufl_abi::ring::PAGE_BYTES;
use gpufl_abi::torch::MAX_ARGUMENTS;

use crate::memory::{self, volatile};

/// The registers at a probe.
#[derive(Clone, Copy)]
pub struct Probe<'a>(&'a pt_regs);

impl Probe<'_> {
    #[inline(always)]
    pub fn new(context: *mut pt_regs) -> Self {
        // SAFETY: a probe's context is its registers, for as long as the program runs.
        Self(unsafe { &*context })
    }

    #[inline(always)]
    fn registers(self) -> Registers {
        Registers {
            ip: volatile(&self.0.rip),
            sp: volatile(&self.0.rsp),
            fp: volatile(&self.0.rbp),
        }
    }

    /// At a function's entry: the registers of its caller, as if still in the call instruction.
    #[inline(always)]
    pub fn caller(self) -> Option<Registers> {
        let Registers { sp, fp, .. } = self.registers();
        Some(Registers {
            ip: memory::user::<u64>(sp)?.wrapping_sub(1),
            sp: sp + 8,
            fp,
        })
    }

    /// At a function's entry or a USDT probe: an integer argument.
    #[inline(always)]
    pub fn argument<const INDEX: usize>(self) -> u64 {
        match INDEX {
            0 => volatile(&self.0.rdi),
            1 => volatile(&self.0.rsi),
            2 => volatile(&self.0.rdx),
            3 => volatile(&self.0.rcx),
            4 => volatile(&self.0.r8),
            5 => volatile(&self.0.r9),
            _ => memory::user(volatile(&self.0.rsp) + 8 * (INDEX as u64 - 5)).unwrap_or(0),
        }
    }

    /// At a function's return: its integer result.
    #[inline(always)]
    pub fn result(self) -> u64 {
        volatile(&self.0.rax)
    }

    /// At a function's entry: the integer arguments in registers, and if asked those on the stack.
    /// Returns whether they could be read.
    #[inline(always)]
    pub fn arguments(self, to: &mut [u64; MAX_ARGUMENTS], with_stack: bool) -> bool {
        (to[0], to[1]) = (self.argument::<0>(), self.argument::<1>());
        (to[2], to[3]) = (self.argument::<2>(), self.argument::<3>());
        (to[4], to[5]) = (self.argument::<4>(), self.argument::<5>());
        let (rest, from) = (&mut to[6..], volatile(&self.0.rsp) + 8);
        // SAFETY: `rest` has the size given.
        !with_stack
            || unsafe { memory::copy_user(rest.as_mut_ptr().cast(), from, size_of_val(rest)) }
    }
}

/// Whether the call that `caller` made returns to the kernel's trampoline.
#[inline(always)]
pub fn returns_to_probe(caller: &Registers) -> bool {
    holds_trampoline(caller.sp - 8)
}

/// The detail of a [`gpufl_abi::ring::Content::ReturnAddress`] with this key, if it is to be sent.
#[inline(always)]
pub fn return_detail(slot: u64) -> Option<u32> {
    // The record of a call that `longjmp` left outlives its frame.
    holds_trampoline(slot).then_some(0)
}

/// Whether a stack slot holds the address of the kernel's trampoline, which starts a page.
#[inline(always)]
fn holds_trampoline(slot: u64) -> bool {
    memory::user::<u64>(slot)
        .is_some_and(|address| address != 0 && address % PAGE_BYTES as u64 == 0)
}

/// A value from the stack, as it is compared.
#[inline(always)]
pub fn without_signature(value: u64) -> u64 {
    value
}

/// Whether `pthread_self()` gives `id` on the thread that has this thread pointer.
#[inline(always)]
pub fn is_pthread(id: u64, thread_pointer: u64) -> bool {
    id == thread_pointer
}

/// There is none.
#[inline(always)]
pub fn user_link_register() -> u64 {
    0
}

/// The registers with which the current thread last left user space.
#[inline(always)]
pub fn user_registers() -> Registers {
    // SAFETY: both helpers accept the current task.
    let saved = unsafe { bpf_task_pt_regs(bpf_get_current_task_btf()) } as u64;
    let field = |offset: usize| memory::kernel(saved, offset as u32);
    Registers {
        ip: field(core::mem::offset_of!(pt_regs, rip)),
        sp: field(core::mem::offset_of!(pt_regs, rsp)),
        fp: field(core::mem::offset_of!(pt_regs, rbp)),
    }
}
