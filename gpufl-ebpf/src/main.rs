//! gpufl's eBPF programs. This file lists the entry points.
//!
//! They use nothing newer than Linux 5.15, which has no `bpf_loop`. The body of each long loop is
//! therefore a global function (`no_mangle`), which the verifier checks once and not once per turn. Such a
//! function takes scalars and nullable pointers to plain structs, and returns a scalar. Calls
//! nest at most eight deep, and their frames, each rounded up to 32 bytes, must fit in 512.
//!
//! Each probe that takes a stack has a sleepable twin, for kernels that allow it. See [`capture`].

#![no_std]
#![no_main]
#![feature(asm_experimental_arch)]

mod allocator;
#[cfg_attr(bpf_target_arch = "aarch64", path = "aarch64.rs")]
#[cfg_attr(bpf_target_arch = "x86_64", path = "x86_64.rs")]
mod arch;
mod capture;
mod invocation;
mod known;
mod maps;
mod memory;
mod operators;
mod output;
mod python;
mod raw_stack;
mod sample;
mod scratch;
mod shim;
mod stream_capture;
mod symbols;
mod task;

use aya_ebpf::macros::{perf_event, uprobe, uretprobe};
use aya_ebpf::programs::{PerfEventContext, ProbeContext, RetProbeContext};

#[uprobe]
fn shim_batch(context: ProbeContext) -> u32 {
    shim::batch(context.regs);
    0
}

#[uprobe]
fn shim_call(context: ProbeContext) -> u32 {
    shim::call::<false>(context.regs);
    0
}

#[uprobe(sleepable)]
fn shim_call_s(context: ProbeContext) -> u32 {
    shim::call::<true>(context.regs);
    0
}

#[uprobe]
fn symbol_entry(context: ProbeContext) -> u32 {
    symbols::entry::<false>(context.regs);
    0
}

#[uprobe(sleepable)]
fn symbol_entry_s(context: ProbeContext) -> u32 {
    symbols::entry::<true>(context.regs);
    0
}

#[uprobe]
fn operator_entry(context: ProbeContext) -> u32 {
    operators::entry(context.regs);
    0
}

#[uretprobe]
fn wait_return(_: RetProbeContext) -> u32 {
    symbols::wait_return::<false>();
    0
}

#[uretprobe(sleepable)]
fn wait_return_s(_: RetProbeContext) -> u32 {
    symbols::wait_return::<true>();
    0
}

#[uretprobe]
fn launch_return(context: RetProbeContext) -> u32 {
    symbols::launch_return(context.regs);
    0
}

#[perf_event]
fn cpu_sample(_: PerfEventContext) -> u32 {
    sample::take();
    0
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier refuses a program that can reach this loop.
    loop {}
}
