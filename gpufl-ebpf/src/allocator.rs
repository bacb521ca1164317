//! Probes on the functions by which PyTorch's allocator reports to its profiler.

use aya_ebpf::helpers::generated::bpf_get_prandom_u32;
use gpufl_abi::call::{Kind, flags::NO_STACK};
use gpufl_abi::ring::Event;
use gpufl_abi::torch::AllocatorCall;

use crate::arch::Probe;

/// `c10::DeviceType::CUDA`.
const CUDA: u8 = 1;

/// Fills in the event of `reportMemoryUsageToProfiler(address, bytes, allocated, reserved, device)`,
/// or of `reportOutOfMemoryToProfiler`, which has no address.
#[inline(always)]
pub fn read(probe: Probe, kind: u8, event: &mut Event) -> Option<()> {
    let is_block = kind == Kind::Block as u8;
    let (a, b, c, d, e) = (
        probe.argument::<0>(),
        probe.argument::<1>(),
        probe.argument::<2>(),
        probe.argument::<3>(),
        probe.argument::<4>(),
    );
    let (address, bytes, allocated, reserved, device) = if is_block {
        (a, b, c, d, e)
    } else {
        (0, a, b, c, d)
    };
    (device as u8 == CUDA).then_some(())?;
    // SAFETY: both records are plain integers, with the same size and alignment.
    let call = unsafe { &mut *(&raw mut event.call).cast::<AllocatorCall>() };
    (call.address, call.bytes, call.device) = (address, bytes as i64, device >> 8 & 0xff);
    (call.allocated, call.reserved) = (allocated, reserved);
    // SAFETY: the helper takes no arguments.
    let drawn = (u64::from(unsafe { bpf_get_prandom_u32() }) * call.sampling_bytes()) >> 32;
    if is_block && call.bytes <= drawn as i64 {
        event.call.flags = NO_STACK;
    } else {
        event.registers = probe.caller().unwrap_or_default();
    }
    event.call.kind = kind;
    Some(())
}
